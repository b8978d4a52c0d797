package qp

import (
	"time"

	"github.com/goroce/roce/internal/sched"
	"github.com/goroce/roce/internal/selective"
	"github.com/goroce/roce/packet"
)

// This file is what a responder does with requests that arrive beyond a gap. It keeps
// them, and carries them out in order once the gap is filled. A peer that speaks selective
// repeat is told which it has. Any other is given a moment, in case the missing packet is
// merely late, and is then sent the NAK that makes it go back.

const (
	// A standard peer gets its NAK when more than reorderPackets have overtaken the
	// missing one, or when nothing more has come for reorderWait.
	reorderPackets = 8
	reorderWait    = time.Millisecond

	// gapLifetime frees the memory of a peer that has vanished.
	gapLifetime = 10 * time.Second

	// tellings is how many ACKs name a stretch after it has changed, since some may be lost.
	tellings = 4
)

// gaps is what lies beyond the packet that a responder expects.
type gaps struct {
	early    shelf
	kept     stretches     // the packets on that shelf
	giveUpAt time.Duration // while there are any

	// answered are the READs that were answered ahead of their turn. The requester may
	// have gone on, so they are never forgotten.
	answered stretches
}

// receiveEarly handles request s, which is ahead of the one expected.
func (r *responder) receiveEarly(p *packet.Packet, datagram []byte, s seq) {
	switch {
	case r.silent:
	case r.isUnordered(p, datagram) && r.answerEarly(p, s):
		return
	case r.keepEarly(p, datagram, s):
		return
	case !r.selective || r.early.len() == 0:
		r.giveUpOnGap()
	}
	drop(r.common, packet.DropOutOfSequence, r.psn, p.PSN)
}

// keepEarly puts request s on the shelf, and reports whether it is there.
func (r *responder) keepEarly(p *packet.Packet, datagram []byte, s seq) bool {
	one := stretch{first: s, end: s + 1, untold: tellings}
	own := one
	if p.Opcode == packet.RCReadRequest {
		own.end = s + r.packetsFor(p.RETH.Length)
	}
	switch {
	case r.early.has(s):
		drop(r.common, packet.DropDuplicate, r.psn, r.psnOf(s))
	case s-r.expected >= selective.MaxSpan, !r.selective && r.early.len() >= reorderPackets,
		!r.kept.canAdd(one), !r.early.put(r.common, s, own, r.expected, datagram):
		return false
	}
	r.kept.add(one)
	r.giveUpAt = r.now + reorderWait
	if r.selective {
		r.giveUpAt = r.now + gapLifetime
		r.owe(packet.ACK, r.psn.Add(-1))
	}
	return true
}

// nextEarly returns the request that is now expected, if that is on the shelf. The caller
// gives it to [common.recycle].
func (r *responder) nextEarly() []byte {
	if r.state == Err || r.fatal != nil {
		return nil
	}
	r.skipAnswered()
	datagram := r.early.take(r.expected)
	// A READ that was asked for again with other bounds can have passed over some.
	for passed, ok := r.kept.takeBefore(r.expected + 1); ok; passed, ok = r.kept.takeBefore(r.expected + 1) {
		for s := passed.first; s < min(passed.end, r.expected); s++ {
			r.recycle(r.early.take(s))
		}
	}
	return datagram
}

func (r *responder) hasGap() bool { return r.kept != nil || r.answered != nil }

// giveUpOnGap has the requester go back to the packet that is expected.
func (r *responder) giveUpOnGap() {
	r.silent = true
	r.owe(packet.NAKSequence, r.psn)
}

func (r *responder) forgetEarly() {
	r.early.clear(r.common, r.psn)
	r.kept = nil
}

// deadline returns when the responder next needs a step.
func (r *responder) deadline() time.Duration {
	if r.kept == nil {
		return sched.Never
	}
	return r.giveUpAt
}

func (r *responder) expire() {
	if r.now >= r.deadline() {
		r.giveUpOnGap()
	}
}

// retell has the next ACK name all that is kept. A duplicate shows that ACKs were lost.
func (r *responder) retell() {
	for i := range r.kept {
		r.kept[i].untold = max(r.kept[i].untold, 1)
	}
}

// putSelectiveACK acknowledges all before the gap, and names the stretches beyond it that
// have lately changed. It always names the last, which shows the requester how far to look.
func (r *responder) putSelectiveACK(t *turn) {
	var ranges [selective.MaxRanges * selective.RangeLen]byte
	n := 0
	for i := range r.kept {
		s, last := &r.kept[i], i == len(r.kept)-1
		if last || s.untold > 0 && n < len(ranges)-selective.RangeLen {
			selective.Range{First: uint16(s.first - r.expected), End: uint16(s.end - r.expected)}.Put(ranges[n:])
			s.untold, n = max(0, s.untold-1), n+selective.RangeLen
		}
	}
	p := t.compose(r.set.peer.QPN, packet.RCAcknowledge, r.psn.Add(-1))
	p.AETH.Syndrome, p.AETH.MSN = packet.ACK, r.msn
	copy(t.add(n), ranges[:n])
	selective.Extended.Set(t.Last())
}
