package protocol

import (
	"time"

	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/internal/selective"
	"github.com/goroce/roce/packet"
)

// gapLifetime frees the memory of a peer that has vanished.
const gapLifetime = 10 * time.Second

// selectiveRepeat is the recovery between two devices with the extension in docs/internals/extensions.md. The
// responder keeps what arrives beyond a gap, and lists it in its ACKs. The requester sends again only
// what is missing, and asks for READs in the extended form (extendedread.go).
//
// That spends no retry. A queue pair with no retries at all is meant to fail at its first loss, and so
// takes a loss as go-back-N does.
type selectiveRepeat struct{}

func (selectiveRepeat) lose(r *Requester, s Seq) {
	switch f := &r.flight; {
	case r.Retries == 0:
		r.repairGap()
	case f.at(s).parked && s > max(f.unacked, f.executed):
		f.relaunch(s, r.now) // its answer will come with that of the packet which fills the gap
		f.at(s).parked = true
	default:
		if f.at(s).parked {
			f.unpark(s)
		}
		f.lose(s)
		r.probe.lossyUntil = r.now + lossMemory
	}
}

func (selectiveRepeat) reorderingWindow(t path.Timing) time.Duration { return t.ReorderingWindow }

func (selectiveRepeat) probeAnswered(r *Requester, response packet.Opcode) {
	switch f := &r.flight; {
	case !response.IsFirst() || !response.IsLast(): // a probe asks for one packet
	case r.Retries == 0:
		goBackN{}.probeAnswered(r, packet.RCAcknowledge)
	case f.newest.before(r.probe.after + 1):
		f.overtake(r.probe.after + 1)
		f.unpark(f.unacked)
	}
}

func (selectiveRepeat) keepsEarly(*Requester) bool { return true }

// A response that found no room is as good as lost, unless nothing at all can be kept.
func (selectiveRepeat) droppedEarly(r *Requester, s Seq, isACK bool) {
	if s < r.flight.next && (isACK || r.early.len() == 0) {
		r.repairGap()
	}
}

// READs go beyond the default depth, since a long path needs more to be kept full.
func (selectiveRepeat) readLimits(s *Settings) readLimits {
	limits := readLimits{requests: maxPieces, pieces: maxPieces, allPieces: maxOpenPieces}
	if s.CapsReads {
		limits.requests = s.InitiatorDepth
	}
	return limits
}

func (selectiveRepeat) readFlags(r *Requester, s Seq) selective.Flags {
	if r.reads.orderedEnd > r.flight.unacked && s > r.flight.unacked {
		return selective.Extended
	}
	return selective.Extended | selective.Unordered
}

// Any part of a piece can be asked for, so a response may end anywhere.
func (selectiveRepeat) rereadEnd(r *Requester, s, n Seq) Seq { return min(r.reads.pieceEnd(s), s+n) }
func (selectiveRepeat) mayEndRead(*Requester, bool) bool     { return true }

func (selectiveRepeat) gapLimits() (int, time.Duration) { return selective.MaxSpan, gapLifetime }

func (selectiveRepeat) noteEarly(r *Responder, kept bool) {
	if kept {
		r.owe(packet.ACK, r.psn.Add(-1))
	} else if r.gap.early.len() == 0 {
		r.giveUpOnGap()
	}
}

// An ACK names the ranges that have lately changed. It always names the last, which shows the
// requester how far to look.
func (selectiveRepeat) keptRanges(r *Responder) []byte {
	g := &r.gap
	g.encoded = g.encoded[:0]
	for i := range g.kept {
		if s := &g.kept[i]; i == len(g.kept)-1 || s.untold > 0 && len(g.encoded) < (selective.MaxRanges-1)*selective.RangeLen {
			g.encoded = selective.Range{First: uint16(s.first - r.expected), End: uint16(s.end - r.expected)}.Append(g.encoded)
			s.untold = max(0, s.untold-1)
		}
	}
	return g.encoded
}

// receiveRanges takes the list of packets that the responder keeps beyond packet expected.
func (r *Requester) receiveRanges(ranges []byte, expected Seq) {
	f := &r.flight
	delivered, reach := f.news.Delivered, expected+Seq(selective.Reach(ranges))
	for kept := range selective.Ranges(ranges) {
		r.receiveRange(expected+Seq(kept.First), min(expected+Seq(kept.End), f.next))
	}
	// What was sent before a time-out may still be coming out of a long queue, ahead of its copies.
	if f.news.Delivered > delivered || reach > f.reached {
		r.restartTimers()
	}
	f.reached = max(f.reached, reach)
}

// receiveRange takes the packets from first up to end. Every ACK repeats the highest range, so what
// has landed of that is remembered and passed over.
func (r *Requester) receiveRange(first, end Seq) {
	f, landed := &r.flight, seqRange{first: first, end: end}
	for s := first; s < end; s++ {
		switch {
		case s >= f.landed.first && s < f.landed.end:
			s = f.landed.end - 1
		case f.at(s).response:
			r.park(s)
			landed.first = s + 1
		default:
			r.land(s)
		}
	}
	if end >= f.landed.end {
		f.landed = landed
	}
}

// park notes that the request for response s has arrived, and so has overtaken those before it. That
// request is for the rest of its piece too.
func (r *Requester) park(s Seq) {
	f := &r.flight
	if f.at(s).parked {
		return
	}
	if !f.at(s).again {
		f.overtake(f.at(s).serial)
	}
	for end := min(r.reads.pieceEnd(s), f.next); s < end; s++ {
		f.at(s).parked, f.at(s).timed = true, false
	}
	f.parkedEnd = max(f.parkedEnd, s)
}

// unpark notes that nothing is missing before packet s. The responder has then answered all the requests
// that waited, up to the next that may be missing.
func (f *flight) unpark(s Seq) {
	for ; s < f.next && (f.at(s).parked || f.at(s).fate == arrived); s++ {
		f.at(s).parked = false
	}
}
