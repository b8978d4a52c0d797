package sched

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goroce/roce/internal/chans"
)

// A runQueue holds the tasks that want a short step. A reader that polls takes them between two
// reads, and needs no waking for it. If there is none, the worker is woken. Meanwhile more tasks join
// the queue, and their packets then share a send.
type runQueue struct {
	wake    chan struct{} // for the worker
	pollers atomic.Int32  // readers that are polling; changed under mu
	filled  atomic.Bool   // either list has a task

	mu     sync.Mutex // guards what follows
	ready  []*Task
	soon   []*Task // which may have a deadline that only a poller can keep
	closed bool
}

func (q *runQueue) add(t *Task) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.ready = append(q.ready, t)
	q.dispatch()
}

// addSoon has t run at a deadline, or as soon as no reader polls.
func (q *runQueue) addSoon(t *Task, deadline time.Duration) {
	t.soonAt.Store(int64(deadline))
	q.mu.Lock()
	defer q.mu.Unlock()
	if !t.isSoon {
		t.isSoon, q.soon = true, append(q.soon, t)
	}
	q.dispatch()
}

// addPollers notes that a reader has begun to poll, or with -1 that it has stopped.
func (q *runQueue) addPollers(n int32) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.pollers.Add(n)
	q.dispatch()
}

// dispatch wakes the worker, if there is work that no reader will see.
func (q *runQueue) dispatch() {
	if q.pollers.Load() == 0 {
		if q.promote(Never); len(q.ready) > 0 {
			chans.Signal(q.wake)
		}
	}
	q.filled.Store(len(q.ready)+len(q.soon) > 0)
}

// promote makes the tasks ready whose near deadlines have come, and forgets those that no longer have one.
func (q *runQueue) promote(now time.Duration) {
	q.soon = slices.DeleteFunc(q.soon, func(t *Task) bool {
		deadline := time.Duration(t.soonAt.Load())
		if t.isSoon = deadline > now; !t.isSoon && deadline != 0 && t.enqueue() {
			q.ready = append(q.ready, t)
		}
		return !t.isSoon
	})
}

// take adds the tasks that are ready to a round. It reports false once the scheduler is closed.
func (q *runQueue) take(round []*Task, now time.Duration) (_ []*Task, open bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.promote(now)
	round = append(round, q.ready...)
	clear(q.ready)
	q.ready = q.ready[:0]
	q.dispatch()
	return round, !q.closed
}

func (q *runQueue) close() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.closed = true
	chans.Signal(q.wake)
}

// Work is the worker's goroutine. It returns after [Scheduler.Close].
func (s *Scheduler) Work() {
	s.worker.Serve(func() {
		for s.worker.runRound(false) && s.awaitRound() {
		}
	})
}

func (s *Scheduler) awaitRound() (open bool) {
	<-s.queue.wake
	s.worker.round, open = s.queue.take(s.worker.round, 0)
	return open
}

// WorkOnce is Work for a simulation, which has no goroutines. It runs one round, and is called when
// [Scheduler.WorkerWoken] is true.
func (s *Scheduler) WorkOnce() {
	s.awaitRound()
	s.worker.runRound(false)
}

// WorkerWoken reports whether the worker has been asked for a round.
func (s *Scheduler) WorkerWoken() bool { return len(s.queue.wake) > 0 }
