package path

import (
	"time"

	"github.com/goroce/roce/internal/congestion"
)

const (
	// meterPeriod is long enough to even out the bursts of a long path.
	meterPeriod = time.Second
	// leastMetered keeps one burst from passing for a rate.
	leastMetered = 10 * time.Millisecond
)

// A meter measures the mean rate over the latest one or two periods of traffic.
type meter struct {
	bytes  [2]int // of this period, and of the one before
	began  [2]time.Duration
	latest time.Duration
}

func (m *meter) add(n int, now time.Duration) {
	switch {
	case m.bytes[0] == 0 || now-m.latest > 2*meterPeriod:
		*m = meter{began: [2]time.Duration{now, now}}
	case now-m.began[0] > meterPeriod:
		m.bytes, m.began = [2]int{0, m.bytes[0]}, [2]time.Duration{m.latest, m.began[0]}
	}
	m.bytes[0], m.latest = m.bytes[0]+n, now
}

func (m *meter) rate() congestion.Rate {
	return congestion.RateOf(m.bytes[0]+m.bytes[1], max(m.latest-m.began[1], leastMetered))
}
