package cm

import "time"

// An alarm is a timer whose channel may also hold a token from an earlier setting.
//
// Under testing/synctest, Go 1.26 runs a timer that is found to be due on the goroutine that sets
// it or receives from it. Two such runs at once crash the race detector
// (https://go.dev/issue/78156). An alarm therefore never sets a timer that is already due, and
// never receives from a timer's own channel.
type alarm struct {
	rung  chan struct{} // nil until set
	timer *time.Timer
}

func (a *alarm) set(d time.Duration) {
	if a.rung == nil {
		a.rung = make(chan struct{}, 1)
	}
	switch {
	case d <= 0:
		a.ring()
	case a.timer == nil:
		a.timer = time.AfterFunc(d, a.ring)
	default:
		a.timer.Reset(d)
	}
}

func (a *alarm) ring() {
	select {
	case a.rung <- struct{}{}:
	default:
	}
}

func (a *alarm) stop() {
	if a.timer != nil {
		a.timer.Stop()
	}
}
