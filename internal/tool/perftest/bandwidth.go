package perftest

import (
	"cmp"
	"context"
	"sync"
	"time"

	"github.com/goroce/roce/qp"
)

const (
	completionBatch = 256
	endless         = countMask / 2 // requests, in a run that a Duration ends

	// Like the stock tools, small messages share completions.
	smallMessage    = 8192
	signalsPerQueue = 8
)

// count returns how many requests each queue pair is to make at one size.
func (c Config) count() uint64 {
	if c.Duration > 0 {
		return endless
	}
	return uint64(c.Iters)
}

// A meter turns completions into rates.
type meter struct {
	start           time.Time
	total, atMark   int64
	elapsed, marked time.Duration
	peak            float64
}

func (m *meter) add(n int64) {
	m.total += n
	m.elapsed = time.Since(m.start)
	if stretch := m.elapsed - m.marked; stretch >= peakStretch {
		m.peak = max(m.peak, float64(m.total-m.atMark)/stretch.Seconds())
		m.atMark, m.marked = m.total, m.elapsed
	}
}

func (m *meter) result(size int) Result {
	r := newResult(size, m.total, m.elapsed)
	r.PeakRate = max(r.PeakRate, m.peak)
	return r
}

// stream keeps every send queue full, and counts what completes. When a Duration
// is up it lets the queues drain, so every message sent is also one counted.
func (s *Session) stream(ctx context.Context, size int) (r Result, err error) {
	var slowest float64
	completions, m := make([]qp.Completion, completionBatch), meter{start: time.Now()}
	defer func() { r = m.result(size); r.Slowest = slowest }()
	for _, l := range s.lanes {
		signalEvery := uint64(1)
		if size <= smallMessage {
			signalEvery = l.depth / signalsPerQueue
		}
		l.begin(size, s.Config.count(), signalEvery)
		if err := l.fill(); err != nil {
			return r, err
		}
	}
	timed := s.Config.Duration > 0
	for busy := len(s.lanes); busy > 0; {
		n, err := s.sendCQ.Wait(ctx, completions)
		if err = cmp.Or(err, ctx.Err()); err != nil { // a queue that is never empty never waits
			return r, err
		}
		retired, finished, err := s.refill(completions[:n])
		m.add(retired)
		if err != nil {
			return r, err
		}
		s.done.Store(m.total)
		busy -= finished
		if timed && m.elapsed >= s.Config.Duration {
			timed, slowest = false, s.windDown(m.total)
		}
	}
	return r, nil
}

// refill replaces the requests that have completed. It counts them, and the
// lanes that have finished.
func (s *Session) refill(completions []qp.Completion) (retired int64, finished int, err error) {
	for i := range completions {
		c := &completions[i]
		if c.Err != nil {
			return retired, finished, c.Err
		}
		l := s.lanes[c.ID>>laneShift]
		n, err := l.retire(c)
		if err == nil {
			err = l.fill()
		}
		if err != nil {
			return retired, finished, err
		}
		retired += int64(n)
		if l.done == l.limit {
			finished++
		}
	}
	return retired, finished, nil
}

// windDown gives each lane one last request, whose completion covers the others.
// It returns the slowest lane's share of the mean.
func (s *Session) windDown(total int64) float64 {
	fewest := uint64(total)
	for _, l := range s.lanes {
		l.limit, fewest = l.posted+1, min(fewest, l.done)
	}
	return float64(fewest) * float64(len(s.lanes)) / float64(total)
}

// A receiver keeps receives posted for a whole session, whatever else goes on.
type receiver struct {
	arrived chan struct{} // holds a token when there is news

	mu    sync.Mutex
	meter meter
}

// receive runs until ctx ends or a receive fails.
func (s *Session) receive(ctx context.Context) error {
	completions := make([]qp.Completion, completionBatch)
	for r := s.receiver; ; {
		n, err := s.recvCQ.Wait(ctx, completions)
		if err != nil {
			return err
		}
		for i := range completions[:n] {
			c := &completions[i]
			if c.Err != nil {
				return c.Err
			}
			if err := s.lanes[c.ID>>laneShift].accept(c); err != nil {
				return err
			}
		}
		r.mu.Lock()
		r.meter.add(int64(n))
		r.mu.Unlock()
		select {
		case r.arrived <- struct{}{}:
		default:
		}
	}
}

// restart forgets what has arrived.
func (r *receiver) restart() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.meter = meter{start: time.Now()}
}

func (r *receiver) result(size int) Result {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.meter.result(size)
}

// await waits until want messages have arrived, or none has for a while, and
// returns how many have.
func (r *receiver) await(ctx context.Context, want int64, while time.Duration) int64 {
	for {
		got := r.result(0).Iters
		if got >= want {
			return got
		}
		select {
		case <-r.arrived:
		case <-time.After(while):
			return got
		case <-ctx.Done():
			return got
		}
	}
}
