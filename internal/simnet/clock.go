package simnet

import (
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/goroce/roce/internal/sched"
)

// wakeTime is the most that a process takes to wake from its sleep.
const wakeTime = 200 * time.Microsecond

// A clock has timers that are as late in virtual time as Go's are. A process with nothing to do sleeps
// for whole milliseconds, and runs the timers that are due when that or a packet wakes it.
type clock struct {
	sched.Clock

	mu      sync.Mutex // guards what follows, and the timers
	rand    *rand.Rand
	running []*timer
	soonest time.Duration // none of those is due before
}

type timer struct {
	clock *clock
	f     func()
	due   time.Duration
	alarm *time.Timer // for the end of the sleep
}

// Clock returns the clock for the host's devices.
func (h *Host) Clock() sched.Clock { return &h.clock }

func (c *clock) AfterFunc(d time.Duration, f func()) sched.Timer {
	t := &timer{clock: c, f: f}
	t.Reset(d)
	return t
}

// wake runs the timers that are due.
func (c *clock) wake() {
	c.mu.Lock()
	defer c.mu.Unlock()
	now := c.Now()
	if now < c.soonest {
		return
	}
	c.soonest = sched.Never
	c.running = slices.DeleteFunc(c.running, func(t *timer) bool {
		if t.due > now {
			c.soonest = min(c.soonest, t.due)
			return false
		}
		t.alarm.Stop()
		go t.f()
		return true
	})
}

func (t *timer) Reset(d time.Duration) bool {
	c := t.clock
	c.mu.Lock()
	defer c.mu.Unlock()
	wasRunning := t.remove()
	d = min(d, sched.Never/2)
	t.due = c.Now() + d
	c.running, c.soonest = append(c.running, t), min(c.soonest, t.due)
	if sleep := (d + time.Millisecond - 1).Truncate(time.Millisecond) + time.Duration(c.rand.Int64N(int64(wakeTime))); t.alarm == nil {
		t.alarm = time.AfterFunc(sleep, c.wake)
	} else {
		t.alarm.Reset(sleep)
	}
	return wasRunning
}

func (t *timer) Stop() bool {
	t.clock.mu.Lock()
	defer t.clock.mu.Unlock()
	t.alarm.Stop()
	return t.remove()
}

func (t *timer) remove() bool {
	i := slices.Index(t.clock.running, t)
	if i >= 0 {
		t.clock.running = slices.Delete(t.clock.running, i, i+1)
	}
	return i >= 0
}
