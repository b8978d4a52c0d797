package engine

import (
	"encoding/binary"
	"fmt"
	"net/netip"

	"github.com/goroce/roce/internal/hello"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/sched"
	"github.com/goroce/roce/internal/seal"
	"github.com/goroce/roce/packet"
)

// An Ingress checks one socket's datagrams and sorts them into inboxes.
type Ingress struct {
	engine  *Engine
	reader  *sched.Reader
	batches link.Batches
	flow    packet.Flow
	opener  *seal.Opener // nil unless the device encrypts

	// See translation.go.
	otherFlow      packet.Flow
	lastSender     netip.AddrPort
	lastTranslated bool
}

// NewIngress returns an Ingress for the datagrams that come from a receiver.
func (e *Engine) NewIngress(from link.Receiver) *Ingress {
	in := &Ingress{engine: e}
	in.reader = e.Sched.NewReader(from, e.Poll, in.Read)
	if e.Seal != nil {
		in.opener = e.Seal.NewOpener(in)
	}
	return in
}

// StartReader runs the read loop, the only one there is, until from is closed.
func (e *Engine) StartReader(from link.Receiver) {
	in := e.NewIngress(from)
	e.goroutines.Go(func() {
		defer in.batches.Free()
		in.reader.Serve()
	})
}

// Read waits for datagrams, and queues them for their queue pairs. It reports false
// once the socket is closed.
func (in *Ingress) Read() (open bool) {
	n, err := in.reader.Read(&in.batches)
	for i, b := range in.batches[:n] {
		if in.sort(b) {
			in.batches[i] = nil
		}
	}
	return err == nil
}

// RunSteps has those queue pairs take their steps. See [sched.Reader.RunSteps].
func (in *Ingress) RunSteps() bool { return in.reader.RunSteps() }

// Deliver takes over a batch that has come by no socket, and runs the steps for it. It is for an Ingress without a receiver.
func (in *Ingress) Deliver(b *link.Batch) {
	if b.Arrived = in.engine.Clock.Now(); !in.sort(b) {
		b.Free()
	}
	in.reader.RunHere()
}

// sort checks the datagrams of b and delivers them. It reports whether it gave b away.
func (in *Ingress) sort(b *link.Batch) (taken bool) {
	e := in.engine
	if dst := b.Dst.Addr(); !dst.IsMulticast() && !e.Sockets.Has(dst) {
		drop := Detail(e, packet.Drop{Reason: packet.DropUnknownGID, Peer: b.Src}, "an address of the device", dst)
		for range b.Len() {
			e.Drop(drop)
		}
		return false
	}
	if in.opener != nil && len(b.Buf) > 0 {
		in.opener.Open(b)
		return false
	}
	e.countReceived(b)
	if len(b.Buf) == 0 {
		e.Drop(packet.Drop{Reason: packet.DropTruncated, Peer: b.Src})
		return false
	}
	in.guessForm(b)

	var guess packet.Ident
	from := 0 // where the intact datagrams begin that have yet to be delivered
	for i, datagram := range b.All() {
		ident, intact := in.flow.Verify(datagram, guess)
		guess = ident
		guess.ID++
		if e.Tap != nil && intact {
			e.tap(b.Datagram(datagram, ident))
		} else if e.Tap != nil {
			e.Tap(b.Datagram(datagram, ident))
		}
		at := i * b.Size()
		switch {
		case intact && (ident == packet.Ident{} || link.DestQP(datagram) > packet.ManagementQPN):
		case in.takeTranslatedFirst(b, datagram):
			intact = false
		case intact:
		case in.isIntactAs(b.Envelope, !b.Translated, datagram):
			in.split(b, from, at)
			from, intact, b.Translated = at, true, !b.Translated
			in.useForm(b)
		default:
			intact = in.reject(b, datagram, ident)
		}
		if !intact {
			in.split(b, from, at)
			from = at + len(datagram)
		}
	}
	return in.split(b, from, len(b.Buf))
}

// Opened sorts authentic packets into inboxes, for [seal.Receiver].
func (in *Ingress) Opened(b *link.Batch) {
	e := in.engine
	if e.countReceived(b); e.Tap != nil {
		b.SetICRC(false) // so that a capture's tools find the packets intact
		for _, datagram := range b.All() {
			e.tap(b.Datagram(datagram, packet.Ident{}))
		}
	}
	if !in.split(b, 0, len(b.Buf)) {
		b.Free()
	}
}

// split delivers b.Buf[from:to] in runs for one queue pair each, and reports whether it gave b itself away.
func (in *Ingress) split(b *link.Batch, from, to int) (taken bool) {
	for size := b.Size(); from < to; {
		qpn, end := link.DestQP(b.Buf[from:]), from+size
		for end < to && link.DestQP(b.Buf[end:]) == qpn {
			end += size
		}
		taken, from = in.deliver(b, qpn, from, min(end, to)), end
	}
	return taken
}

func (e *Engine) countReceived(b *link.Batch) {
	e.traffic.packetsReceived.Add(uint64(max(b.Len(), 1)))
	e.traffic.bytesReceived.Add(uint64(len(b.Buf)))
}

// reject counts a datagram that failed its check, and reports whether to use
// it all the same.
func (in *Ingress) reject(b *link.Batch, datagram []byte, ident packet.Ident) (use bool) {
	e := in.engine
	if e.takeEncrypted(b.Src, datagram) {
		return false
	}
	d := packet.Drop{Reason: packet.DropBadICRC, Peer: b.Src, QPN: link.DestQP(datagram)}
	if len(datagram) < packet.MinLen {
		d.Reason = packet.DropTruncated
		e.Drop(Detail(e, d, packet.MinLen, len(datagram)))
		return false
	}
	if e.WantsDetail(d.Reason) {
		d.Actual = fmt.Sprintf("0x%08x", binary.LittleEndian.Uint32(datagram[len(datagram)-4:]))
		d.Expected = fmt.Sprintf("0x%08x", in.flow.Seal(append([]byte(nil), datagram...), ident))
		if c, differs := claimIn(datagram, b.Envelope); differs {
			d.Actual += fmt.Sprintf("; it was sent from %v to %v, so NAT is the likely cause, which only devices with extensions can cross", c.src, c.dst)
		}
	}
	if s := e.slots.get(d.QPN); s != nil {
		s.Drop(d)
	} else {
		e.Drop(d)
	}
	return e.AcceptBadICRC
}

// deliver hands on b.Buf[from:to], and reports whether it gave b itself away.
func (in *Ingress) deliver(b *link.Batch, qpn packet.QPN, from, to int) (taken bool) {
	e := in.engine
	switch multicast := b.Dst.Addr().IsMulticast(); {
	case multicast != (qpn == packet.MulticastQPN):
	case multicast:
		members := e.group(b.Dst.Addr()).members
		for _, s := range members {
			in.queue(s, b.Clone(from, to))
		}
		if len(members) > 0 {
			return false
		}
	case qpn == packet.ManagementQPN || qpn == hello.QPN && e.Extensions:
		for at := from; at < to; at += b.Size() {
			e.receiveControl(b.Envelope, b.Buf[at:min(at+b.Size(), to)])
		}
		return false
	default:
		if s := e.slots.get(qpn); s != nil {
			taken = to-from == len(b.Buf) && e.canPin(b)
			if !taken {
				b = b.Clone(from, to)
			}
			in.queue(s, b)
			return taken
		}
		if e.departed.has(qpn, e.Clock.Now()) {
			return false
		}
	}
	for at := from; at < to; at += b.Size() {
		e.Drop(packet.Drop{Reason: packet.DropUnknownQP, Peer: b.Src, QPN: qpn})
	}
	return false
}

// receiveControl takes an intact packet for the connection manager, or one for QP 0, which should be a hello.
func (e *Engine) receiveControl(arrived link.Envelope, datagram []byte) {
	if link.DestQP(datagram) == packet.ManagementQPN {
		e.Management(arrived, datagram)
		return
	}
	drop := packet.Drop{Reason: packet.DropUnknownQP, Peer: arrived.Src}
	if p := (packet.Packet{}); Decode(&p, datagram) == "" && hello.Is(&p) {
		if m, err := hello.Parse(p.Payload); err != nil {
			drop.Reason, drop.Actual = badHellos[err], err.Error()
		} else {
			drop.Reason, drop.Actual = e.Peers.ReceiveHello(arrived, &m), "a hello"
		}
	}
	if drop.Reason != "" {
		e.Drop(drop)
	}
}

var badHellos = map[error]packet.DropReason{
	hello.ErrShort: packet.DropTruncated, hello.ErrVersion: packet.DropBadVersion, hello.ErrMalformed: packet.DropInvalidRequest,
}

// queue gives b to a queue pair's inbox, and sees to it that a step will follow.
func (in *Ingress) queue(s *Slot, b *link.Batch) {
	if s.put(b) {
		in.reader.Assign(s.task)
	}
}

// Decode decodes datagram into p, and returns the reason to drop it, if any.
func Decode(p *packet.Packet, datagram []byte) (reason packet.DropReason) {
	const memberBit = 0x8000
	//nolint:errorlint // the codec returns its sentinels unwrapped
	switch err := p.DecodeFromBytes(datagram, nil); {
	case err == packet.ErrVersion:
		return packet.DropBadVersion
	case err == packet.ErrOpcode:
		return packet.DropUnknownOpcode
	case err != nil:
		return packet.DropTruncated
	case p.PKey|memberBit != packet.DefaultPKey:
		return packet.DropBadPKey
	}
	return ""
}
