package perftest

import "time"

// A tally is how many messages had completed at some time.
type tally struct {
	total   int64
	elapsed time.Duration
}

func (t tally) since(earlier tally, size int) Result {
	return newResult(size, t.total-earlier.total, t.elapsed-earlier.elapsed)
}

// A meter turns completions into rates.
type meter struct {
	start time.Time
	tally

	marked tally // the start of the interval that may be the peak
	peak   float64

	// With margins, the figures are for what lies between first and last.
	from, until time.Duration
	first, last tally

	// If period is set, lap is called at the end of each period. The current period began at lapping.
	period  time.Duration
	lap     func(start, end tally)
	lapping tally
}

// newMeter returns a meter that starts now.
func (s *Side) newMeter(size int) meter {
	m, c := meter{start: time.Now()}, &s.Config
	switch {
	case c.Infinite:
		m.period, m.lap = c.period(), func(start, end tally) {
			r := end.since(start, size)
			if c.Bidirectional { // the ends swap no reports here, so double our own rate, as the stock tools do
				r.Own, r.Other, r.Rate, r.PeakRate = r.Rate, r.Rate, 2*r.Rate, 2*r.Rate
			}
			s.report(r)
		}
	case c.Duration > 0 && c.Margin > 0:
		m.from, m.until = c.Margin, c.Duration-c.Margin
	}
	return m
}

func (m *meter) add(n int64) {
	m.tally = tally{m.total + n, time.Since(m.start)}
	if m.elapsed-m.marked.elapsed >= peakInterval {
		m.peak, m.marked = max(m.peak, m.since(m.marked, 0).Rate), m.tally
	}
	if m.elapsed < m.from {
		m.first = m.tally
	}
	if m.until == 0 || m.last.elapsed < m.until {
		m.last = m.tally
	}
	if m.period > 0 && m.elapsed-m.lapping.elapsed >= m.period {
		m.lap(m.lapping, m.tally)
		m.lapping = m.tally
	}
}

func (m *meter) result(size int) Result {
	r := m.last.since(m.first, size)
	r.PeakRate = max(r.PeakRate, m.peak)
	return r
}
