package sched

import (
	"container/heap"
	"sync"
	"sync/atomic"
	"time"
)

// An agenda wakes tasks at their deadlines, with one timer for all of them.
//
// A deadline moves on with every acknowledgement, and hardly any is ever reached. So a
// task is filed under its earliest one, and later changes cost only a store. When the
// timer fires, it files anew the tasks whose deadlines have moved, without waking them.
type agenda struct {
	clock Clock

	mu      sync.Mutex // guards what follows, and changes of each task's filedAt
	tasks   byFiling
	timer   Timer
	timerAt time.Duration // Never if the timer is not running
}

// An appointment is a task's entry in the agenda.
type appointment struct {
	deadline atomic.Int64 // the one that counts
	filedAt  atomic.Int64 // no later than that, or Never if the task is not filed
	index    int          // in the heap
}

func (a *appointment) filed() time.Duration { return time.Duration(a.filedAt.Load()) }

// set has t woken at the deadline, and not for any earlier one.
func (a *agenda) set(t *Task, deadline time.Duration) {
	t.appointment.deadline.Store(int64(deadline))
	if deadline >= t.appointment.filed() {
		return
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	now := a.clock.Now()
	a.refile(t, now)
	a.setTimer(now)
}

// remove forgets t, so that the agenda does not keep it alive.
func (a *agenda) remove(t *Task) {
	a.mu.Lock()
	defer a.mu.Unlock()
	t.appointment.deadline.Store(int64(Never))
	a.refile(t, 0)
}

// refile puts t where its deadline belongs, or wakes it if that has come.
func (a *agenda) refile(t *Task, now time.Duration) {
	entry := &t.appointment
	if entry.filed() != Never {
		heap.Remove(&a.tasks, entry.index)
	}
	// With this store ahead of the load, a call of set either sees that it must file the
	// task itself, or has its deadline seen here.
	entry.filedAt.Store(int64(Never))
	switch deadline := time.Duration(entry.deadline.Load()); {
	case deadline <= now:
		t.WakeForShort() // most often for a probe
	case deadline != Never:
		entry.filedAt.Store(int64(deadline))
		heap.Push(&a.tasks, t)
	}
}

// fire runs on the timer. It goes on until the first task is truly not due yet.
func (a *agenda) fire() {
	a.mu.Lock()
	defer a.mu.Unlock()
	now := a.clock.Now()
	for looks := len(a.tasks); len(a.tasks) > 0; looks-- {
		first := &a.tasks[0].appointment
		moved := first.deadline.Load() != first.filedAt.Load()
		if first.filed() > now && (!moved || looks <= 0) {
			break
		}
		a.refile(a.tasks[0], now)
	}
	a.timerAt = Never
	a.setTimer(now)
}

// setTimer sees to it that the timer fires by the first filing.
func (a *agenda) setTimer(now time.Duration) {
	if len(a.tasks) == 0 || a.tasks[0].appointment.filed() >= a.timerAt {
		return
	}
	// That time is still to come. Under synctest, a timer that is born due can crash the
	// race detector.
	a.timerAt = a.tasks[0].appointment.filed()
	if a.timer == nil {
		a.timer = a.clock.AfterFunc(a.timerAt-now, a.fire)
	} else {
		a.timer.Reset(a.timerAt - now)
	}
}

func (a *agenda) stop() {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.timer != nil {
		a.timer.Stop()
	}
}

// byFiling is a [heap.Interface].
type byFiling []*Task

func (h byFiling) Len() int           { return len(h) }
func (h byFiling) Less(i, j int) bool { return h[i].appointment.filed() < h[j].appointment.filed() }

func (h byFiling) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].appointment.index, h[j].appointment.index = i, j
}

func (h *byFiling) Push(x any) {
	t := x.(*Task)
	t.appointment.index = len(*h)
	*h = append(*h, t)
}

func (h *byFiling) Pop() any {
	last := len(*h) - 1
	t := (*h)[last]
	(*h)[last], *h = nil, (*h)[:last]
	return t
}
