package sched

import (
	"sync"

	"github.com/goroce/roce/internal/chans"
)

// rounds is how an executor, which is a reader or the worker, runs the steps of tasks one after
// another. One goroutine at a time is that executor. If a step holds it up, the watchdog starts a
// successor, which takes over all these fields.
type rounds struct {
	watchdog watchdog

	round  []*Task  // whose steps are to be run
	next   int      // the first of them that has not been started
	held   []Outbox // to flush at the end of the round
	waiter *group   // if set, a goroutine that waits for it is the executor for now, and takes only its steps
}

// Serve runs the executor's loop, and starts it again for each successor, so it must begin by
// finishing the round. Serve returns when all of those have.
func (r *rounds) Serve(loop func()) {
	var goroutines sync.WaitGroup
	r.watchdog.successor = func() { goroutines.Go(loop) }
	r.watchdog.successor()
	goroutines.Wait()
	r.watchdog.stop()
}

// runRound runs the steps that are left in the round, and sends what they held back. With carryOver
// set, a lone task that has more to do stays for the next round.
//
// If it returns false the goroutine has been replaced, and must not touch r again.
func (r *rounds) runRound(carryOver bool) bool {
	r.watchdog.rounds.Add(1)
	var carried *Task
	for r.next < len(r.round) {
		t, inRound := r.round[r.next], len(r.round) > 1 && r.waiter == nil
		r.next++
		t.queued.Store(false) // what arrives from now on needs another step
		outcome := Outcome{Declined: true}
		role := executor
		if r.waiter != nil {
			role = waiter
		}
		mayRun := !t.sched.isCautious() && (r.waiter == nil || r.waiter == t.group.Load())
		if mayRun && !r.watchdog.guard(func() { outcome = t.tryStep(role, inRound) }) {
			if t.finish(outcome); outcome.Held != nil { // the successor knows nothing of this outcome
				outcome.Held.Flush()
			}
			return false
		}
		if carryOver && !inRound && outcome.More && !outcome.Declined && carried == nil {
			carried = t
		} else {
			t.finish(outcome)
		}
		if o := outcome.Held; o != nil && (len(r.held) == 0 || r.held[len(r.held)-1] != o) {
			r.held = append(r.held, o)
		}
	}
	clear(r.round)
	if r.round, r.next = r.round[:0], 0; carried != nil && carried.enqueue() {
		r.round = append(r.round, carried)
	}
	for last := len(r.held) - 1; last >= 0; last-- {
		outbox := r.held[last]
		r.held[last], r.held = nil, r.held[:last]
		if !r.watchdog.guard(outbox.Flush) { // a send waits if the socket's buffer is full
			return false
		}
	}
	return true
}

// abandonRound leaves the steps that are left in the round to their tasks' goroutines.
func (r *rounds) abandonRound() {
	for _, t := range r.round[r.next:] {
		t.queued.Store(false)
		chans.Signal(t.wake)
	}
	clear(r.round)
	r.round, r.next = r.round[:0], 0
}
