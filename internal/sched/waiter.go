package sched

import (
	"sync/atomic"
	"time"

	"github.com/goroce/roce/internal/chans"
)

// This file lets a goroutine that waits for one task read the socket itself. Whenever the reader
// wakes a goroutine, the runtime also wakes a thread, and the two then change places or delay the peer.
// A waiter that reads needs nobody to wake it.
//
// That pays only while it is the one goroutine with work to do. So it never yields or takes a break, as
// the reader must: it leaves the program's other goroutines and sockets to an idle processor, and
// gives the socket back if there is none.

const (
	// The reader lends the socket after so many rounds for the same group.
	loneRounds = 16

	// A loan ends with a datagram that no waiter was there to read, which costs a wake-up. It has paid
	// if waiters have taken so many rounds by then. After some loans in a row that have not, each
	// doubles the rounds before the next.
	worthwhileRounds, freeLosses, mostDoublings = 16, 8, 10

	// A waiter polls for this many periods, since its request has only just left.
	waitPeriods = 2

	// A thread that has just been woken looks busy for a while, so only so many looks in a row show
	// that no processor is idle.
	busyLooks = 8

	// A near deadline is kept by the waiter, or by the post that follows its wait. If neither comes, a timer
	// keeps it this much later. One that was due sooner would wake a thread for each message.
	lateTime = time.Millisecond
)

// A group is the tasks whose steps may end one wait: most often a task alone.
type group struct {
	tasks   []*Task
	awaited atomic.Bool            // Await has been called since a reader last asked
	lender  atomic.Pointer[Reader] // that is parked for its waiters
}

// Join makes a waiter for any of the tasks a waiter for them all.
func Join(tasks ...*Task) {
	g := &group{tasks: tasks}
	for _, t := range tasks {
		t.group.Store(g)
	}
}

// A loan is the reader's account of lending its socket.
type loan struct {
	gauge Gauge

	to     *group // that the latest rounds were for
	lent   *group // while the reader is parked for it
	rounds int    // how many were, since the last loan or in this one
	losses int    // loans since the last that paid
	busy   int    // looks since the last that found an idle processor
}

func (l *loan) noteRound(round []*Task) {
	for _, t := range round {
		if g := t.group.Load(); g != l.to {
			l.to, l.rounds = g, min(l.rounds, 0)
		}
	}
	l.rounds += min(len(round), 1)
}

func (l *loan) end() {
	l.lent = nil
	if l.losses++; l.rounds >= worthwhileRounds {
		l.losses = 0
	}
	if l.rounds = loneRounds; l.losses > freeLosses {
		l.rounds -= loneRounds << min(l.losses-freeLosses, mostDoublings)
	}
}

// isAlone reports whether just so many goroutines wait for a processor, and one is idle.
func (l *loan) isAlone(runnable int) bool {
	load := l.gauge()
	if l.busy++; load.Running < load.Processors {
		l.busy = 0
	}
	return load.Runnable == runnable && load.Processors > 1 && l.busy < busyLooks
}

// lend comes after a round. If that seems to have woken a waiter who will soon wait again, lend leaves
// the socket to it, and reports true.
func (r *Reader) lend() bool {
	l := &r.loan
	likely := l.rounds >= loneRounds && len(r.round) == 0 && r.poller.period > 0 && l.to.awaited.Load()
	if !likely || !l.isAlone(1) || !r.sched.admitsWaiters() {
		return false
	}
	r.poller.stop()
	l.to.awaited.Store(false)
	l.rounds, l.lent = 0, l.to
	l.lent.lender.Store(r)
	return true
}

// park waits for a datagram that no waiter was there for, and ends the loan.
func (r *Reader) park() error {
	r.turn.Unlock()
	err := r.pollable.Wait()
	if r.turn.Lock(); err != nil {
		return err
	}
	if g := r.loan.lent; g != nil {
		g.lender.CompareAndSwap(r, nil)
		r.loan.end()
	}
	return nil
}

// Await is for a caller that is about to wait until a step of t leaves a token in ready, or until
// cancel or closed is closed. It may read the socket and take those steps meanwhile. It takes no token,
// and may return at any time, so the caller waits as usual afterwards.
func (t *Task) Await(ready, cancel, closed <-chan struct{}) {
	g := t.group.Load()
	if !g.awaited.Load() {
		g.awaited.Store(true)
	}
	r := g.lender.Load()
	if r == nil || len(ready) > 0 || !r.turn.TryLock() {
		return
	}
	if !r.loan.isAlone(0) || !r.sched.admitsWaiters() {
		r.turn.Unlock()
		return
	}
	r.waiter = g
	r.pollable.Watch(false)
	r.readUntil(ready, cancel, closed)
}

// readUntil is a waiter's read loop, which ends its turn.
func (r *Reader) readUntil(ready, cancel, closed <-chan struct{}) {
	// If a step does not come back, the watchdog ends the turn. Elsewhere a callback may panic, and the
	// program recover.
	inStep := false
	defer func() {
		if !inStep {
			r.giveBack()
		}
	}()
	g, clock, patience := r.waiter, r.sched.clock, waitPeriods*r.poller.period
	now := clock.Now()
	for quietAt, lookAt := now+patience, now+yieldInterval; r.read(); {
		for _, t := range g.tasks {
			if soon := time.Duration(t.soonAt.Load()); soon != 0 && now >= soon && t.enqueue() {
				r.round = append(r.round, t)
			}
		}
		if inStep = len(r.round) > 0; inStep && !r.runSteps() {
			return
		}
		if now = clock.Now(); inStep {
			quietAt, inStep = now+patience, false
		}
		switch {
		case len(ready) > 0:
			return
		case now >= quietAt:
			g.lender.CompareAndSwap(r, nil) // so that later waits do not poll in the same silence
			return
		case now >= lookAt:
			if lookAt = now + yieldInterval; chans.IsReady(cancel) || chans.IsReady(closed) || !r.loan.isAlone(0) {
				return
			}
		}
	}
}

// giveBack ends a waiter's turn. From then on a datagram wakes the reader.
func (r *Reader) giveBack() {
	r.waiter = nil
	r.abandonRound()
	r.pollable.Watch(true)
	r.turn.Unlock()
}

// ExcludeWaiters keeps waiters from taking steps, until AdmitWaiters has been called as often. It is
// for as long as a step might have to wait for the application's code, which could be waiting for the
// very goroutine that takes the step.
func (s *Scheduler) ExcludeWaiters() { s.waiterStep.RLock() }

// AdmitWaiters undoes one call of ExcludeWaiters.
func (s *Scheduler) AdmitWaiters() { s.waiterStep.RUnlock() }

func (s *Scheduler) admitsWaiters() bool {
	admits := s.waiterStep.TryLock()
	if admits {
		s.waiterStep.Unlock()
	}
	return admits
}
