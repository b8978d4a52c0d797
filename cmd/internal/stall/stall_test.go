package stall

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp"
)

func TestWatchOutlastsProgressButNotRNRNAKs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const busy, timeout = 60, 10
		start := time.Now()
		ctx, stop := Watch(t.Context(), timeout*time.Second, func() qp.Counters {
			seconds := uint64(time.Since(start) / time.Second)
			return qp.Counters{
				PacketsSent: 3, PacketsReceived: seconds, RNRWaits: max(seconds, busy) - busy,
				Drops: map[packet.DropReason]uint64{packet.DropTruncated: 2},
			}
		})
		defer stop()
		<-ctx.Done()
		const want = "the peer made no progress for 10s (3 packets sent, 70 received, 10 of them RNR NAKs, 2 dropped as truncated)"
		if got := context.Cause(ctx).Error(); got != want {
			t.Errorf("after %v: %s", time.Since(start), got)
		}
	})
}
