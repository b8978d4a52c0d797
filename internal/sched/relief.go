package sched

import (
	"sync"
	"sync/atomic"
	"time"
)

const (
	// reliefTime is how often the relief looks, so a step can hold up a stand-in for
	// between one and two times this.
	reliefTime = 5 * time.Millisecond

	// shunTime is how long a task that has held up a stand-in is left to its own
	// goroutine. One that is always slow so costs the others at most a tenth of the time.
	shunTime = 20 * reliefTime
)

// A relief starts a successor for a stand-in that is stuck in a step, so that a queue
// pair that waits for the application's code never stalls the others.
type relief struct {
	clock     Clock
	successor func()

	// ticks counts entries and exits, so it is odd during a step. Whoever makes it
	// even again, the stand-in or the timer, decides who has the post.
	ticks    atomic.Uint64
	watching atomic.Bool // the timer is running

	mu      sync.Mutex // guards what follows
	timer   Timer
	seen    uint64 // ticks, at the last look
	stopped bool
}

// enter is called by the stand-in before a step.
func (r *relief) enter() (ticket uint64) {
	ticket = r.ticks.Add(1)
	if !r.watching.Load() {
		r.mu.Lock()
		r.watch(ticket)
		r.mu.Unlock()
	}
	return ticket
}

// leave is called after the step, and reports whether the caller still has the post.
func (r *relief) leave(ticket uint64) (stillOnDuty bool) {
	if r.ticks.CompareAndSwap(ticket, ticket+1) {
		return true
	}
	r.mu.Lock() // the successor must have started before this goroutine ends
	defer r.mu.Unlock()
	return false
}

func (r *relief) watch(ticks uint64) {
	r.seen = ticks
	r.watching.Store(true)
	if r.timer == nil {
		r.timer = r.clock.AfterFunc(reliefTime, r.look)
	} else {
		r.timer.Reset(reliefTime)
	}
}

// look runs on the timer. It stops watching a stand-in that has been idle since the
// last look, and relieves one that has been in the same step.
func (r *relief) look() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.watching.Store(false)
	switch ticks := r.ticks.Load(); {
	case r.stopped:
	case ticks != r.seen:
		r.watch(ticks)
	case ticks%2 == 1 && r.ticks.CompareAndSwap(ticks, ticks+1):
		r.successor()
	}
}

func (r *relief) stop() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.stopped = true
	if r.timer != nil {
		r.timer.Stop()
	}
}

func (t *Task) shun() { t.shunned.Store(int64(t.sched.clock.Now() + shunTime)) }

func (t *Task) isShunned() bool {
	until := t.shunned.Load()
	if until == 0 {
		return false
	}
	if t.sched.clock.Now() < time.Duration(until) {
		return true
	}
	t.shunned.CompareAndSwap(until, 0) // which spares later steps the clock
	return false
}
