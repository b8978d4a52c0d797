// Package pipe has the parts of a stream that know nothing of its trunk: how its calls wait, what
// Read takes its data from, and its addresses.
package pipe

import (
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"
)

// ErrWriteClosed is the error of a Write after CloseWrite.
var ErrWriteClosed = fmt.Errorf("after CloseWrite: %w", io.ErrClosedPipe)

// A Gate lets the calls of one direction in one at a time, and lets that one sleep
// until something changes. The others need no waking, since whatever ends its wait
// ends theirs. It is safe for concurrent use.
type Gate struct {
	turn, bell      chan struct{}
	expired, closed atomic.Bool

	mu       sync.Mutex
	deadline time.Time
	timer    *time.Timer
}

// Init must come before any other call.
func (g *Gate) Init() { g.turn, g.bell = make(chan struct{}, 1), make(chan struct{}, 1) }

// Enter waits until the calls that came earlier have left.
func (g *Gate) Enter() { g.turn <- struct{}{} }

// Leave ends the turn that Enter began.
func (g *Gate) Leave() { <-g.turn }

// Sleep waits for Wake, a deadline or Close. It may also return for no reason.
func (g *Gate) Sleep() { <-g.bell }

// Wake makes a current or the next Sleep return.
func (g *Gate) Wake() {
	select {
	case g.bell <- struct{}{}:
	default:
	}
}

// Err returns why a call may not go on, if so.
func (g *Gate) Err() error {
	switch {
	case g.closed.Load():
		return net.ErrClosed
	case g.expired.Load():
		return os.ErrDeadlineExceeded
	}
	return nil
}

// SetDeadline sets when calls give up, or with the zero time that they do not.
func (g *Gate) SetDeadline(t time.Time) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed.Load() {
		return net.ErrClosed
	}
	g.deadline = t
	g.follow()
	return nil
}

// follow brings expired and the timer in line with the deadline.
func (g *Gate) follow() {
	var left time.Duration
	if !g.deadline.IsZero() {
		left = time.Until(g.deadline)
	}
	expired := !g.deadline.IsZero() && left <= 0
	g.expired.Store(expired)
	if expired {
		g.Wake()
	}
	switch {
	case left > 0 && g.timer == nil:
		g.timer = time.AfterFunc(left, g.onTimer)
	case left > 0:
		g.timer.Reset(left)
	case g.timer != nil:
		g.timer.Stop()
	}
}

func (g *Gate) onTimer() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.follow()
}

// Close ends all calls, and reports whether it is the first to.
func (g *Gate) Close() (first bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	first, g.deadline = !g.closed.Swap(true), time.Time{}
	g.follow()
	g.Wake()
	return first
}

// IsCancelling reports whether a Close would now end a call, or follow a deadline that has passed.
func (g *Gate) IsCancelling() bool { return len(g.turn) > 0 || g.expired.Load() }

// IsClosed reports whether Close has been called.
func (g *Gate) IsClosed() bool { return g.closed.Load() }
