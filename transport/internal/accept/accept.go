// Package accept turns a listener's requests into connections that wait to be
// taken. Requests are answered only while Take waits, and are otherwise left to the
// listener's owner.
package accept

import (
	"cmp"
	"context"
	"net"
	"sync"
)

// DefaultBacklog is how many requests or connections may wait if a listener does not say.
const DefaultBacklog = 128

// A Config ties a Queue to a listener with requests R and connections C.
type Config[R, C any] struct {
	// Backlog bounds the connections that are being set up or wait to be taken.
	Backlog int

	// Closed is closed once the listener or its device is.
	Closed <-chan struct{}

	// Request waits for the next request.
	Request func(context.Context) (R, error)

	// Handshake accepts or rejects a request. Each call has a goroutine of its own,
	// so a peer that stalls holds up no other.
	Handshake func(context.Context, R) (conn C, accepted bool)

	// Discard closes a connection that nobody will take.
	Discard func(C)
}

// A Queue holds the connections that a listener has accepted and its owner has not
// yet taken. It is safe for concurrent use.
type Queue[R, C any] struct {
	cfg   Config[R, C]
	slots chan struct{} // holds a token for each place in the backlog that is in use
	ready chan C

	handshakes context.Context // ends with Close
	cancel     context.CancelFunc
}

// NewQueue returns an empty queue. Its owner must close it.
func NewQueue[R, C any](cfg Config[R, C]) *Queue[R, C] {
	q := &Queue[R, C]{cfg: cfg, slots: make(chan struct{}, cmp.Or(cfg.Backlog, DefaultBacklog)), ready: make(chan C)}
	q.handshakes, q.cancel = context.WithCancel(context.Background())
	return q
}

// Take waits for the next connection. It fails with [net.ErrClosed] once the
// listener is closed.
func (q *Queue[R, C]) Take(ctx context.Context) (conn C, err error) {
	select {
	case <-q.cfg.Closed:
		return conn, net.ErrClosed
	default:
	}
	var answering sync.WaitGroup
	defer answering.Wait() // later requests belong to the owner again
	waiting, stop := context.WithCancel(ctx)
	defer stop()
	answering.Go(func() { q.answer(waiting) })
	select {
	case conn = <-q.ready:
		return conn, nil
	case <-q.cfg.Closed:
		return conn, net.ErrClosed
	case <-ctx.Done():
		return conn, ctx.Err()
	}
}

// answer starts a handshake for each request until ctx ends or the listener closes.
// It takes a request only when the backlog has a place for its connection.
func (q *Queue[R, C]) answer(ctx context.Context) {
	for {
		select {
		case q.slots <- struct{}{}:
		case <-q.cfg.Closed:
			return
		case <-ctx.Done():
			return
		}
		request, err := q.cfg.Request(ctx)
		if err != nil {
			<-q.slots
			return
		}
		go func() {
			q.offer(request)
			<-q.slots
		}()
	}
}

// offer accepts a request, and holds the connection until it is taken.
func (q *Queue[R, C]) offer(request R) {
	conn, accepted := q.cfg.Handshake(q.handshakes, request)
	if !accepted {
		return
	}
	select {
	case q.ready <- conn:
	case <-q.cfg.Closed:
		q.cfg.Discard(conn)
	}
}

// Close ends the handshakes under way. The listener must be closed first, so that
// their peers are told of a refusal.
func (q *Queue[R, C]) Close() { q.cancel() }
