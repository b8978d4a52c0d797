package stream

import (
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goroce/roce/internal/chans"
	"github.com/goroce/roce/internal/sched"
)

// A gate lets the calls of one direction in one at a time, and lets that one sleep until something
// changes. The others need no waking, since whatever ends its wait ends theirs. It is safe for
// concurrent use.
type gate struct {
	turn, wakeup    chan struct{}
	expired, closed atomic.Bool

	mu       sync.Mutex
	deadline time.Time
	timer    *time.Timer
}

func (g *gate) init() { g.turn, g.wakeup = make(chan struct{}, 1), make(chan struct{}, 1) }

// enter waits until the calls that came earlier have left.
func (g *gate) enter() { g.turn <- struct{}{} }
func (g *gate) leave() { <-g.turn }

// sleep waits for wake, the deadline or close, and may take the steps of the trunk's lanes meanwhile.
// It may also return for no reason.
func (g *gate) sleep(lanes *sched.Task) {
	lanes.Await(g.wakeup, nil, nil)
	<-g.wakeup
}

func (g *gate) wake() { chans.Signal(g.wakeup) }

// err returns why a call may not go on, if so.
func (g *gate) err() error {
	switch {
	case g.closed.Load():
		return net.ErrClosed
	case g.expired.Load():
		return os.ErrDeadlineExceeded
	}
	return nil
}

// setDeadline sets when calls give up, or with the zero time that they do not.
func (g *gate) setDeadline(t time.Time) error {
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
func (g *gate) follow() {
	var left time.Duration
	if !g.deadline.IsZero() {
		left = time.Until(g.deadline)
	}
	expired := !g.deadline.IsZero() && left <= 0
	g.expired.Store(expired)
	if expired {
		g.wake()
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

func (g *gate) onTimer() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.follow()
}

// close ends all calls, and reports whether it is the first to.
func (g *gate) close() (first bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	first, g.deadline = !g.closed.Swap(true), time.Time{}
	g.follow()
	g.wake()
	return first
}

// isCancelling reports whether a close would now end a call, or follow a deadline that has passed.
func (g *gate) isCancelling() bool { return len(g.turn) > 0 || g.expired.Load() }
