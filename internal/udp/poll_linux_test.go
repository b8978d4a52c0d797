package udp

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/internal/link"
)

type waker chan struct{}

func (w waker) Wake() { w <- struct{}{} }

func TestSpellOfPolling(t *testing.T) {
	const window, step, limit = 50 * time.Microsecond, 10 * time.Microsecond, 8 * parkInterval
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
			for p.noteRead(); p.keepPolling() && time.Since(start) < limit; p.yield() {
				time.Sleep(step)
				c.traffic(p)
			}
			if got := time.Since(start); got != c.want || breaks != int(c.want/parkInterval) {
				t.Errorf("%s: polled for %v with %d breaks, want %v", name, got, breaks, c.want)
			}
		})
	}
}

func TestTurnstileAlwaysOpens(t *testing.T) {
	gate, err := newTurnstile()
	must(t, err)
	defer gate.close()
	must(t, gate.file.SetReadDeadline(time.Now().Add(patience)))
	if n := testing.AllocsPerRun(1000, gate.pass); n != 0 && !underRace() || gate.rung {
		t.Errorf("%v allocations a pass; stuck: %v", n, gate.rung)
	}
}

func TestAlarms(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, soon, late := &poller{window: 50 * time.Microsecond}, make(waker, 4), make(waker, 4)
		want := func(after time.Duration, soonCalls, lateCalls int) {
			t.Helper()
			time.Sleep(after)
			p.keepPolling()
			p.yield()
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
