package udp

import (
	"sync"
	"sync/atomic"
	"time"
)

// reliefTime is how long a job may hold up a reader, give or take as much again.
const reliefTime = 5 * time.Millisecond

// A relief starts another reader when one is stuck in a job, so that a queue pair
// that waits for its memory or a disk never stalls the others.
type relief struct {
	start func()

	// ticks counts entries and exits, so it is odd during a job. Whoever makes it
	// even again decides who reads on.
	ticks    atomic.Uint64
	watching atomic.Bool

	mu      sync.Mutex
	timer   *time.Timer
	seen    uint64 // ticks, at the last look
	stopped bool
}

// enter is called by the reader before a job.
func (r *relief) enter() (ticket uint64) {
	ticket = r.ticks.Add(1)
	if !r.watching.Load() {
		r.mu.Lock()
		r.watch(ticket)
		r.mu.Unlock()
	}
	return ticket
}

// leave is called after the job, and reports whether the caller is still the reader.
func (r *relief) leave(ticket uint64) bool {
	if r.ticks.CompareAndSwap(ticket, ticket+1) {
		return true
	}
	r.mu.Lock() // the next reader must have started before this one ends
	defer r.mu.Unlock()
	return false
}

func (r *relief) watch(ticks uint64) {
	r.seen = ticks
	r.watching.Store(true)
	if r.timer == nil {
		r.timer = time.AfterFunc(reliefTime, r.look)
	} else {
		r.timer.Reset(reliefTime)
	}
}

func (r *relief) look() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.watching.Store(false)
	switch ticks := r.ticks.Load(); {
	case r.stopped:
	case ticks != r.seen:
		r.watch(ticks)
	case ticks%2 == 1 && r.ticks.CompareAndSwap(ticks, ticks+1):
		r.start()
	}
}

func (r *relief) stop() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.stopped = true; r.timer != nil {
		r.timer.Stop()
	}
}
