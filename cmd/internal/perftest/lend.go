package perftest

import (
	"context"
	"errors"
	"sync"
	"time"
)

// lend runs the server of a one-sided bandwidth test, which only lends its memory. The client sends no record
// between sizes, and reports only the last size. A client that runs until it is stopped reports nothing of
// use, so the server then estimates the figures from its own packet counters.
func (s *Side) lend(ctx context.Context) (unreported Result, _ error) {
	var (
		observer sync.WaitGroup
		seen     Result
	)
	observing, stop := context.WithCancel(ctx)
	if !s.ownPeer || s.Config.Infinite {
		observer.Go(func() { seen = s.observe(observing) })
	}
	told, err := s.tradeLastReport(ctx, Result{})
	stop()
	observer.Wait()
	switch {
	case seen.Iters > 0 && (errors.Is(err, errNonsense) || err == nil && !s.ownPeer && (s.Config.Infinite || told.Iters == 0 || told.Size == 0)):
		told = seen
	case err != nil:
		return seen, err
	}
	s.report(told)
	return Result{}, nil
}

// observe estimates from the device's packet counters how many messages it serves until ctx ends. It measures
// the rate from the first packet to the last.
func (s *Side) observe(ctx context.Context) Result {
	const step = 10 * time.Millisecond
	packets := func() int64 {
		stats := s.dev.Stats()
		if s.Config.Test == ReadBW {
			return int64(stats.PacketsSent)
		}
		return int64(stats.PacketsReceived)
	}
	size, start, before := s.sizes[len(s.sizes)-1], time.Now(), packets()
	perMessage := int64((size + s.Config.MTU - 1) / s.Config.MTU)
	var first, last tally
	ticker := time.NewTicker(step)
	defer ticker.Stop()
	for ctx.Err() == nil {
		select {
		case <-ticker.C:
		case <-ctx.Done():
		}
		switch now := (tally{(packets() - before) / perMessage, time.Since(start)}); {
		case now.total == 0:
			first, last = now, now
		case now.total > last.total:
			last = now
		}
	}
	return last.since(first, size)
}
