package transport

import (
	"context"
	"fmt"

	"go.uber.org/zap"

	"github.com/goroce/roce/internal/cm"
	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/packet/mad"
	"github.com/goroce/roce/qp"
)

// settleMTU returns the largest path MTU, no greater than most, at which packets get to a peer with
// extensions and back. It waits only if no probe of the size most has been answered.
func (d *Device) settleMTU(ctx context.Context, q *qp.QP, g *path.Gauge, call cm.Call, most int) (int, error) {
	for {
		mtu, retry := g.Settle(most)
		if retry == nil {
			if mtu < most {
				d.log.Info("path MTU lowered: longer packets do not pass",
					zap.Stringer("peer", call.Path.Dst), zap.Int("from", most), zap.Int("to", mtu))
			}
			return mtu, nil
		}
		select {
		case <-retry:
		case <-ctx.Done():
			return 0, ctx.Err()
		case <-q.Failed():
			return 0, fmt.Errorf("%w: %w", errQPStopped, q.Err())
		}
	}
}

// checkReply returns the path MTU that an answered request should have asked for. If that MTU is
// lower than the request's, or cannot be found, checkReply rejects the peer's reply.
func (d *Device) checkReply(ctx context.Context, q *qp.QP, g *path.Gauge, call cm.Call, x *cm.Exchange) (int, error) {
	asked := x.Request.(*mad.REQ).MTU
	if !cm.IsMarked(x.Reply().(*mad.REP).GUID) {
		g.NoteStandard()
		return asked, nil
	}
	mtu, err := d.settleMTU(ctx, q, g, call, asked)
	if err != nil {
		x.Abandon(err)
	} else if mtu != asked {
		x.RejectMTU()
	}
	return mtu, err
}
