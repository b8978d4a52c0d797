package sched

import (
	"container/heap"
	"sync"
	"sync/atomic"
	"time"
)

// A timerHeap wakes tasks at their deadlines, with one timer for all of them.
//
// A deadline moves on with every acknowledgement, and hardly any is ever reached. So a
// task is filed under its earliest one, and later changes cost only a store. When the
// timer fires, it files anew the tasks whose deadlines have moved, without waking them.
type timerHeap struct {
	clock Clock

	mu      sync.Mutex // guards what follows, and changes of each task's filedAt
	tasks   byFiling
	timer   Timer
	timerAt time.Duration // Never if the timer is not running
}

// A timerEntry is a task's entry in the heap.
type timerEntry struct {
	deadline atomic.Int64 // the one that counts
	filedAt  atomic.Int64 // no later than that, or Never if the task is not filed
	index    int          // in the heap
}

func (e *timerEntry) filed() time.Duration { return time.Duration(e.filedAt.Load()) }

// set has t woken at the deadline, and not for any earlier one.
func (h *timerHeap) set(t *Task, deadline time.Duration) {
	t.timer.deadline.Store(int64(deadline))
	if deadline >= t.timer.filed() {
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	now := h.clock.Now()
	h.refile(t, now)
	h.setTimer(now)
}

// remove forgets t, so that the heap does not keep it alive.
func (h *timerHeap) remove(t *Task) {
	h.mu.Lock()
	defer h.mu.Unlock()
	t.timer.deadline.Store(int64(Never))
	h.refile(t, 0)
}

// refile puts t where its deadline belongs, or wakes it if that has come.
func (h *timerHeap) refile(t *Task, now time.Duration) {
	entry := &t.timer
	if entry.filed() != Never {
		heap.Remove(&h.tasks, entry.index)
	}
	// With this store ahead of the load, a call of set either sees that it must file the
	// task itself, or has its deadline seen here.
	entry.filedAt.Store(int64(Never))
	switch deadline := time.Duration(entry.deadline.Load()); {
	case deadline <= now:
		t.Wake(0) // most often for a probe
	case deadline != Never:
		entry.filedAt.Store(int64(deadline))
		heap.Push(&h.tasks, t)
	}
}

// fire runs on the timer. It goes on until the first task is truly not due yet.
func (h *timerHeap) fire() {
	h.mu.Lock()
	defer h.mu.Unlock()
	now := h.clock.Now()
	for looks := len(h.tasks); len(h.tasks) > 0; looks-- {
		first := &h.tasks[0].timer
		moved := first.deadline.Load() != first.filedAt.Load()
		if first.filed() > now && (!moved || looks <= 0) {
			break
		}
		h.refile(h.tasks[0], now)
	}
	h.timerAt = Never
	h.setTimer(now)
}

// setTimer sees to it that the timer fires by the first filing.
func (h *timerHeap) setTimer(now time.Duration) {
	if len(h.tasks) == 0 || h.tasks[0].timer.filed() >= h.timerAt {
		return
	}
	// That time is still to come. Under synctest, a timer that is born due can crash the
	// race detector.
	h.timerAt = h.tasks[0].timer.filed()
	if h.timer == nil {
		h.timer = h.clock.AfterFunc(h.timerAt-now, h.fire)
	} else {
		h.timer.Reset(h.timerAt - now)
	}
}

func (h *timerHeap) stop() {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.timer != nil {
		h.timer.Stop()
	}
}

// byFiling is a [heap.Interface].
type byFiling []*Task

func (h byFiling) Len() int           { return len(h) }
func (h byFiling) Less(i, j int) bool { return h[i].timer.filed() < h[j].timer.filed() }

func (h byFiling) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].timer.index, h[j].timer.index = i, j
}

func (h *byFiling) Push(x any) {
	t := x.(*Task)
	t.timer.index = len(*h)
	*h = append(*h, t)
}

func (h *byFiling) Pop() any {
	last := len(*h) - 1
	t := (*h)[last]
	(*h)[last], *h = nil, (*h)[:last]
	return t
}
