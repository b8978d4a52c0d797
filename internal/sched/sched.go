// Package sched decides who runs a queue pair's step, and when. Nothing else does.
//
// A queue pair is a [Task], and one step of it runs at a time. It has a goroutine of its own. Waking
// that also wakes a thread, which costs more than most steps do, so others may run a step instead:
//
//   - An executor runs the steps of several tasks in a round, so that their packets can share a send.
//     A socket's [Reader] is one, for the tasks that it has just read packets for. The device's worker
//     is the other, for tasks with little to send while no reader polls (queue.go).
//   - A poster, which is a goroutine of the application, sends a short request that has no other
//     ahead of it ([Task.Posted]).
//   - A waiter, which is one too, takes the reader's place while all traffic is for the task that it
//     waits for (waiter.go).
//
// Bulk, and what is known to be slow, is left to the task's own goroutine (task.go). Any step but a
// poster's may still wait for the application's code. If that holds up an executor, a new goroutine
// takes its place (watchdog.go).
//
// The package knows nothing of the protocol. A [Stepper] only says how much work it has.
package sched

import (
	"math"
	"sync"
	"sync/atomic"
	"time"
)

// Never is the deadline of something that is not due.
const Never = time.Duration(math.MaxInt64)

// A Clock tells the time since some start, and runs timers. Only a simulation needs
// any but [NewClock]'s, which follows virtual time too.
type Clock interface {
	Now() time.Duration
	AfterFunc(d time.Duration, f func()) Timer
}

// A Timer is the part of a [time.Timer] that the engine uses.
type Timer interface {
	Reset(d time.Duration) bool
	Stop() bool
}

// NewClock returns the system's clock, starting at 0.
func NewClock() Clock { return &systemClock{time.Now()} }

type systemClock struct{ start time.Time }

// Now costs half as much as time.Now, which reads the wall clock too.
func (c *systemClock) Now() time.Duration { return time.Since(c.start) }

func (c *systemClock) AfterFunc(d time.Duration, f func()) Timer { return time.AfterFunc(d, f) }

// A Scheduler runs the tasks of one device. It is safe for concurrent use.
type Scheduler struct {
	clock    Clock
	newGauge func() Gauge
	timers   timerHeap
	queue    runQueue
	worker   rounds
	tasks    atomic.Uint64 // how many were ever made, which numbers them

	waiterStep sync.RWMutex // is only ever tried for writing; see ExcludeWaiters

	stuck         atomic.Int32 // goroutines that have been replaced, and are still in their step
	cautiousUntil atomic.Int64 // see cautionTime; 0 if that is over

	// lastPoster is the number of the task that had the latest short post since the
	// last read. Without one it is nobody, or crowd if that read served several tasks.
	lastPoster atomic.Uint64
}

const (
	nobody = 0
	crowd  = math.MaxUint64
)

// New returns a scheduler. Its owner calls [Scheduler.Work] on a goroutine.
func New(clock Clock, newGauge func() Gauge) *Scheduler {
	s := &Scheduler{clock: clock, newGauge: newGauge, timers: timerHeap{clock: clock, timerAt: Never}}
	s.queue.wake, s.worker.watchdog.sched = make(chan struct{}, 1), s
	return s
}

// Close ends the worker and the timer. It is called after all tasks have ended.
func (s *Scheduler) Close() {
	s.timers.stop()
	s.queue.close()
}

// crowded notes a short post on t, and reports whether posts on other tasks are
// likely to follow at once. That is so if another task has had one since the last
// read, or if that read brought news for several.
func (s *Scheduler) crowded(t *Task) bool {
	last := s.lastPoster.Load()
	if last == t.number {
		return false
	}
	s.lastPoster.Store(t.number)
	return last != nobody
}

// noteRead records how many tasks a read has served.
func (s *Scheduler) noteRead(tasks int) {
	next := uint64(nobody)
	if tasks > 1 {
		next = crowd
	}
	if s.lastPoster.Load() != next { // a store would take the cache line from the posters
		s.lastPoster.Store(next)
	}
}
