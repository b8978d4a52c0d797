package transport

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/netip"

	"github.com/goroce/roce/internal/cm"
	"github.com/goroce/roce/packet/mad"
	"github.com/goroce/roce/qp"
)

var errLinkClosed = fmt.Errorf("disconnected: %w", net.ErrClosed)

// A Link is a connection between two queue pairs, made by [Device.Connect] or
// [Request.Accept]. It posts and consumes nothing. It ends when either side
// disconnects, or the queue pair fails or is destroyed. The queue pair is then
// in ERR, and still its owner's to destroy. A Link is safe for concurrent use.
type Link struct {
	info     LinkInfo
	qp       *qp.QP
	exchange *cm.Exchange
	done     chan struct{}
	err      error // guarded by done
}

// LinkInfo describes a [Link], or what a [Request] asks for.
type LinkInfo struct {
	_ struct{} // keyed literals only

	Local, Remote Addr
	Type          qp.Type

	// Data is the peer's private data. No length travels, so it is padded with
	// zeros. It must not be changed.
	Data []byte

	MTU int // the path MTU; 0 for UD

	// How many READs and atomics this end may issue at once, and how many it
	// serves. Of a request, the most that the peer would agree to.
	InitiatorDepth, ResponderDepth int
}

// Info returns what the two ends agreed on.
func (l *Link) Info() LinkInfo { return l.info }

// Done returns a channel that is closed once the link has ended and the queue
// pair has flushed its requests. Earlier completions stay in their queues.
func (l *Link) Done() <-chan struct{} { return l.done }

// Err returns nil until Done is closed, and then the reason: [ErrClosedByPeer],
// [net.ErrClosed], or the failure of the queue pair. Flushed requests have the
// same cause.
func (l *Link) Err() error {
	select {
	case <-l.done:
		return l.err
	default:
		return nil
	}
}

// Close ends the link without waiting for the peer. It sends the
// acknowledgement that the queue pair owes, flushes its requests, sends among
// them, and tells the peer; the device repeats that if it is lost. Close always
// returns nil.
func (l *Link) Close() error {
	if l.Err() == nil { // after the end, the queue pair may be in new use
		l.qp.Fail(errLinkClosed)
	}
	<-l.done
	return nil
}

// Disconnect is [Link.Close], and then waits until the peer has confirmed. After
// 10 s of silence it returns [ErrUnreachable]. The link ends in any case.
func (l *Link) Disconnect(ctx context.Context) (err error) {
	defer wrapCM(&err, "disconnect from", l.info.Remote)
	_ = l.Close()
	select {
	case <-l.exchange.Gone():
	case <-ctx.Done():
		return ctx.Err()
	}
	if !l.exchange.Confirmed() {
		return publicError(cm.ErrSilent)
	}
	return nil
}

// newLink returns the link for a connected queue pair, if settle, which runs on
// the connection manager's goroutine, returns nil.
func (d *Device) newLink(x *cm.Exchange, q *qp.QP, info LinkInfo, settle func(*cm.Machine) error) (*Link, error) {
	l, failed := &Link{info: info, qp: q, exchange: x, done: make(chan struct{})}, q.Failed()
	err := d.cm.Do(func(m *cm.Machine) error {
		if err := settle(m); err != nil {
			return err
		}
		// Starting it here orders it before the wait in Device.Close.
		d.links.Go(func() { l.follow(d.cm, failed) })
		return nil
	})
	if err != nil {
		err = publicError(err)
		q.Fail(err)
		return nil, err
	}
	return l, nil
}

// follow makes the queue pair and the exchange end together: the queue pair
// first, so that its last ACK leaves ahead of the DREQ or DREP.
func (l *Link) follow(manager *cm.Driver, failed <-chan struct{}) {
	select {
	case <-failed:
	case <-l.exchange.Ended():
		l.qp.Fail(l.exchange.Err())
	}
	l.err = stopCause(l.qp)
	_ = manager.Do(func(m *cm.Machine) error { // once it has stopped, there is nobody to tell
		m.Disconnect(l.exchange, l.err)
		return nil
	})
	close(l.done)
}

// stopCause returns why q.Failed was closed, which a reset makes q forget.
func stopCause(q *qp.QP) error { return cmp.Or(q.Err(), errLinkClosed) }

// describeRequest returns a request's addresses, as the end that sent it or the
// other one sees them.
func describeRequest(x *cm.Exchange, service mad.ServiceID, ours bool) LinkInfo {
	end := func(device netip.AddrPort, calling bool) Addr {
		if calling {
			return Addr{Device: device, Port: x.IP.Src.Port()}
		}
		return Addr{Device: device, Port: service.Port()}
	}
	return LinkInfo{Local: end(x.Path.Src, ours), Remote: end(x.Path.Dst, !ours)}
}
