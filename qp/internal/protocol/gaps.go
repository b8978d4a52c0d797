package protocol

import (
	"time"

	"github.com/goroce/roce/internal/selective"
	"github.com/goroce/roce/internal/verbs"
	"github.com/goroce/roce/packet"
)

// This file is what a responder does with requests that arrive beyond a gap. It keeps them, as far as
// its recovery allows, and carries them out in order once the gap is filled.

// tellings is how many ACKs name a range after it has changed, since some may be lost.
const tellings = 4

// A gap is what lies beyond the packet that a responder expects.
type gap struct {
	early    reorderBuffer
	kept     rangeSet      // the packets in that buffer
	giveUpAt time.Duration // while there are any
	encoded  []byte        // scratch for an ACK's ranges

	// answered are the READs that were answered ahead of their turn. The requester may have gone on,
	// so they are never forgotten.
	answered rangeSet
}

func (g *gap) deadline() time.Duration {
	if g.kept == nil {
		return Never
	}
	return g.giveUpAt
}

// retell has the next ACK name all that is kept. A duplicate shows that ACKs were lost.
func (g *gap) retell() {
	for i := range g.kept {
		g.kept[i].untold = max(g.kept[i].untold, 1)
	}
}

// KeepsPackets reports whether any packets wait behind a gap.
func (m *Machine) KeepsPackets() bool { return m.Responder.gap.early.len()+m.Requester.early.len() > 0 }

// receiveEarly handles request s, which is ahead of the one expected.
func (r *Responder) receiveEarly(p *packet.Packet, datagram []byte, s Seq) {
	const unordered = selective.Extended | selective.Unordered
	if !r.silent {
		if r.readFlags(p, datagram) == unordered && r.answerEarly(p, s) {
			return
		}
		kept := r.keep(p, datagram, s)
		if r.recovery.noteEarly(r, kept); kept {
			return
		}
	}
	drop(r.host, packet.DropOutOfSequence, r.psn, p.PSN)
}

// keep puts request s in the reorder buffer, and reports whether it is there.
func (r *Responder) keep(p *packet.Packet, datagram []byte, s Seq) bool {
	g, one := &r.gap, seqRange{first: s, end: s + 1, untold: tellings}
	own := one
	if p.Opcode == packet.RCReadRequest {
		own.end = s + r.packetsFor(p.RETH.Length, r.skewOf(p))
	}
	most, wait := r.recovery.gapLimits()
	switch {
	case g.early.has(s):
		drop(r.host, packet.DropDuplicate, r.psn, p.PSN)
	case s-r.expected >= selective.MaxSpan, g.early.len() >= most, !g.kept.canAdd(one), !g.early.put(r.host, s, own, r.expected, datagram):
		return false
	}
	g.kept.add(one)
	g.giveUpAt = r.now + wait
	return true
}

// ReceiveKept handles a request that came early and is now in order, and reports whether there was one.
func (r *Responder) ReceiveKept() bool {
	return (r.gap.kept != nil || r.gap.answered != nil) && r.receiveKept()
}

func (r *Responder) receiveKept() bool {
	if r.stopped || r.fatal != nil {
		return false
	}
	r.skipAnswered()
	g := &r.gap
	datagram := g.early.take(r.expected)
	// A READ that was asked for again with other bounds can have passed over some.
	for passed, ok := g.kept.takeBefore(r.expected + 1); ok; passed, ok = g.kept.takeBefore(r.expected + 1) {
		for s := passed.first; s < min(passed.end, r.expected); s++ {
			recycle(r.host, g.early.take(s))
		}
	}
	if datagram == nil {
		return false
	}
	var p packet.Packet
	_ = p.DecodeFromBytes(datagram, nil) // it succeeded when the packet arrived
	r.receive(&p, datagram, verbs.Payload(p.Payload))
	recycle(r.host, datagram)
	return true
}

func (r *Responder) expire() {
	if r.now >= r.gap.deadline() {
		r.giveUpOnGap()
	}
}

// giveUpOnGap has the requester go back to the packet that is expected.
func (r *Responder) giveUpOnGap() {
	r.silent = true
	r.owe(packet.NAKSequence, r.psn)
}

func (r *Responder) forgetEarly() {
	r.gap.early.clear(r.host, r.psn)
	r.gap.kept = nil
}
