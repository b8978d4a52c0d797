package conn

import (
	"cmp"
	"context"
	"net"
	"sync"
	"sync/atomic"

	"github.com/goroce/roce/internal/chans"
	"github.com/goroce/roce/internal/fifo"
)

const (
	// DefaultBacklog is how many requests or connections may wait if a listener does not say.
	DefaultBacklog = 128

	// maxWaiting is how many dials may wait for a place in one backlog.
	maxWaiting = 1 << 14
)

// A Dial needs a place in the backlog. Its functions must not wait.
type Dial struct {
	// Admit is called when it has a place. One call of [AcceptQueue.Fill] must follow.
	Admit func()

	// Refuse is called instead if too many wait or the queue closes. It is nil for a request to the
	// connection manager, which sees to that.
	Refuse func()

	// Withdrawn reports that it no longer wants the place.
	Withdrawn func() bool
}

// An AcceptQueue holds a listener's connections until they are accepted. Each has a place in the
// backlog, from the start of its handshake. Further dials wait for one, in their order. It is safe
// for concurrent use.
type AcceptQueue[C any] struct {
	done    <-chan struct{}
	discard func(*C)
	arrived chan struct{} // wakes one caller of Take, which wakes the next if more is ready

	// Handshakes is the context for the handshakes of the dials, and ends with Close.
	Handshakes context.Context
	cancel     context.CancelFunc

	mu        sync.Mutex
	free      int // places
	ready     fifo.Queue[*C]
	waiting   fifo.Queue[Dial]
	admitting bool // a goroutine is serving those
}

// NewAcceptQueue returns the queue of a listener that is closed once done is. It calls discard for
// each connection that nobody will take.
func NewAcceptQueue[C any](backlog int, done <-chan struct{}, discard func(*C)) *AcceptQueue[C] {
	q := &AcceptQueue[C]{done: done, discard: discard, free: cmp.Or(backlog, DefaultBacklog), arrived: make(chan struct{}, 1)}
	q.Handshakes, q.cancel = context.WithCancel(context.Background())
	return q
}

// Reserve waits for a place, and reports whether it has got one before ctx has ended or the
// listener has closed. One call of [AcceptQueue.Fill] must then follow.
func (q *AcceptQueue[C]) Reserve(ctx context.Context) bool {
	var decided atomic.Bool // by the admission or by the end of the wait, whichever is first
	admitted := make(chan struct{})
	q.Join(Dial{Withdrawn: decided.Load, Admit: func() {
		if decided.Swap(true) {
			q.Fill(nil)
		}
		close(admitted)
	}})
	select {
	case <-admitted:
	case <-q.done:
	case <-ctx.Done():
	}
	return decided.Swap(true)
}

// Join has d wait for a place. It never waits itself.
func (q *AcceptQueue[C]) Join(d Dial) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for q.waiting.Len() > 0 && q.waiting.First().Withdrawn() {
		q.waiting.Drop(1)
	}
	if d.Refuse != nil && (chans.IsReady(q.done) || q.waiting.Len() >= maxWaiting) {
		d.Refuse()
		return
	}
	q.waiting.Push(d)
	q.admit()
}

// admit gives the free places to the dials that wait. It releases the lock while it calls each.
func (q *AcceptQueue[C]) admit() {
	if q.admitting {
		return
	}
	q.admitting = true
	for q.free > 0 && q.waiting.Len() > 0 && !chans.IsReady(q.done) {
		q.free--
		d := q.waiting.First()
		q.waiting.Drop(1)
		q.mu.Unlock()
		d.Admit()
		q.mu.Lock()
	}
	q.admitting = false
}

// Fill puts c in the place that its dial was given, or frees the place if c is nil.
func (q *AcceptQueue[C]) Fill(c *C) {
	q.mu.Lock()
	closed := chans.IsReady(q.done)
	if c == nil {
		q.free++
		q.admit()
	} else if !closed {
		q.ready.Push(c)
		chans.Signal(q.arrived)
	}
	q.mu.Unlock()
	if c != nil && closed {
		q.discard(c)
	}
}

// Take waits for the next connection. It fails with [net.ErrClosed] once the listener is closed.
func (q *AcceptQueue[C]) Take(ctx context.Context) (*C, error) {
	for !chans.IsReady(q.done) {
		if c := q.tryTake(); c != nil {
			return c, nil
		}
		select {
		case <-q.arrived:
		case <-q.done:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	return nil, net.ErrClosed
}

func (q *AcceptQueue[C]) tryTake() *C {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.ready.Len() == 0 {
		return nil
	}
	c := q.ready.First()
	if q.ready.Drop(1); q.ready.Len() > 0 {
		chans.Signal(q.arrived)
	}
	q.free++
	q.admit()
	return c
}

// Close ends the handshakes, discards the connections that were not taken, and refuses the dials
// that wait. The listener must be closed first, so that peers in mid-handshake are told of a refusal.
func (q *AcceptQueue[C]) Close() {
	q.cancel()
	q.mu.Lock()
	ready, waiting := q.ready.All(), q.waiting.All()
	q.ready, q.waiting = fifo.Queue[*C]{}, fifo.Queue[Dial]{}
	q.mu.Unlock()
	for _, c := range ready {
		q.discard(c)
	}
	for _, d := range waiting {
		if d.Refuse != nil {
			d.Refuse()
		}
	}
}
