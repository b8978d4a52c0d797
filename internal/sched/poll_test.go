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

func read(p *poller) { p.noteRead(p.clock.Now()) }

func TestSpellOfPolling(t *testing.T) {
	const window, step, limit = 50 * time.Microsecond, 10 * time.Microsecond, 8 * breakInterval
	for name, c := range map[string]struct {
		window  time.Duration
		traffic func(*poller)
		want    time.Duration
	}{
		"off":     {0, read, 0},
		"silence": {window, func(*poller) {}, window},
		"reads":   {window, read, limit},
		"sends":   {window, (*poller).noteSend, limit},
		"a delayed ACK": {window, func() func(*poller) {
			var once sync.Once
			return func(p *poller) { once.Do(p.noteDelayedACK) }
		}(), step + 2*window},
		"long window": {time.Millisecond, func(*poller) {}, time.Millisecond},
	} {
		synctest.Test(t, func(t *testing.T) {
			breaks, start := 0, time.Now()
			p := &poller{clock: NewClock(), patience: c.window, takeBreak: func() { breaks++ }}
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
		p := &poller{clock: NewClock(), patience: 50 * time.Microsecond}
		spells := func(arrivals int) (n int) {
			for range arrivals {
				if read(p); p.keepPolling() {
					n++
				}
				time.Sleep(time.Millisecond)
				p.keepPolling()
			}
			return n
		}
		if first, later := spells(maxMisses), spells(10*retryEvery); first != maxMisses || later != 10 {
			t.Errorf("polled after %d of the first arrivals and %d of the later", first, later)
		}
		for range worthwhile + 1 { // close together
			read(p)
		}
		if n := spells(maxMisses); n != maxMisses {
			t.Errorf("polled after %d arrivals once it had paid off", n)
		}
	})
}

func TestSlowWorkStretchesTheWindowWithinBounds(t *testing.T) {
	const window = 50 * time.Microsecond
	for took, want := range map[time.Duration]time.Duration{0: window, 2 * window: 4 * window, time.Second: maxStretch * window} {
		synctest.Test(t, func(t *testing.T) {
			p := &poller{clock: NewClock(), patience: window}
			read(p)
			time.Sleep(took)
			if p.noteWork(p.clock.Now()); p.quietAt-p.clock.Now() != want {
				t.Errorf("after %v of work the window is %v, want %v", took, p.quietAt-p.clock.Now(), want)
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
			p := &poller{clock: NewClock()}
			for _, took := range breaks {
				p.takeBreak = func() { time.Sleep(took) }
				time.Sleep(p.breakAt - p.clock.Now())
				p.pause(p.clock.Now(), false)
			}
			if got := p.breakAt - p.clock.Now(); got != want {
				t.Errorf("after breaks of %v the next is due in %v, want %v", breaks, got, want)
			}
		})
	}
}

func TestReliefComesOnlyForAReaderThatIsStuck(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var started atomic.Int32
		r := &relief{sched: New(NewClock()), successor: func() { started.Add(1) }}
		defer r.stop()
		job := func(d time.Duration) (stillReader bool) {
			r.rounds.Add(1)
			ticket := r.enter()
			time.Sleep(d)
			return r.leave(ticket)
		}
		for range 100 {
			if !job(reliefTime / 3) {
				t.Fatal("relieved of a short job")
			}
		}
		time.Sleep(time.Second)
		if job(3*reliefTime) || !job(0) || job(time.Hour) || started.Load() != 2 {
			t.Errorf("%d readers were started for two long jobs", started.Load())
		}
	})
}

// polledTask returns a task whose reader has the poller p, and the task's scheduler.
func polledTask(patience time.Duration) (*Task, *poller) {
	s := New(NewClock())
	r, t := s.NewReader(nil, 0), s.NewTask(nil)
	r.poller = poller{clock: s.clock, patience: patience}
	t.reader.Store(r)
	return t, &r.poller
}

// rung reports whether t has been listed for a step since the last call.
func rung(t *Task) bool { return t.listed.Swap(false) }

func TestWakeSoon(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const micro = time.Microsecond
		task, p := polledTask(50 * micro)
		want := func(what string, after time.Duration, woken bool) {
			t.Helper()
			time.Sleep(after)
			p.keepPolling()
			p.takeErrands(nil)
			if rung(task) != woken {
				t.Errorf("%s: woken should be %v", what, woken)
			}
		}
		if task.WakeSoon(micro) {
			t.Error("promised a wake-up before any traffic")
		}
		read(p)
		if !task.WakeSoon(10 * micro) {
			t.Fatal("refused while polling")
		}
		want("early", 9*micro, false)
		want("due", micro, true)

		task.WakeSoon(micro)
		task.CancelWakeSoon()
		want("cancelled", micro, false)

		task.WakeSoon(micro)
		task.CancelWakeSoon()
		task.WakeSoon(micro)
		want("asked for again", micro, true)

		task.WakeSoon(time.Hour)
		want("the spell ends", 40*micro, true)
		if task.WakeSoon(micro) {
			t.Error("promised a wake-up after polling ended")
		}
	})
}

// A busySocket is a link.Poller that never runs dry.
type busySocket struct{ link.Poller }

func (busySocket) Poll(batches *link.Batches) (int, error) {
	batches[0] = new(link.Batch)
	return 1, nil
}

func TestErrandsAreRunUnderSteadyTraffic(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := New(NewClock())
		r, soon, short := s.NewReader(busySocket{}, 50*time.Microsecond), s.NewTask(nil), s.NewTask(nil)
		soon.reader.Store(r)
		short.reader.Store(r)
		read(&r.poller)
		soon.WakeSoon(10 * time.Microsecond)
		short.WakeForShort()
		time.Sleep(10 * time.Microsecond)
		_, _ = r.Read(new(link.Batches))
		if _, err := r.Read(new(link.Batches)); err != nil || len(r.round) != 2 || s.GathererWoken() {
			t.Errorf("the reader has %d of 2 errands, and %v", len(r.round), err)
		}
	})
}

// A closedSocket is a link.Poller that has been closed.
type closedSocket struct{ link.Poller }

func (closedSocket) Poll(*link.Batches) (int, error) { return 0, net.ErrClosed }

func TestEndlessPollingLastsUntilClose(t *testing.T) {
	s := New(NewClock())
	r, task := s.NewReader(closedSocket{}, math.MaxInt64), s.NewTask(nil)
	task.reader.Store(r)
	read(&r.poller)
	r.poller.noteWork(s.clock.Now())
	if !r.poller.keepPolling() || !task.WakeSoon(time.Hour) {
		t.Error("the longest spell is no spell")
	}
	if _, err := r.Read(nil); err == nil || !rung(task) {
		t.Errorf("a closed socket gave %v, and left an errand behind", err)
	}
}
