package conn

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/internal/engine"
)

func TestSilenceIsTimedAndNotPolled(t *testing.T) {
	const ms = time.Millisecond
	for _, c := range []struct {
		least, overdue, moving, want time.Duration
		looks                        int
	}{
		{leastSilence, 0, 0, 100 * ms, 2},
		{leastSilence, 700 * ms, 0, 700 * ms, 3},
		{leastSilence, 0, 250 * ms, 350 * ms, 5},
		{stallLimit, 0, time.Minute, 3 * time.Minute, 3},
		{leastSilence, time.Hour, 0, stallLimit, 3},
	} {
		synctest.Test(t, func(t *testing.T) {
			start, looks := time.Now(), 0
			moved := awaitWhileMoving(nil, func() engine.Progress {
				looks++
				return engine.Progress{Silence: max(0, time.Since(start)-c.moving), Overdue: c.overdue}
			}, c.least)
			if took := time.Since(start); moved || took != c.want+leastSilence/8 || looks != c.looks {
				t.Errorf("%+v: gave up after %v and %d looks", c, took, looks)
			}
		})
	}
}

// A process that has been stopped wakes up late, and before it has read what came meanwhile.
func TestAPauseIsNotTakenForSilence(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		done, paused := make(chan struct{}), false
		if !AwaitWhileMoving(done, func() engine.Progress {
			if !paused {
				paused = true
				time.Sleep(time.Second)
				time.AfterFunc(leastSilence/2, func() { close(done) })
			}
			return engine.Progress{Silence: time.Hour}
		}) {
			t.Error("the peer counts as silent")
		}
	})
}
