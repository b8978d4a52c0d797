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

	// As in the stock tools, messages of up to smallMessage bytes share completions: only signalsPerQueue
	// requests of a full send queue are signalled.
	smallMessage    = 8192
	signalsPerQueue = 8
)

// count returns how many requests each queue pair is to make at one size.
func (c Config) count() uint64 {
	if c.Duration > 0 || c.Infinite {
		return endless
	}
	return uint64(c.Iters)
}

// signalEvery returns how many requests of a size share a completion.
func (s *Side) signalEvery(size int) uint64 {
	switch c := &s.Config; {
	// Signal every request, or the last ones of a burst would not be counted until the next burst.
	case c.Limit.Rate > 0:
		return 1
	case c.SignalEvery > 0:
		return uint64(c.SignalEvery)
	case size <= smallMessage:
		return s.lanes[0].depth / signalsPerQueue
	}
	return 1
}

// stream measures the bandwidth at one size, after a warm-up if the options ask for one. Tests whose messages
// take receives get no warm-up, because a stock peer would count its messages.
func (s *Side) stream(ctx context.Context, size int) (Result, error) {
	if c := s.Config; c.WarmUp && !c.consumes() {
		if _, err := s.flood(ctx, size, uint64(c.Depth), &meter{start: time.Now()}); err != nil {
			return Result{}, err
		}
	}
	m := s.newMeter(size)
	s.lanes[0].pacer = s.Config.Limit.newPacer(size)
	slowest, err := s.flood(ctx, size, s.Config.count(), &m)
	r := m.result(size)
	r.Slowest = slowest
	return r, err
}

// flood keeps every send queue full, and counts what completes. When the time
// is up it lets the queues drain, so every message sent is also one counted.
func (s *Side) flood(ctx context.Context, size int, count uint64, m *meter) (slowest float64, err error) {
	completions := make([]qp.Completion, cmp.Or(s.Config.PollBatch, completionBatch))
	for _, l := range s.lanes {
		l.begin(size, count, s.signalEvery(size))
		if err := l.fill(); err != nil {
			return 0, err
		}
	}
	timed := count == endless
	for busy := len(s.lanes); busy > 0; {
		n, err := s.awaitCompletions(ctx, completions)
		if err = cmp.Or(err, ctx.Err()); err != nil { // a CQ that is never empty never notices the end of ctx
			return slowest, err
		}
		retired, finished, err := s.refill(completions[:n])
		m.add(retired)
		if err == nil && timed && s.isTimeUp(m) {
			timed = false
			slowest, err = s.windDown(m.total)
		}
		if err != nil {
			return slowest, err
		}
		s.done.Store(m.total)
		busy -= finished
	}
	return slowest, nil
}

func (s *Side) isTimeUp(m *meter) bool {
	if s.Config.Infinite {
		return s.interrupted.Err() != nil
	}
	return m.elapsed >= s.Config.Duration
}

// refill posts new requests in place of those that have completed. It returns the number of completed
// requests, and the number of lanes that have finished.
func (s *Side) refill(completions []qp.Completion) (retired int64, finished int, err error) {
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

// windDown gives each lane one last request, whose completion covers the unsignalled requests before it. It
// returns the slowest lane's count of messages as a share of the mean.
func (s *Side) windDown(total int64) (float64, error) {
	fewest := uint64(total)
	for _, l := range s.lanes {
		l.limit, l.pacer, fewest = l.posted+1, nil, min(fewest, l.done)
		if err := l.fill(); err != nil {
			return 0, err
		}
	}
	return float64(fewest) * float64(len(s.lanes)) / float64(max(total, 1)), nil
}

// A receiver counts the messages that arrive. Its goroutine, Side.receive, keeps receives posted for the
// whole test, independently of the sizes and of this end's own requests.
type receiver struct {
	arrived chan struct{} // holds a token when messages have arrived

	mu    sync.Mutex
	meter meter
}

// receive runs until ctx ends or a receive fails.
func (s *Side) receive(ctx context.Context) error {
	completions := make([]qp.Completion, cmp.Or(s.Config.PollBatch, completionBatch))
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
func (r *receiver) restart(m meter) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.meter = m
}

func (r *receiver) result(size int) Result {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.meter.result(size)
}

// await waits until want messages have arrived, or until none has arrived for the duration while. It returns
// how many have arrived.
func (r *receiver) await(ctx context.Context, want int64, while time.Duration) int64 {
	for {
		r.mu.Lock()
		got := r.meter.total
		r.mu.Unlock()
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
