package qp

import (
	"context"
	"errors"

	"github.com/goroce/roce/internal/hello"
	"github.com/goroce/roce/internal/keepalive"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet"
)

// This file is a queue pair as a [keepalive.Conn], and as the subject of its peer's roll call.

// Ping posts an empty WRITE, which names no memory and takes no receive.
func (o *owner) Ping() (ok bool, silence error) {
	q := (*QP)(o)
	if q.do(context.Background(), nil, []SendWR{{Op: Write}}) == nil {
		return true, nil
	}
	if cause := q.Err(); errors.Is(cause, RetryExceeded) {
		return false, cause
	}
	return false, nil
}

func (o *owner) Fail(cause error) { (*QP)(o).Fail(cause) }

func (o *owner) Ended() bool { return o.shown.getState() == Err }

func (o *owner) Line() (keepalive.Line, hello.Name, bool) {
	peer, set := o.flow.Introduced(), o.shown.settings()
	if peer == nil || !peer.RollCall {
		return keepalive.Line{Envelope: set.route.Envelope}, hello.Name{}, false
	}
	line := keepalive.Line{Envelope: set.route.Envelope, Life: peer.Life, MTU: set.mtu, RetryAfter: set.timeout, Retries: set.retries}
	line.Envelope.TrafficClass, line.Envelope.HopLimit = set.trafficClass, set.hopLimit
	return line, hello.Name{Asker: o.slot.QPN, Asked: set.peer.QPN}, true
}

func (o *owner) IsConnectedTo(arrived link.Envelope, qpn packet.QPN) bool {
	state, set := o.shown.getState(), o.shown.settings()
	return state >= RTR && state != Err && set.peer.QPN == qpn && set.route.Hears(&arrived)
}
