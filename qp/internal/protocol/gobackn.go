package protocol

import (
	"time"

	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/internal/selective"
	"github.com/goroce/roce/packet"
)

// A responder sends a standard peer its NAK when more than reorderPackets have overtaken the missing
// one, or when nothing more has come for reorderWait. Until then that packet may merely be late.
const (
	reorderPackets = 8
	reorderWait    = time.Millisecond
)

// goBackN is the recovery of standard RoCE. The responder answers a gap with a sequence NAK, and
// discards all that follows. The requester spends a retry, and sends everything again from the gap.
type goBackN struct{}

func (goBackN) lose(r *Requester, _ Seq) { r.repairGap() }

// Going back costs a whole window, which is worth a wait on any path.
func (goBackN) reorderingWindow(t path.Timing) time.Duration {
	return max(t.ReorderingWindow, t.LeastRTT/4)
}

func (goBackN) probeAnswered(r *Requester, response packet.Opcode) {
	if response == packet.RCAcknowledge { // otherwise the rest of that READ follows
		r.goBack()
	}
}

// After going back, what was on its way is of no use, since it will all come again.
func (goBackN) keepsEarly(r *Requester) bool { return !r.retry.repairing }

func (goBackN) droppedEarly(r *Requester, _ Seq, _ bool) { r.repairGap() }

// Each piece of a READ takes one of the responder's slots, of which a peer that was connected by hand
// may have only one.
func (goBackN) readLimits(s *Settings) readLimits {
	limits := readLimits{requests: s.InitiatorDepth, pieces: 1, allPieces: s.InitiatorDepth}
	if s.KnownDepth {
		limits.pieces = max(1, s.InitiatorDepth)
	}
	return limits
}

func (goBackN) readFlags(*Requester, Seq) selective.Flags { return 0 }

// The responder has given a piece its bounds for good, or will once it arrives.
func (goBackN) rereadEnd(r *Requester, s, _ Seq) Seq { return r.reads.pieceEnd(s) }

func (goBackN) mayEndRead(r *Requester, last bool) bool {
	return last == (r.flight.unacked+1 == r.reads.ends.First())
}

func (goBackN) gapLimits() (int, time.Duration) { return reorderPackets, reorderWait }

func (goBackN) noteEarly(r *Responder, kept bool) {
	if !kept {
		r.giveUpOnGap()
	}
}

func (goBackN) keptRanges(*Responder) []byte { return nil }

// repairGap answers a sign from the peer that the oldest packet, or its response, was lost. One gap
// is repaired once.
func (r *Requester) repairGap() {
	// A resend that still waits for the path's window has been paid for already.
	paid := r.flight.next == r.flight.unacked
	if !r.retry.repairing && (paid || r.spendRetry()) {
		r.goBack()
		// What follows a gap is discarded, so an answer will be to the second copy.
		r.probe.ambiguous = r.flight.unacked
	}
}

// goBack has everything sent again from a packet that was lost.
func (r *Requester) goBack() {
	if f := &r.flight; f.unacked < f.next {
		f.noteLoss(path.Weight(r.MTU), f.at(f.unacked).sentAt) // of the rest, nothing is known
		r.shortenPieces()
	}
	r.retry.repairing = true
	r.rewind()
}
