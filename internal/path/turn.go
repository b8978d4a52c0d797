package path

import (
	"math"
	"time"

	"github.com/goroce/roce/internal/link"
)

const (
	// maxRoom is a window that never fills within a turn.
	maxRoom = math.MaxInt32

	// maxPacedRequest bounds the burst in which a responder sends one piece of a READ. A
	// standard one keeps to a piece's bounds, so one that overflows a queue does so every time.
	maxPacedRequest = 512 << 10
)

// A Turn is a queue pair's chance to send. The state machines see nothing else of the
// network. It is valid only during the pull that it was handed to.
type Turn struct {
	flow *Flow

	budget   int  // bytes until the turn is over
	room     int  // what may still be put in flight
	inFlight int  // the flow's, with what this turn has added
	window   int  // the path's
	paced    bool // the path grants its window a little at a time
	shared   bool // other flows are using the window
}

func (t *Turn) begin(budget int) { *t = Turn{flow: t.flow, budget: budget} }

// Over reports whether to stop and let others run. It is best to stop between two
// batches, since half a batch costs nearly as much as a whole one.
func (t *Turn) Over() bool {
	return t.budget <= 0 || t.budget < Burst/4 && t.flow.writer.isFull()
}

// Fits reports whether weight more may be put in flight. Any room at all is enough for
// a flow with nothing in flight, or a small window would never move.
func (t *Turn) Fits(weight int) bool { return weight <= t.room || t.inFlight == 0 && t.room > 0 }

// Room returns how much more may be put in flight.
func (t *Turn) Room() int { return t.room }

// Charge notes that weight more is in flight.
func (t *Turn) Charge(weight int) { t.room, t.inFlight = t.room-weight, t.inFlight+weight }

// Window returns the path's congestion window.
func (t *Turn) Window() int { return t.window }

// RequestSize returns how much to ask for in one request, if no more than pieces can be
// outstanding. A flow that is alone can count on the whole window, and one that shares it only
// on what it has been granted.
func (t *Turn) RequestSize(pieces int) int {
	// With two pieces to a window, one is asked for while the other arrives.
	half := t.window / min(2, pieces)
	switch {
	case t.shared:
		return min(half, t.room)
	case t.paced:
		return min(half, max(t.room, t.window/pieces), maxPacedRequest)
	}
	return half
}

// HasSmallSocket reports whether the window is held down by a small socket buffer, although the
// peer's packets arrive in large batches, which take less of such a buffer.
func (t *Turn) HasSmallSocket() bool {
	return t.flow.device.MaxInFlight < 2*Burst && t.flow.path.coalesces.Load()
}

// Now returns the time, for timing a packet. A step's own idea of it may be old.
func (t *Turn) Now() time.Duration { return t.flow.device.Clock.Now() }

// Aim addresses the packets that follow. It is for UD, where each has its own peer, and for a CNP.
func (t *Turn) Aim(e link.Envelope) { t.flow.Aim(e) }

// Add returns n bytes for the next packet, of which payload are its data. They are
// valid until the next call on t.
func (t *Turn) Add(n, payload int) []byte {
	t.budget -= Weight(payload)
	return t.flow.writer.add(n)
}

// Undo takes back the n bytes of the latest Add.
func (t *Turn) Undo(n int) { t.flow.writer.undo(n) }

// Last returns the latest packet, or nil if that has been sent.
func (t *Turn) Last() []byte { return t.flow.writer.last() }

// RepeatAsRxe sends the latest packet a second time, with the ICRC that rxe expects.
func (t *Turn) RepeatAsRxe() { t.flow.writer.repeatAsRxe() }
