package sched

import (
	"sync"
	"sync/atomic"
	"time"
)

const (
	// reliefTime is how often the relief looks, so a round can hold up a stand-in for
	// between one and two times this.
	reliefTime = 5 * time.Millisecond

	// After a relief, steps are left to the tasks' own goroutines until the stuck one has
	// returned, and for cautionTime more. Whatever held it up may hold up many other tasks
	// too, and each would cost a relief. This way they cost at most a tenth of the time.
	cautionTime = 20 * reliefTime
)

// A relief starts a successor for a stand-in that is stuck in a round, so that a queue
// pair that waits for the application's code never stalls the others.
type relief struct {
	sched     *Scheduler
	successor func()

	// ticks counts entries and exits, so it is odd during a step. Whoever makes it
	// even again, the stand-in or the timer, decides who is on duty.
	ticks    atomic.Uint64
	rounds   atomic.Uint64 // counts those that have begun
	watching atomic.Bool   // the timer is running

	mu      sync.Mutex // guards what follows
	timer   Timer
	seen    uint64 // rounds, at the last look
	stopped bool
}

// enter is called by the stand-in before a step.
func (r *relief) enter() (ticket uint64) {
	ticket = r.ticks.Add(1)
	if !r.watching.Load() {
		r.mu.Lock()
		r.watch()
		r.mu.Unlock()
	}
	return ticket
}

// leave is called after the step, and reports whether the caller is still on duty.
func (r *relief) leave(ticket uint64) (stillOnDuty bool) {
	if r.ticks.CompareAndSwap(ticket, ticket+1) {
		return true
	}
	r.mu.Lock() // the successor must have started before this goroutine ends
	defer r.mu.Unlock()
	r.sched.cautiousUntil.Store(int64(r.sched.clock.Now() + cautionTime))
	r.sched.stuck.Add(-1)
	return false
}

func (r *relief) watch() {
	r.seen = r.rounds.Load()
	r.watching.Store(true)
	if r.timer == nil {
		r.timer = r.sched.clock.AfterFunc(reliefTime, r.look)
	} else {
		r.timer.Reset(reliefTime)
	}
}

// look runs on the timer. It stops watching a stand-in that has been idle since the
// last look, and relieves one that is still in the same round.
func (r *relief) look() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.watching.Store(false)
	switch ticks := r.ticks.Load(); {
	case r.stopped:
	case r.rounds.Load() != r.seen:
		r.watch()
	case ticks%2 == 1 && r.ticks.CompareAndSwap(ticks, ticks+1):
		r.sched.stuck.Add(1)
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

// isCautious reports whether a recent relief keeps readers and the gatherer from standing in.
func (s *Scheduler) isCautious() bool {
	if s.stuck.Load() > 0 {
		return true
	}
	until := s.cautiousUntil.Load()
	if until == 0 {
		return false
	}
	if s.clock.Now() < time.Duration(until) {
		return true
	}
	s.cautiousUntil.CompareAndSwap(until, 0) // which spares later rounds the clock
	return false
}
