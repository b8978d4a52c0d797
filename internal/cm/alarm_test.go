package cm

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestAlarmRingsOnTimeAndNeedsNoTimerIfDue(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var a alarm
		defer a.stop()
		for _, d := range []time.Duration{-time.Second, 0, time.Second, time.Minute} {
			start := time.Now()
			a.set(d)
			<-a.rung
			if took := time.Since(start); took != max(d, 0) || (a.timer != nil) != (d > 0) {
				t.Errorf("set to %v, it rang after %v; its timer is %v", d, took, a.timer)
			}
		}
	})
}
