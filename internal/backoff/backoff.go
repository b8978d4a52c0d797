// Package backoff repeats an optimistic read that a writer got in the way of, with growing pauses.
package backoff

import (
	"context"
	"math/rand/v2"
	"runtime"
	"time"
)

const (
	eagerTries = 4 // most writes are over by the time of the next try
	firstPause = 10 * time.Microsecond
	maxPause   = time.Millisecond
)

// Until calls try until it reports done or fails, or until ctx ends.
func Until(ctx context.Context, try func() (done bool, err error)) error {
	pause := firstPause
	for tries := 1; ; tries++ {
		if err := ctx.Err(); err != nil {
			return err
		}
		if done, err := try(); done || err != nil {
			return err
		}
		if tries < eagerTries {
			runtime.Gosched()
			continue
		}
		// Jitter keeps a reader from falling into step with a periodic writer.
		select {
		case <-time.After(pause/2 + rand.N(pause/2)):
		case <-ctx.Done():
		}
		pause = min(2*pause, maxPause)
	}
}
