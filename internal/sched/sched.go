// Package sched decides who runs a queue pair's step, and when. Nothing else does.
//
// A queue pair is a [Task]. It has a goroutine of its own, and one step of it runs
// at a time. Waking that goroutine also wakes a thread, which costs more than most
// steps do, so three others may stand in for it:
//
//   - A socket's [Reader] runs the steps of the tasks that it has just read packets for.
//   - A poster sends a short request that has no other ahead of it ([Task.Posted]).
//   - The gatherer, one goroutine for the device, runs the steps of tasks that have
//     little to send. It runs them in rounds, so that their packets can share a send.
//
// A step may wait for the application's code. If it holds up a reader or the
// gatherer, a new goroutine takes that one's place (relief.go). A poster's step
// never waits for that code.
//
// The package knows nothing of the protocol. A [Role] tells a step what it may do,
// and its [Outcome] tells the scheduler what to do next.
package sched

import (
	"math"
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
	agenda   agenda
	gatherer gatherer
	tasks    atomic.Uint64 // how many were ever made, which numbers them

	stuck         atomic.Int32 // goroutines that have been relieved, and are still in their step
	cautiousUntil atomic.Int64 // see cautionTime; 0 if that is over

	// lastPoster is the number of the task that had the latest short post since the
	// last read. Without one it is nobody, or crowd if that read served several tasks.
	lastPoster atomic.Uint64
}

const (
	nobody = 0
	crowd  = math.MaxUint64
)

// New returns a scheduler. Its owner calls [Scheduler.Gather] on a goroutine.
func New(clock Clock) *Scheduler {
	s := &Scheduler{clock: clock, agenda: agenda{clock: clock, timerAt: Never}}
	s.gatherer.init(s)
	return s
}

// Close ends the gatherer and the timer. It is called after all tasks have ended.
func (s *Scheduler) Close() {
	s.agenda.stop()
	s.gatherer.close()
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
