package engine

import (
	"context"
	"fmt"
	"net"
	"sync/atomic"
	"time"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/sched"
	"github.com/goroce/roce/packet/mad"
)

// Terms are what a handshake has agreed for a queue pair, beyond its attributes.
type Terms struct {
	// Route is the handshake's. The queue pair sends from its port, in its form and its session.
	Route link.Envelope
	// GUID is the peer's, which tells whether it has extensions, and which instance it is.
	GUID mad.GUID
	// UncappedReads says that InitiatorDepth came from a handshake between defaults, so that it
	// is no limit on READs which take no slot at the peer.
	UncappedReads bool
	// DelayedACK lets short messages of both ends go without asking for an ACK, which then
	// follows within a few milliseconds.
	DelayedACK bool
	// CutsShort lets packing cut in two a message that would fit one packet, and so be placed at once.
	CutsShort bool
	// MovedAt, if set, is when a packet of the connection last got through. Queue pairs that live and
	// die together share it.
	MovedAt *atomic.Int64
}

// A Connection is what a connection needs of its queue pair.
type Connection interface {
	// Agree gives the queue pair its terms. They are for the next call of Connect, which makes an
	// RC queue pair a connection: one whose peer is known to have been up.
	Agree(Terms)
	// When returns a channel that is closed once a condition holds, which it may already.
	When(Condition) <-chan struct{}
	// WindDown lets the peer begin no new operation, and tells how far it has come with
	// those that it has begun. It may be called again and again.
	WindDown() Service
	// Task is for those who wait for the queue pair.
	Task() *sched.Task
	// Progress does not wait.
	Progress() Progress
	// Detach makes the queue pair of a closed connection let go of the program's memory. Calls and
	// receives fail with [ErrDetached], and the peer's requests are no longer carried out. Requests
	// that have been posted go on from a copy.
	Detach()
	// Flush returns once the peer has all that was posted before, even after Detach.
	Flush(context.Context) error
}

// A Condition is something about a queue pair that its connection can wait for. All but Heard
// come true when the queue pair fails.
type Condition uint8

// The conditions.
const (
	Heard    Condition = iota // the peer has shown that it is connected
	Sent                      // no send request is outstanding
	Served                    // [Service].Busy is false
	ReadOver                  // [Service].ReadMayGoOn is false
)

// ErrDetached is the cause of the failures that [Connection].Detach brings about.
var ErrDetached = fmt.Errorf("disconnecting: %w", net.ErrClosed)

// A Progress tells a queue pair whose requests get through from one whose peer takes nothing.
type Progress struct {
	Silence time.Duration // since a packet last got through
	Overdue time.Duration // the longest silence of a path that works
}

// Plus returns the progress of two queue pairs together.
func (p Progress) Plus(q Progress) Progress {
	return Progress{min(p.Silence, q.Silence), max(p.Overdue, q.Overdue)}
}

// A Service is how far a responder has come with its peer's operations.
type Service struct {
	Busy       bool          // a message is partly received, or a reply partly sent
	Unreliable bool          // the rest of that message may never come
	Silence    time.Duration // since the last progress
	CutOff     error         // if set, the queue pair failed while it was busy

	ReadMayGoOn bool          // the last request may have been a piece of a longer READ
	Reads       uint64        // counts such requests
	ReadGap     time.Duration // the longest wait so far for a piece of that READ
}
