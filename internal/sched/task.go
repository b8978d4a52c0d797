package sched

import (
	"runtime"
	"sync/atomic"
	"time"
)

// A Role is who runs a step, and so what the step may do.
type Role uint8

const (
	// Own is the task's own goroutine. Its step may do anything.
	Own Role = iota

	// Sole is a reader or the gatherer with no other task to run. Its step must not
	// begin what is known to be slow, such as waiting for a disk.
	Sole

	// InRound is a reader or the gatherer with several tasks to run. Its step must
	// also leave bulk to the task's own goroutine, which can use another processor.
	// It may hold short packets back for the end of the round.
	InRound

	// Poster is a goroutine of the application. Its step handles no packets that have arrived, and
	// must neither call the application's code nor wait for it.
	Poster
)

// A Stepper is what a task runs.
type Stepper interface {
	// Step does a bounded part of the work that is waiting.
	Step(Role) Outcome
}

// An Outcome is how a step went.
type Outcome struct {
	More     bool          // work is left for another step
	Declined bool          // work is left that the role did not allow
	Deadline time.Duration // when a step is due even if nothing happens, or Never
	Sent     bool          // packets left, so an answer is likely
	Delayed  bool          // an ACK is waiting to travel with an application's answer, at either end
	Woke     bool          // a goroutine of the application may now want the processor
	Held     Outbox        // if set, it must be flushed at the end of the round
}

// An Outbox holds packets that wait to share a send.
type Outbox interface{ Flush() }

// A Post describes new requests to [Task.Posted].
type Post uint8

// The kinds of post.
const (
	Lone  Post = iota // a few packets, with no other request ahead of them
	Short             // a few packets
	Bulk
)

// A Task is one queue pair, as the scheduler sees it. It is safe for concurrent use.
type Task struct {
	sched   *Scheduler
	number  uint64
	stepper Stepper
	bell    chan struct{} // wakes the task's goroutine
	stopped chan struct{} // closed when that has ended

	appointment appointment

	listed     atomic.Bool            // a reader or the gatherer is about to run a step
	reader     atomic.Pointer[Reader] // the latest that had packets for the task
	soonSet    atomic.Bool            // that reader has an errand from WakeSoon
	soonWanted atomic.Bool            // the task still wants that step

	// baton is the step lock: it is full during a step or a Borrow, and guards what
	// follows. It is a channel because a step may wait for the application, and
	// testing/synctest stops the clock while anybody waits for a mutex.
	baton chan struct{}
	ended bool
}

// NewTask returns a task that is borrowed, so that its maker can finish building the
// stepper. The maker then calls [Task.Return], and [Task.Serve] on a goroutine.
func (s *Scheduler) NewTask(stepper Stepper) *Task {
	t := &Task{
		sched: s, number: s.tasks.Add(1), stepper: stepper,
		bell: make(chan struct{}, 1), stopped: make(chan struct{}), baton: make(chan struct{}, 1),
	}
	t.appointment.filedAt.Store(int64(Never))
	t.Borrow()
	return t
}

// Serve is the task's own goroutine. It returns after [Task.End].
func (t *Task) Serve() {
	defer close(t.stopped)
	for more, alive := false, true; alive; {
		if more {
			runtime.Gosched() // a long transfer takes turns with everything else
		} else {
			<-t.bell
		}
		more, alive = t.ownStep()
	}
}

// ServeOnce is Serve for a simulation, which has no goroutines. It takes one step,
// and is called when [Task.Woken] is true.
func (t *Task) ServeOnce() {
	<-t.bell
	if more, _ := t.ownStep(); more {
		t.Wake()
	}
}

// Woken reports whether the task's own goroutine has been asked for a step.
func (t *Task) Woken() bool { return len(t.bell) > 0 }

// ownStep takes a step on the task's own goroutine, unless the task has ended.
func (t *Task) ownStep() (more, alive bool) {
	t.Borrow()
	defer t.Return()
	if t.ended {
		return false, false
	}
	return t.step(Own).More, true
}

// tryStep takes a step in the place of the task's goroutine. It declines if another
// step is under way, rather than wait for it.
func (t *Task) tryStep(role Role) Outcome {
	select {
	case t.baton <- struct{}{}:
	default:
		return Outcome{Declined: true}
	}
	defer t.Return()
	if t.ended {
		return Outcome{}
	}
	return t.step(role)
}

func (t *Task) step(role Role) Outcome {
	outcome := t.stepper.Step(role)
	t.sched.agenda.set(t, outcome.Deadline)
	switch r := t.reader.Load(); {
	case r == nil:
	case outcome.Delayed:
		r.poller.noteDelayedACK()
	case outcome.Sent:
		r.poller.noteSend()
	}
	return outcome
}

// Wake has the task's own goroutine take a step. It never blocks.
func (t *Task) Wake() {
	select {
	case t.bell <- struct{}{}:
	default:
	}
}

// WakeForShort is Wake for a step that will send little. It is taken in a round with
// those of other such tasks: by the reader if that is polling, or else by the gatherer.
func (t *Task) WakeForShort() {
	if !t.list() {
		return
	}
	if r := t.reader.Load(); r == nil || !r.poller.addErrand(errand{task: t}) {
		t.sched.gatherer.add(t)
	}
}

// list marks the task as due for a stand-in's step, and reports whether it was not yet.
func (t *Task) list() bool { return !t.listed.Load() && !t.listed.Swap(true) }

// Posted sees to it that new requests are sent. It may send them itself.
func (t *Task) Posted(post Post) {
	switch {
	case t.listed.Load(): // the step that is coming will see them
	case post == Bulk:
		t.Wake()
	case t.sched.crowded(t), post == Short:
		t.WakeForShort()
	default:
		if outcome := t.tryStep(Poster); outcome.More || outcome.Declined {
			t.Wake()
		}
	}
}

// StepOrWake runs a whole step on the caller's goroutine, and leaves the rest to the task's. It is
// for a caller that may wait, and that the application waits for in turn.
func (t *Task) StepOrWake() {
	if outcome := t.tryStep(Sole); outcome.More || outcome.Declined {
		t.Wake()
	}
}

// WakeSoon asks for a step within d, which is far less than a timer can keep to. Only
// a reader that is polling can promise that, and WakeSoon reports whether one did.
func (t *Task) WakeSoon(d time.Duration) bool {
	r := t.reader.Load()
	if r == nil {
		return false
	}
	t.soonWanted.Store(true)
	if t.soonSet.Swap(true) || r.poller.addErrand(errand{task: t, at: t.sched.clock.Now() + d}) {
		return true
	}
	t.soonSet.Store(false)
	return false
}

// CancelWakeSoon undoes WakeSoon.
func (t *Task) CancelWakeSoon() { t.soonWanted.Store(false) }

// Borrow waits until no step is running, and keeps any from starting until Return.
// It is for calls that must take effect before they return.
func (t *Task) Borrow() { t.baton <- struct{}{} }

// Return ends a Borrow.
func (t *Task) Return() { <-t.baton }

// End lets no more steps run. The caller has borrowed the task.
func (t *Task) End() {
	t.ended = true
	t.sched.agenda.remove(t)
	t.Wake()
}

// Stopped returns a channel that is closed when Serve has returned.
func (t *Task) Stopped() <-chan struct{} { return t.stopped }
