// Package script is a RoCE peer that does exactly what a test says: it injects packets, and expects packets
// or silence. It has no transport logic, so it can face any implementation, in virtual or in real time. The
// implementation under test is called the subject.
//
// A packet has these parts:
//   - The BTH is the header that every packet starts with. It has the opcode, the number of the destination
//     queue pair (QPN), and the packet sequence number (PSN). A queue pair is one end of a connection.
//   - A RETH or an AtomicETH names the memory that a request accesses, by an address and a key.
//   - An AETH holds an acknowledgement. Its syndrome says whether that is an ACK or which kind of NAK.
//   - A DETH is the header of a datagram. The messages that set up connections (CM) are datagrams.
//   - The ICRC is the checksum at the end.
//
// PSNs in a script are relative. Each side's first request is number 0, and a
// response has the number of the request it answers.
package script

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/packet/mad"
)

// An End is one side of the connection under test.
type End struct {
	Addr netip.AddrPort
	QPN  packet.QPN
	PSN  packet.PSN // of its first request
}

// Config configures a Peer.
type Config struct {
	Socket link.Socket // the peer reads from it, and closes it

	// Send transmits a datagram exactly as it is. If Send is nil, the socket sends instead, and a test cannot
	// choose the source, the IPv4 ID or the ICRC.
	Send func(packet.Datagram)

	Timeout time.Duration // how long Expect waits
	Quiet   time.Duration // how long Silence listens
}

// A Peer plays one side of a connection. Only the test's goroutine may use it.
type Peer struct {
	Self, Subject End // the test sets these before it injects or expects anything

	t        testing.TB
	cfg      Config
	arrivals chan arrival
	start    time.Time
	last     time.Time // of the latest packet, in either direction
	timeline []string
}

type arrival struct {
	link.Envelope
	at   time.Time
	data []byte
}

// backlog is how many packets can wait for Expect; more fail the test.
const backlog = 1 << 13

// NewPeer starts a peer that lasts as long as t, and logs its timeline if t fails.
func NewPeer(t testing.TB, cfg Config) *Peer {
	p := &Peer{t: t, cfg: cfg, arrivals: make(chan arrival, backlog), start: time.Now()}
	p.Self.Addr = cfg.Socket.Info().Addr
	served := make(chan struct{})
	go func() {
		defer close(served)
		p.listen(cfg.Socket.Receiver())
	}()
	t.Cleanup(func() {
		_ = cfg.Socket.Close()
		<-served
		if t.Failed() {
			const shown = 40
			t.Logf("timeline (> injected, < received):\n%s", strings.Join(p.timeline[max(len(p.timeline)-shown, 0):], "\n"))
		}
	})
	return p
}

// listen queues what arrives, until the socket is closed.
func (p *Peer) listen(from link.Receiver) {
	var batches link.Batches
	for {
		n, err := from.Receive(&batches)
		if err != nil {
			return
		}
		for _, b := range batches[:n] {
			p.queue(b)
		}
	}
}

func (p *Peer) queue(b *link.Batch) {
	for _, data := range b.All() {
		if len(data) >= packet.MinLen && link.DestQP(data) == 0 {
			continue // a standard port drops packets for queue pair 0 (CA17-33 of Annex A17)
		}
		select {
		case p.arrivals <- arrival{b.Envelope, time.Now(), slices.Clone(data)}:
		default:
			p.t.Errorf("more than %d packets are waiting", backlog)
			return
		}
	}
}

// base returns the PSN that a packet with this opcode counts from.
func base(op packet.Opcode, from, to End) packet.PSN {
	switch {
	case op == packet.CongestionNotification || op.Transport() == packet.UD:
		return 0
	case op.IsResponse():
		return to.PSN
	}
	return from.PSN
}

// Inject sends a packet to the subject. It is valid unless fields say otherwise.
func (p *Peer) Inject(op packet.Opcode, psn int, fields ...Field) {
	p.t.Helper()
	f := &Frame{Src: p.Self.Addr, Dst: p.Subject.Addr}
	f.BTH = packet.BTH{Opcode: op, PKey: packet.DefaultPKey, DestQP: p.Subject.QPN, PSN: base(op, p.Self, p.Subject).Add(psn)}
	f.AETH.Syndrome = packet.ACK
	all(fields...).set(f)
	data := f.Append(nil)
	if f.beforeSeal != nil {
		data = f.beforeSeal(data)
	}
	p.log(time.Now(), ">", psn, f)
	if p.cfg.Send == nil {
		p.sendBySocket(f, data)
		return
	}
	var flow packet.Flow
	flow.Reset(f.Src, f.Dst)
	flow.Seal(data, f.Ident)
	if f.afterSeal != nil {
		data = f.afterSeal(data)
	}
	p.cfg.Send(packet.Datagram{Src: f.Src, Dst: f.Dst, TrafficClass: f.TrafficClass, Ident: f.Ident, Payload: data})
}

func (p *Peer) sendBySocket(f *Frame, data []byte) {
	p.t.Helper()
	if f.afterSeal != nil || f.Src != p.Self.Addr || f.Ident != (packet.Ident{}) {
		p.t.Fatal("this packet needs Config.Send")
	}
	b := &link.Batch{Envelope: link.Envelope{Src: f.Src, Dst: f.Dst, TrafficClass: f.TrafficClass}, Buf: data}
	b.SetICRC(false)
	if err := p.cfg.Socket.Send(b); err != nil {
		p.t.Fatal(err)
	}
}

// Next returns the subject's next packet and its relative PSN, or nil if none
// comes in time. Every packet must be well formed and addressed to the peer.
func (p *Peer) Next(within time.Duration) (f *Frame, psn int) {
	p.t.Helper()
	var a arrival
	select {
	case a = <-p.arrivals:
	case <-time.After(within):
		if len(p.arrivals) == 0 {
			return nil, 0
		}
		a = <-p.arrivals
	}
	f = &Frame{Src: a.Src, Dst: a.Dst, TrafficClass: a.TrafficClass, Raw: a.data}
	if err := f.DecodeFromBytes(a.data, nil); err != nil {
		p.t.Fatalf("received %x: %v", a.data, err)
	}
	psn = f.PSN.Sub(base(f.Opcode, p.Subject, p.Self))
	p.log(a.at, "<", psn, f)
	var flow packet.Flow
	flow.Reset(a.Src, a.Dst)
	var intact bool
	if f.Ident, intact = flow.Verify(a.data, packet.Ident{}); !intact {
		p.t.Fatalf("%v has a wrong ICRC", f.Opcode)
	}
	qpn := p.Self.QPN
	if f.DETH.SrcQP == packet.ManagementQPN {
		qpn = packet.ManagementQPN
	}
	p.check(f, Is("DestQP", qpn, func(f *Frame) *packet.QPN { return &f.DestQP }),
		Is("PKey", packet.DefaultPKey, func(f *Frame) *uint16 { return &f.PKey }))
	return f, psn
}

// Expect requires the subject's next packet to have this opcode, this PSN and
// these fields. The rest of it may be anything.
func (p *Peer) Expect(op packet.Opcode, psn int, fields ...Field) *Frame {
	p.t.Helper()
	f, got := p.Next(p.cfg.Timeout)
	switch {
	case f == nil:
		p.t.Fatalf("silence for %v, want %v #%d", p.cfg.Timeout, op, psn)
	case f.Opcode != op:
		p.t.Fatalf("opcode is %v (#%d), want %v #%d", f.Opcode, got, op, psn)
	case got != psn:
		p.t.Fatalf("%v: PSN is #%d, want #%d", op, got, psn)
	}
	p.check(f, fields...)
	return f
}

func (p *Peer) check(f *Frame, fields ...Field) {
	p.t.Helper()
	if complaint := all(fields...).check(f); complaint != "" {
		p.t.Fatalf("%v: %s", f.Opcode, complaint)
	}
}

// ExpectAfter is like Expect, and also checks the time since the previous packet, in either direction. That
// time must be between least and most.
func (p *Peer) ExpectAfter(least, most time.Duration, op packet.Opcode, psn int, fields ...Field) {
	p.t.Helper()
	before, timeout := p.last, p.cfg.Timeout
	p.cfg.Timeout += most
	p.Expect(op, psn, fields...)
	p.cfg.Timeout = timeout
	if gap := p.last.Sub(before); gap < least || gap > most {
		p.t.Fatalf("%v #%d came after %v, want %v to %v", op, psn, gap, least, most)
	}
}

// Silence requires the subject to send nothing for Config.Quiet.
func (p *Peer) Silence() {
	p.t.Helper()
	p.SilenceFor(p.cfg.Quiet)
}

// SilenceFor requires the subject to send nothing for d.
func (p *Peer) SilenceFor(d time.Duration) {
	p.t.Helper()
	if f, psn := p.Next(d); f != nil {
		p.t.Fatalf("received %v #%d, want silence for %v", f.Opcode, psn, d)
	}
}

func (p *Peer) log(at time.Time, direction string, psn int, f *Frame) {
	p.last = at
	var what fmt.Stringer = &f.Packet
	if m, err := mad.Parse(f.Payload); err == nil && f.DestQP == packet.ManagementQPN {
		what = m
	}
	p.timeline = append(p.timeline, fmt.Sprintf("%12v %s #%-3d %v", at.Sub(p.start), direction, psn, what))
}
