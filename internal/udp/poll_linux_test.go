package udp

import (
	"math"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goroce/roce/internal/dev/race"
	"github.com/goroce/roce/internal/link"
)

type waker chan struct{}

func (w waker) Wake() { w <- struct{}{} }

func TestSpellOfPolling(t *testing.T) {
	const window, step, limit = 50 * time.Microsecond, 10 * time.Microsecond, 8 * breakInterval
	for name, c := range map[string]struct {
		window  time.Duration
		traffic func(*poller)
		want    time.Duration
	}{
		"off":         {0, (*poller).noteRead, 0},
		"silence":     {window, func(*poller) {}, window},
		"reads":       {window, (*poller).noteRead, limit},
		"sends":       {window, (*poller).noteSend, limit},
		"long window": {time.Millisecond, func(*poller) {}, time.Millisecond},
	} {
		synctest.Test(t, func(t *testing.T) {
			breaks, start := 0, time.Now()
			p := &poller{window: c.window, takeBreak: func() { breaks++ }}
			for p.noteRead(); p.keepPolling() && time.Since(start) < limit; p.idle() {
				time.Sleep(step)
				c.traffic(p)
			}
			if got := time.Since(start); got != c.want || breaks != int(c.want/breakInterval) {
				t.Errorf("%s: polled for %v with %d breaks, want %v", name, got, breaks, c.want)
			}
		})
	}
}

func TestPollingThatCatchesNothingBecomesRare(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := &poller{window: 50 * time.Microsecond}
		spells := func(arrivals int) (n int) {
			for range arrivals {
				if p.noteRead(); p.keepPolling() {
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
			p.noteRead()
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
			p := &poller{window: window}
			p.noteRead()
			time.Sleep(took)
			if p.noteWork(); p.quietAt-clock() != want {
				t.Errorf("after %v of work the window is %v, want %v", took, p.quietAt-clock(), want)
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
			p := new(poller)
			for _, took := range breaks {
				p.takeBreak = func() { time.Sleep(took) }
				time.Sleep(p.breakAt - clock())
				p.pause(false)
			}
			if got := p.breakAt - clock(); got != want {
				t.Errorf("after breaks of %v the next is due in %v, want %v", breaks, got, want)
			}
		})
	}
}

func TestBreakAlwaysEnds(t *testing.T) {
	parking := open(t, "127.0.0.1:0", link.Options{}).poll.parking
	must(t, parking.file.SetReadDeadline(time.Now().Add(patience)))
	n := testing.AllocsPerRun(1000, func() { must(t, parking.until(unix.EPOLLOUT)) })
	if n != 0 && !race.Enabled {
		t.Errorf("%v allocations a break", n)
	}
}

func TestReliefComesOnlyForAReaderThatIsStuck(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var started atomic.Int32
		r := &relief{start: func() { started.Add(1) }}
		defer r.stop()
		job := func(d time.Duration) (stillReader bool) {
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

func TestAlarms(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, soon, late := &poller{window: 50 * time.Microsecond}, make(waker, 4), make(waker, 4)
		want := func(after time.Duration, soonCalls, lateCalls int) {
			t.Helper()
			time.Sleep(after)
			p.keepPolling()
			p.idle()
			if len(soon) != soonCalls || len(late) != lateCalls {
				t.Errorf("woken %d and %d times, want %d and %d", len(soon), len(late), soonCalls, lateCalls)
			}
		}
		if p.after(0, soon) {
			t.Error("accepted an alarm before any traffic")
		}
		p.noteRead()
		if !p.after(time.Hour, late) || !p.after(10*time.Microsecond, soon) {
			t.Fatal("refused an alarm while polling")
		}
		want(9*time.Microsecond, 0, 0)
		want(time.Microsecond, 1, 0)
		want(40*time.Microsecond, 1, 1)
		if p.after(0, soon) {
			t.Error("accepted an alarm after polling ended")
		}
	})
}

func TestAfterPollRingsOnParkAndClose(t *testing.T) {
	for name, window := range map[string]time.Duration{"park": time.Microsecond, "close": time.Hour} {
		t.Run(name, func(t *testing.T) {
			a, w, accepted := open(t, "127.0.0.1:0", link.Options{Poll: window}), make(waker, 1), make(chan bool, 1)
			a.serve(func(*link.Batch) bool {
				accepted <- a.AfterPoll(time.Hour, w)
				return false
			})
			must(t, a.Send(batch(a.addr, a.addr, 64, 64)))
			if !await(t, accepted) {
				t.Fatal("not polling while handing over")
			}
			if name == "close" {
				must(t, a.Close())
			}
			await(t, w)
		})
	}
}

func TestAlarmRingsUnderSteadyTraffic(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, w := &poller{window: 50 * time.Microsecond}, make(waker, 1)
		p.noteRead()
		p.after(10*time.Microsecond, w)
		time.Sleep(10 * time.Microsecond)
		p.noteRead()
		if p.pause(false); len(w) == 0 {
			t.Error("an alarm that is due waits for the socket to run dry")
		}
	})
}

func TestEndlessWindowPolls(t *testing.T) {
	p := &open(t, "127.0.0.1:0", link.Options{Poll: math.MaxInt64}).poll
	p.noteRead()
	if p.noteWork(); !p.keepPolling() {
		t.Error("the longest window is no window")
	}
}
