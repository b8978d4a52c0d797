package perftest

import (
	"context"
	"errors"
	"time"

	"github.com/goroce/roce/qp"
)

// A RateLimit bounds the rate at which all queue pairs together post requests. The zero value sets no limit.
type RateLimit struct {
	Rate     float64 // bytes a second
	Messages bool    // Rate counts messages instead
	Burst    int     // messages that leave together; default 1
}

// A pacer enforces a RateLimit. It allows burst number n at n times burstTime after the start.
type pacer struct {
	start        time.Time
	burst, spent uint64
	burstTime    float64 // in seconds
	turn         int     // rotates through the lanes, so that they share the rate
}

func (l RateLimit) newPacer(size int) *pacer {
	if l.Rate == 0 {
		return nil
	}
	if !l.Messages {
		l.Rate /= float64(size)
	}
	burst := max(l.Burst, 1)
	return &pacer{start: time.Now(), burst: uint64(burst), burstTime: float64(burst) / l.Rate}
}

// wait returns the time until the next message is due, or a second if that is less.
func (p *pacer) wait() time.Duration {
	due := float64(p.spent/p.burst) * p.burstTime
	return time.Duration(min(due-time.Since(p.start).Seconds(), 1) * float64(time.Second))
}

func (p *pacer) take(n uint64) bool {
	if p.wait() > 0 {
		return false
	}
	p.spent += n
	return true
}

// awaitCompletions waits for completions of requests. Under a rate limit it also wakes when the next burst is
// due, posts that burst, and returns no completions.
func (s *Side) awaitCompletions(ctx context.Context, completions []qp.Completion) (int, error) {
	p := s.lanes[0].pacer
	if p == nil || p.wait() <= 0 && !s.hasIdleLane() {
		return s.sendCQ.Wait(ctx, completions)
	}
	due, cancel := context.WithTimeout(ctx, p.wait())
	defer cancel()
	n, err := s.sendCQ.Wait(due, completions)
	if !errors.Is(err, context.DeadlineExceeded) {
		return n, err
	}
	for i := 0; i < len(s.lanes) && p.wait() <= 0; i++ {
		p.turn++
		if err := s.lanes[p.turn%len(s.lanes)].fill(); err != nil {
			return 0, err
		}
	}
	return 0, nil
}

// hasIdleLane reports whether some lane has requests left to post, but none outstanding. No completion will
// then prompt it to post.
func (s *Side) hasIdleLane() bool {
	for _, l := range s.lanes {
		if l.done == l.posted && l.posted < l.limit {
			return true
		}
	}
	return false
}
