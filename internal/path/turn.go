package path

import (
	"math"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/verbs"
	"github.com/goroce/roce/packet"
)

const (
	// maxRoom is a window that never fills within a turn.
	maxRoom = math.MaxInt32

	// maxPacedRequest bounds the burst in which a responder sends one piece of a READ. A
	// standard one keeps to a piece's bounds, so one that overflows a queue does so every time.
	maxPacedRequest = 512 << 10
)

// A Turn is a queue pair's chance to send. The protocol sees nothing else of the network. It is valid
// only during the pull that it was handed to.
type Turn struct {
	Writer

	budget   int  // bytes until the turn is over
	room     int  // what may still be put in flight
	inFlight int  // the flow's, with what this turn has added
	window   int  // the path's
	quantum  int  // the most to send between two acknowledgements
	paced    bool // the path grants its window a little at a time
	sums     bool // the packets will get an ICRC
	shared   bool // other flows are using the window

	// smallSocket says that a small socket buffer holds the window down, although the peer's packets
	// arrive in large batches, which take less of such a buffer.
	smallSocket bool
}

// A Writer takes the packets of a turn.
type Writer interface {
	// Append returns room for the next packets, of n bytes each: for one, or up to most if they fit in the same
	// send. It is valid until the next call.
	Append(n, most int) []byte
	// Undo takes back the latest Append.
	Undo()
	// Spare returns the length of the longest packet that can share the latest one's datagram.
	Spare() int
	// Apart says whether the packets that follow must each have a datagram of their own.
	Apart(bool)
	// Last returns the latest packet, or nil if that has been sent.
	Last() []byte
	// RepeatAsRxe sends the latest packet a second time, with the ICRC that rxe expects.
	RepeatAsRxe()
	// IsFull reports whether the next packet starts another send, unless it is tiny.
	IsFull() bool
}

// NewTurn returns a turn of about budget bytes, in which a whole window is free.
func NewTurn(w Writer, budget, window int) Turn {
	return Turn{Writer: w, budget: budget, room: window, window: window, quantum: window / 2}
}

// Over reports whether to stop and let others run. It is best to stop between two
// batches, since half a batch costs nearly as much as a whole one.
func (t *Turn) Over() bool {
	return t.budget <= 0 || t.budget < Burst/4 && t.IsFull()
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

// Quantum returns the most to send without asking for an ACK.
func (t *Turn) Quantum() int { return t.quantum }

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
	return min(half, max(t.quantum, t.window/pieces))
}

// ResponseWeight returns what a READ's response of some weight counts in the window. That allows for
// lone datagrams, which take twice their size in a socket.
func (t *Turn) ResponseWeight(weight int) int {
	if t.smallSocket {
		return weight - weight/3
	}
	return weight
}

// Responses returns how many responses to ask for in one piece of a READ, if n may be. A batch has one
// size of packet, so the First goes with one Middle and the Last alone. Through a small socket, the
// Middles between had best fill their batches.
func (t *Turn) Responses(n, mtu int) int {
	const apart = 3
	if full := link.Segments(packet.RCReadResponseMiddle.Len(mtu)); t.smallSocket && n > apart+full {
		return n - (n-apart)%full
	}
	return n
}

// Add is Append, for a packet of which payload bytes are data.
func (t *Turn) Add(n, payload int) []byte {
	t.budget -= Weight(payload)
	return t.Append(n, 1)
}

// AddMiddles adds p, a Middle packet with mtu bytes of payload, and those that follow it up to most in all, as
// far as they fit in the same send. It returns the places for their payloads.
func (t *Turn) AddMiddles(p *packet.Packet, mtu, most int) verbs.Payloads {
	size, weight := p.Opcode.Len(mtu), Weight(mtu)
	run := t.Append(size, max(1, min(most, (t.budget+weight-1)/weight)))
	t.budget -= len(run) / size * weight
	p.Frame(run[:size], mtu)
	link.MakeRun(run, size)
	return verbs.Middles(run, mtu).Summing(t.sums)
}

// AskForACK sets the AckReq bit of the latest packet, and reports false if that has been sent.
func (t *Turn) AskForACK() bool {
	datagram := t.Last()
	if datagram != nil {
		link.SetAckReq(datagram)
	}
	return datagram != nil
}
