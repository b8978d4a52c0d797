package peer

import (
	"context"
	"encoding/binary"
	"errors"
	"maps"
	"net/netip"
	"slices"
	"sync/atomic"

	"github.com/goroce/roce/internal/hello"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/packet"
)

// This file takes ICMP errors. Anybody can forge one. So as in section 14.2.1 of RFC 9000, it counts only if it
// quotes something that a stranger cannot know: a token, or a QP number with a PSN, which have 36 bits to guess.

// maxHops bounds the MTUs that routers have reported. Beyond it, connections fail when their retries have run out.
const maxHops = 1024

// hops has the IP MTUs that routers have reported. The kernel believes any such report that names a socket's
// ports, so the sockets ignore what it has learned.
type hops struct {
	byAddr   atomic.Pointer[map[netip.Addr]timedMTU] // without zones; replaced, never changed
	checking atomic.Bool                             // whoever has set it may replace the map
}

// LinkMTU returns an IP MTU, or the lower one that a router has reported for the way to an address.
func (t *Table) LinkMTU(mtu int, addr netip.Addr) int {
	if byAddr := t.hops.byAddr.Load(); byAddr != nil {
		if hop, ok := (*byAddr)[addr.WithZone("")]; ok && hop.at(t.Clock.Now()) != 0 {
			return min(mtu, hop.mtu)
		}
	}
	return mtu
}

func (t *Table) noteHop(mtu int, addr netip.Addr) {
	now, byAddr := t.Clock.Now(), make(map[netip.Addr]timedMTU)
	if old := t.hops.byAddr.Load(); old != nil {
		maps.Copy(byAddr, *old)
	}
	if maps.DeleteFunc(byAddr, func(_ netip.Addr, hop timedMTU) bool { return hop.at(now) == 0 }); len(byAddr) < maxHops {
		byAddr[addr.WithZone("")] = timedMTU{mtu, now + limitTime} // as long as Linux remembers one
	}
	t.hops.byAddr.Store(&byAddr)
}

// ReceiveICMP takes an error about a hello or a queue pair's packet. It may be called within a step, and so leaves
// the checks that wait to goroutines, of which even a flood starts few.
func (t *Table) ReceiveICMP(report link.ICMPError) {
	switch {
	case len(report.Quote) < link.BTHLen:
	case errors.Is(report.Cause, link.ErrTooLarge):
		t.takeTooLarge(report)

	// Other errors are ignored, since a route may come back before the retries have run out. ICMP never ends
	// anything that is encrypted.
	case !errors.Is(report.Cause, link.ErrPortClosed) || t.Seal != nil:
	case link.DestQP(report.Quote) == hello.QPN:
		for _, p := range t.at(report.Dst) {
			p.takeUndelivered(report.Quote)
		}
	case !packet.Opcode(report.Quote[0]).IsResponse():
		for _, m := range t.quoted(report.Dst, report.Quote) {
			m.takeUndelivered(link.PSN(report.Quote))
		}
	}
}

// quoted returns the members that may have sent a packet to an address.
func (t *Table) quoted(to netip.AddrPort, quote []byte) (found []*Member) {
	for _, p := range t.at(to) {
		p.mu.Lock()
		if m := p.byRemote[link.DestQP(quote)]; m != nil {
			found = append(found, m)
		}
		p.mu.Unlock()
	}
	return found
}

// takeUndelivered takes a question that has found the port closed.
func (p *Peer) takeUndelivered(quote []byte) {
	token, src, ok := hello.ParseQuote(quote)
	p.mu.Lock()
	defer p.mu.Unlock()
	if n := p.serialOf(token); ok && n != 0 {
		for _, m := range p.members {
			if m.isNamed() && m.since <= n && link.SameHost(m.Route.Src, src) {
				m.abort(link.ErrPeerGone)
			}
		}
	}
}

// takeUndelivered takes a request that has found the port closed.
func (m *Member) takeUndelivered(psn packet.PSN) {
	if m.IsConnection && !m.checking.Swap(true) {
		go func() {
			defer m.checking.Store(false)
			if m.qp.Awaits(psn) {
				m.abortNow(link.ErrPeerGone)
			}
		}()
	}
}

func (t *Table) takeTooLarge(report link.ICMPError) {
	addr := report.Dst.Addr()
	fits := path.LargestMTU(addr, report.MTU-t.Overhead)
	if fits == 0 || fits == path.MaxMTU || t.LinkMTU(report.MTU+1, addr) <= report.MTU || t.hops.checking.Swap(true) {
		return
	}
	report.Quote = slices.Clone(report.Quote)
	go func() {
		defer t.hops.checking.Store(false)
		if t.Seal == nil && t.hasSent(report) || t.Seal != nil && t.probesFail(report, 2*fits) {
			t.noteHop(report.MTU, addr)
		}
	}()
}

// hasSent checks a report without encryption, where whoever can quote a packet could end its connection anyway.
func (t *Table) hasSent(report link.ICMPError) bool {
	const srcQPAt = link.BTHLen + 4 // in the DETH
	quote := report.Quote
	opcode, psn := packet.Opcode(quote[0]), link.PSN(quote)
	if opcode.Transport() == packet.UD && len(quote) >= srcQPAt+4 {
		qp := t.cfg.Datagrams(packet.QPN(binary.BigEndian.Uint32(quote[srcQPAt:])))
		return qp != nil && qp.HasSent(opcode, psn)
	}
	return slices.ContainsFunc(t.quoted(report.Dst, quote), func(m *Member) bool { return m.qp.HasSent(opcode, psn) })
}

// probesFail checks a report with encryption, where an eavesdropper must not be able to end a connection. It
// counts only if probes of a path MTU get no answer, while short questions do.
func (t *Table) probesFail(report link.ICMPError, mtu int) bool {
	s := t.Seal.Quoted(report)
	if s == nil {
		return false
	}
	p := t.Open(s.Route())
	defer p.Release()
	p.mu.Lock()
	p.forgetMTU()
	p.mu.Unlock()
	p.FindMTU(context.Background(), nil, s.Route(), mtu, 0)
	p.mu.Lock()
	defer p.mu.Unlock()
	proven := p.limit.at(p.now() + passTime) // the guess for a silent peer does not last as long
	return proven != 0 && proven < mtu
}
