// Package stall ends a wait for a peer that has gone quiet. The protocols of the stock RDMA tools (rping,
// ibv_rc_pingpong, perftest) have no time limit of their own. RDMA notices a dead peer only when it sends, so
// a program that only waits to receive would wait for ever.
package stall

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/goroce/roce/qp"
)

// Watch returns a context that ends, with a cause, once counters has shown no progress for about timeout.
// Progress is counted in packets, so a long message that is still arriving counts. Watch calls counters from
// another goroutine.
func Watch(ctx context.Context, timeout time.Duration, counters func() qp.Counters) (context.Context, context.CancelFunc) {
	const looks = 10
	ctx, cancel := context.WithCancelCause(ctx)
	go func() {
		ticker := time.NewTicker(timeout / looks)
		defer ticker.Stop()
		var last uint64
		for idle := 0; idle < looks; idle++ {
			select {
			case <-ctx.Done():
				return
			case <-ticker.C:
			}
			if now := progress(counters()); now != last {
				last, idle = now, -1
			}
		}
		cancel(silence(timeout, counters()))
	}()
	return ctx, func() { cancel(nil) }
}

// Cause returns the reason why ctx ended in place of err, which is taken to be a consequence of that end. If
// ctx has not ended, or if err is nil, Cause returns err.
func Cause(ctx context.Context, err error) error {
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

// progress counts the packets received, apart from RNR (receiver not ready) NAKs. A stuck peer, which has no
// buffer for our message, sends those for ever.
func progress(c qp.Counters) uint64 { return c.PacketsReceived - c.RNRWaits }

func silence(timeout time.Duration, c qp.Counters) error {
	evidence := fmt.Sprintf("%d packets sent, %d received", c.PacketsSent, c.PacketsReceived)
	if c.RNRWaits > 0 {
		evidence += fmt.Sprintf(", %d of them RNR NAKs", c.RNRWaits)
	}
	for _, reason := range slices.Sorted(maps.Keys(c.Drops)) {
		evidence += fmt.Sprintf(", %d dropped as %s", c.Drops[reason], reason)
	}
	return fmt.Errorf("the peer made no progress for %v (%s)", timeout, evidence)
}
