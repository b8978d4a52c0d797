package sched

import (
	"math"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/internal/link"
)

func read(p *poller) { p.noteRead(p.sched.clock.Now()) }

func TestBusyPollPeriod(t *testing.T) {
	const window, step, limit = 50 * time.Microsecond, 10 * time.Microsecond, 8 * breakInterval
	for name, c := range map[string]struct {
		window  time.Duration
		traffic func(*poller)
		want    time.Duration
	}{
		"off":     {0, read, 0},
		"silence": {window, func(*poller) {}, window},
		"reads":   {window, read, limit},
		"sends":   {window, func(p *poller) { p.expect(Outcome{Sent: true}) }, limit},
		"a delayed ACK": {window, func() func(*poller) {
			var once sync.Once
			return func(p *poller) { once.Do(func() { p.expect(Outcome{Delayed: true}) }) }
		}(), step + 2*window},
		"long window": {time.Millisecond, func(*poller) {}, time.Millisecond},
	} {
		synctest.Test(t, func(t *testing.T) {
			breaks, start := 0, time.Now()
			p := &poller{sched: New(NewClock(), NewGauge), period: c.window, takeBreak: func() { breaks++ }}
			for read(p); p.keepPolling() && time.Since(start) < limit; {
				time.Sleep(step)
				c.traffic(p)
			}
			if got := time.Since(start); got != c.want || breaks < int((c.want-1)/breakInterval) || breaks > int(c.want/breakInterval) {
				t.Errorf("%s: polled for %v with %d breaks, want %v", name, got, breaks, c.want)
			}
		})
	}
}

func TestPollingThatCatchesNothingBecomesRare(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := &poller{sched: New(NewClock(), NewGauge), period: 50 * time.Microsecond}
		periods := func(arrivals int) (n int) {
			for range arrivals {
				if read(p); p.keepPolling() {
					n++
				}
				time.Sleep(time.Millisecond)
				p.keepPolling()
			}
			return n
		}
		if first, later := periods(maxMisses), periods(10*retryEvery); first != maxMisses || later != 10 {
			t.Errorf("polled after %d of the first arrivals and %d of the later", first, later)
		}
		for range worthwhile + 1 { // close together
			read(p)
		}
		if n := periods(maxMisses); n != maxMisses {
			t.Errorf("polled after %d arrivals once it had paid off", n)
		}
	})
}

func TestSlowWorkLengthensTheWindowWithinBounds(t *testing.T) {
	const window = 50 * time.Microsecond
	for took, want := range map[time.Duration]time.Duration{0: window, 2 * window: 4 * window, time.Second: maxLengthening * window} {
		synctest.Test(t, func(t *testing.T) {
			p := &poller{sched: New(NewClock(), NewGauge), period: window}
			read(p)
			time.Sleep(took)
			if p.noteWork(p.sched.clock.Now()); p.quietAt-p.sched.clock.Now() != want {
				t.Errorf("after %v of work the window is %v, want %v", took, p.quietAt-p.sched.clock.Now(), want)
			}
		})
	}
}

func TestSlowBreaksAreRarerWithinBounds(t *testing.T) {
	const micro = time.Microsecond
	for want, breaks := range map[time.Duration][]time.Duration{
		breakInterval:           {time.Second, micro, time.Second}, // a busy host is not a slow one
		breakShare * 40 * micro: {50 * micro, 40 * micro},
		maxBreakInterval:        {time.Second},
	} {
		synctest.Test(t, func(t *testing.T) {
			p := &poller{sched: New(NewClock(), NewGauge)}
			for _, took := range breaks {
				p.takeBreak = func() { time.Sleep(took) }
				time.Sleep(p.breakAt - p.sched.clock.Now())
				p.pause(p.sched.clock.Now())
			}
			if got := p.breakAt - p.sched.clock.Now(); got != want {
				t.Errorf("after breaks of %v the next is due in %v, want %v", breaks, got, want)
			}
		})
	}
}

func TestOnlyAnExecutorThatIsStuckIsReplaced(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var started atomic.Int32
		r := &watchdog{sched: New(NewClock(), NewGauge), successor: func() { started.Add(1) }}
		defer r.stop()
		job := func(d time.Duration) (stillReader bool) {
			r.rounds.Add(1)
			return r.guard(func() { time.Sleep(d) })
		}
		for range 100 {
			if !job(watchdogTime / 3) {
				t.Fatal("replaced for a short job")
			}
		}
		time.Sleep(time.Second)
		if job(3*watchdogTime) || !job(0) || job(time.Hour) || started.Load() != 2 {
			t.Errorf("%d readers were started for two long jobs", started.Load())
		}
	})
}

// A napper is a Stepper with nothing to do but a deadline.
type napper struct {
	deadline time.Duration
	precise  bool
}

func (*napper) Begin(time.Duration)  {}
func (*napper) Arrived() (int, bool) { return 0, false }
func (*napper) Receive()             {}
func (*napper) Unsent(int) int       { return 0 }

func (n *napper) Send(mode Mode) Outcome {
	n.precise = mode.Precise
	return Outcome{Deadline: n.deadline}
}

// nap runs a step of a napper's task, which leaves a deadline after d. It reports whether the step
// was promised precision.
func nap(t *Task, d time.Duration) bool {
	n := t.stepper.(*napper)
	n.deadline = t.sched.clock.Now() + d
	t.step(own, false)
	return n.precise
}

func TestAPollingReaderKeepsNearDeadlines(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const micro = time.Microsecond
		s := New(NewClock(), NewGauge)
		defer s.Close()
		task, p := s.NewTask(new(napper)), &poller{sched: s, period: 50 * micro}
		want := func(what string, after time.Duration, tasks int) {
			t.Helper()
			time.Sleep(after)
			p.keepPolling()
			if round, _ := s.queue.take(nil, p.lookedAt); len(round) != tasks {
				t.Errorf("%s: the round has %d tasks, want %d", what, len(round), tasks)
			}
			task.queued.Store(false)
		}
		if nap(task, time.Hour) {
			t.Error("promised precision before any traffic")
		}
		if read(p); !nap(task, 10*micro) {
			t.Fatal("promised no precision while polling")
		}
		want("early", 9*micro, 0)
		want("due", micro, 1)
		nap(task, micro)
		nap(task, time.Hour)
		want("put off", micro, 0)
		nap(task, micro)
		nap(task, time.Hour)
		nap(task, micro)
		want("brought forward again", micro, 1)
		time.Sleep(30 * micro)
		nap(task, 20*micro)
		want("polling ends first", 10*micro, 1)
		if nap(task, time.Hour) || !s.WorkerWoken() {
			t.Error("after polling ended, precision is promised or the worker sleeps")
		}
	})
}

// A busySocket is a link.Poller that never runs dry.
type busySocket struct{ link.Poller }

func (busySocket) Poll(batches *link.Batches) (int, error) {
	batches[0] = new(link.Batch)
	return 1, nil
}

func TestTheRunQueueIsServedUnderSteadyTraffic(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := New(NewClock(), NewGauge)
		r, soon, short := s.NewReader(busySocket{}, 50*time.Microsecond, nil), s.NewTask(new(napper)), s.NewTask(nil)
		read(&r.poller)
		nap(soon, 10*time.Microsecond)
		short.Wake(0)
		time.Sleep(10 * time.Microsecond)
		_, _ = r.Read(new(link.Batches))
		if _, err := r.Read(new(link.Batches)); err != nil || len(r.round) != 2 || s.WorkerWoken() {
			t.Errorf("the reader has %d of 2 tasks, and %v", len(r.round), err)
		}
	})
}

// A closedSocket is a link.Poller that has been closed.
type closedSocket struct{ link.Poller }

func (closedSocket) Poll(*link.Batches) (int, error) { return 0, net.ErrClosed }

func TestEndlessPollingLastsUntilClose(t *testing.T) {
	s := New(NewClock(), NewGauge)
	r, task := s.NewReader(closedSocket{}, math.MaxInt64, nil), s.NewTask(nil)
	read(&r.poller)
	r.poller.noteWork(s.clock.Now())
	if task.Wake(0); !r.poller.keepPolling() || s.WorkerWoken() {
		t.Error("the longest period is no period")
	}
	if _, err := r.Read(nil); err == nil || len(r.round) > 0 || !s.WorkerWoken() {
		t.Errorf("a closed socket gave %v, and left a task behind", err)
	}
}
