package sched

import (
	"sync"
	"sync/atomic"
	"time"
)

const (
	// mostStall is how long a round can hold up an executor. It is replaced at the second look, and the
	// timer for each may be a millisecond late.
	mostStall    = 10 * time.Millisecond
	watchdogTime = mostStall/2 - time.Millisecond

	// After a replacement, steps are left to the tasks' own goroutines until the stuck one has
	// returned, and for cautionTime more. Whatever held it up may hold up many other tasks too, and
	// each would cost a replacement. This way they cost at most a tenth of the time.
	cautionTime = 10 * mostStall
)

// A watchdog starts a successor for an executor that is stuck in a round, so that a queue pair which
// waits for the application's code, or for a page of a mapped file, never stalls the others.
type watchdog struct {
	sched     *Scheduler
	successor func()

	// ticks counts entries and exits, so it is odd during a step. Whoever makes it even again, the
	// executor or the timer, decides which goroutine goes on.
	ticks    atomic.Uint64
	rounds   atomic.Uint64 // counts those that have begun
	watching atomic.Bool   // the timer is running

	mu      sync.Mutex // guards what follows
	timer   Timer
	seen    uint64 // rounds, at the last look
	stopped bool
}

// guard calls f, and reports whether the calling goroutine is still the executor.
func (w *watchdog) guard(f func()) bool {
	ticket := w.ticks.Add(1)
	if !w.watching.Load() {
		w.mu.Lock()
		w.watch()
		w.mu.Unlock()
	}
	if f(); w.ticks.CompareAndSwap(ticket, ticket+1) {
		return true
	}
	w.mu.Lock() // the successor must have started before this goroutine ends
	defer w.mu.Unlock()
	w.sched.cautiousUntil.Store(int64(w.sched.clock.Now() + cautionTime))
	w.sched.stuck.Add(-1)
	return false
}

func (w *watchdog) watch() {
	w.seen = w.rounds.Load()
	w.watching.Store(true)
	if w.timer == nil {
		w.timer = w.sched.clock.AfterFunc(watchdogTime, w.look)
	} else {
		w.timer.Reset(watchdogTime)
	}
}

// look runs on the timer. It stops watching an executor that has been idle since the
// last look, and replaces one that is still in the same round.
func (w *watchdog) look() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.watching.Store(false)
	switch ticks := w.ticks.Load(); {
	case w.stopped:
	case w.rounds.Load() != w.seen:
		w.watch()
	case ticks%2 == 1 && w.ticks.CompareAndSwap(ticks, ticks+1):
		w.sched.stuck.Add(1)
		w.successor()
	}
}

func (w *watchdog) stop() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.stopped = true
	if w.timer != nil {
		w.timer.Stop()
	}
}

// isCautious reports whether a recent replacement keeps the executors from running steps.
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
