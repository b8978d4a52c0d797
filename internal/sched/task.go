package sched

import (
	"runtime"
	"sync/atomic"
	"time"

	"github.com/goroce/roce/internal/chans"
)

const (
	// shortBytes is the most that counts as short: a few packets, which are better off sharing a
	// send than filling one.
	shortBytes = 16 << 10
	// bulkBytes is the most that a step takes in or sends while others wait for its goroutine. More
	// is worth waking the task's own, which can run on another processor.
	bulkBytes = 2 * shortBytes
	// A deadline within soonTime is kept by a reader that polls, since no timer is so precise.
	soonTime = 25 * time.Microsecond
)

// A Stepper is what a task runs. A whole step calls the methods in this order, and Begin again once
// packets have been received. A poster skips Arrived and Receive, and a step that finds more work than
// its role allows ends early.
type Stepper interface {
	// Begin brings the stepper up to date.
	Begin(now time.Duration)
	// Arrived returns how many bytes Receive would take, and whether that is known to be slow.
	Arrived() (bytes int, slow bool)
	// Receive handles those packets and the deadlines that have passed.
	Receive()
	// Unsent returns how many bytes wait to be sent, or at least most.
	Unsent(most int) int
	// Send sends a bounded part of them.
	Send(Mode) Outcome
}

// A Mode says how to send.
type Mode struct {
	NoWait  bool // neither call the application's code, nor wait for it
	Share   bool // short packets may wait in an outbox for the end of the round
	Precise bool // a deadline of some microseconds can be kept
}

// An Outcome is how a step went.
type Outcome struct {
	More     bool          // work is left for another step
	Declined bool          // work is left that the step was not allowed to do
	Deadline time.Duration // when a step is due even if nothing happens, or Never
	Sent     bool          // packets left, so an answer is likely
	Delayed  bool          // an ACK is waiting to travel with an application's answer, at either end
	Held     Outbox        // if set, it must be flushed at the end of the round
}

// An Outbox holds packets that wait to share a send.
type Outbox interface{ Flush() }

// A role is who runs a step.
type role uint8

const (
	own      role = iota // the task's goroutine, which may do anything
	executor             // a reader or the worker, which begins nothing that is known to be slow
	waiter               // a goroutine of the application in the reader's place, while no step can wait for the application
	poster               // a goroutine of the application, which only sends and never waits
	caller               // a poster that has time to send more
)

// A Task is one queue pair, as the scheduler sees it. It is safe for concurrent use.
type Task struct {
	sched   *Scheduler
	number  uint64
	stepper Stepper

	wake    chan struct{} // for the task's goroutine
	stopped chan struct{} // closed when that has ended

	timer  timerEntry
	queued atomic.Bool // an executor is about to run a step
	group  atomic.Pointer[group]
	soonAt atomic.Int64           // a deadline that is too near for the timer, or 0
	isSoon bool                   // the run queue watches that; guarded by its lock
	reader atomic.Pointer[Reader] // the latest that had packets for the task

	// lock is the step lock: it is full during a step and from Lock to Unlock, and guards what
	// follows. It is a channel because a step may wait for the application, and testing/synctest
	// stops the clock while anybody waits for a mutex.
	lock  chan struct{}
	ended bool
}

// NewTask returns a task that is locked, so that its maker can finish building the stepper. The maker
// then calls [Task.Unlock], and [Task.Serve] on a goroutine.
func (s *Scheduler) NewTask(stepper Stepper) *Task {
	t := &Task{
		sched: s, number: s.tasks.Add(1), stepper: stepper,
		wake: make(chan struct{}, 1), stopped: make(chan struct{}), lock: make(chan struct{}, 1),
	}
	Join(t)
	t.timer.filedAt.Store(int64(Never))
	t.Lock()
	return t
}

// Serve is the task's own goroutine. It returns after [Task.End].
func (t *Task) Serve() {
	defer close(t.stopped)
	for more, alive := false, true; alive; {
		if more {
			runtime.Gosched() // a long transfer takes turns with everything else
		} else {
			<-t.wake
		}
		more, alive = t.ownStep()
	}
}

// ServeOnce is Serve for a simulation, which has no goroutines. It takes one step, and is called when
// [Task.Woken] is true.
func (t *Task) ServeOnce() {
	<-t.wake
	if more, _ := t.ownStep(); more {
		chans.Signal(t.wake)
	}
}

// Woken reports whether the task's own goroutine has been asked for a step.
func (t *Task) Woken() bool { return len(t.wake) > 0 }

func (t *Task) ownStep() (more, alive bool) {
	t.Lock()
	defer t.Unlock()
	return !t.ended && t.step(own, false).More, !t.ended
}

// tryStep takes a step in the place of the task's goroutine. It declines if another step is under
// way, rather than wait for it.
func (t *Task) tryStep(role role, inRound bool) Outcome {
	if role == waiter {
		if !t.sched.waiterStep.TryLock() {
			return Outcome{Declined: true}
		}
		defer t.sched.waiterStep.Unlock()
	}
	select {
	case t.lock <- struct{}{}:
	default:
		return Outcome{Declined: true}
	}
	defer t.Unlock()
	if t.ended {
		return Outcome{}
	}
	return t.step(role, inRound)
}

// step takes as much of a step as the role allows. With inRound set, other tasks wait for the goroutine.
func (t *Task) step(role role, inRound bool) Outcome {
	s, now := t.sched, t.sched.clock.Now()
	t.stepper.Begin(now)
	if role < poster {
		bytes, slow := t.stepper.Arrived()
		if slow && role != own || inRound && bytes > bulkBytes {
			return Outcome{Declined: true}
		}
		if t.stepper.Receive(); bytes > 0 {
			now = s.clock.Now() // the application's memory may have been slow
			t.stepper.Begin(now)
		}
	}
	if (inRound || role == poster) && t.stepper.Unsent(bulkBytes+1) > bulkBytes {
		return Outcome{Declined: true}
	}
	precise := role == waiter || s.queue.pollers.Load() > 0
	outcome := t.stepper.Send(Mode{NoWait: role >= poster, Share: inRound, Precise: precise})
	switch isNear := precise && outcome.Deadline-now <= soonTime; {
	case isNear && role == waiter:
		t.soonAt.Store(int64(outcome.Deadline))
		s.timers.set(t, outcome.Deadline+lateTime)
	case isNear:
		s.queue.addSoon(t, outcome.Deadline)
	default:
		if t.soonAt.Load() != 0 {
			t.soonAt.Store(0)
		}
		s.timers.set(t, outcome.Deadline)
	}
	if r := t.reader.Load(); r != nil {
		r.poller.expect(outcome)
	}
	return outcome
}

// finish leaves what a step has not done to the task's goroutine.
func (t *Task) finish(outcome Outcome) {
	if outcome.More || outcome.Declined {
		chans.Signal(t.wake)
	}
}

// Wake asks for a step that will send about so many bytes. It never blocks. A short one is taken in a
// round with those of other tasks, and any other by the task's own goroutine.
func (t *Task) Wake(bytes int) {
	if bytes > shortBytes {
		chans.Signal(t.wake)
	} else if t.enqueue() {
		t.sched.queue.add(t)
	}
}

// enqueue marks the task as due for an executor's step, and reports whether it was not yet.
func (t *Task) enqueue() bool { return !t.queued.Load() && !t.queued.Swap(true) }

// Posted is Wake for new requests, which are alone if no other is ahead of them. The caller sends
// those itself if they are short, unless other tasks are likely to have some to share the send.
func (t *Task) Posted(bytes int, alone bool) {
	switch {
	case t.queued.Load(): // the step that is coming will see them
	case bytes > shortBytes || t.sched.crowded(t) || !alone:
		t.Wake(bytes)
	default:
		t.finish(t.tryStep(poster, false))
	}
}

// Called is Posted for a poster that has time to send, and is likely to wait next. While the socket is
// lent to it, it takes the first step whatever its length, since it could not read beside a goroutine
// that it had woken. Otherwise that goroutine is faster.
func (t *Task) Called(bytes int, alone bool) {
	if (alone || bytes > shortBytes) && t.group.Load().lender.Load() != nil {
		t.finish(t.tryStep(caller, false))
	} else {
		t.Posted(bytes, alone)
	}
}

// Run is Wake for a caller that may wait, and has nothing better to do than to take the step.
func (t *Task) Run() { t.finish(t.tryStep(executor, false)) }

// Lock waits until no step is running, and keeps any from starting until Unlock. It is for calls that
// must take effect before they return.
func (t *Task) Lock() { t.lock <- struct{}{} }

// Unlock undoes Lock.
func (t *Task) Unlock() { <-t.lock }

// End lets no more steps run. The caller has locked the task.
func (t *Task) End() {
	t.ended, t.stepper = true, nil // a reader may remember the task
	t.soonAt.Store(0)
	t.sched.timers.remove(t)
	chans.Signal(t.wake)
}

// Stopped returns a channel that is closed when Serve has returned.
func (t *Task) Stopped() <-chan struct{} { return t.stopped }
