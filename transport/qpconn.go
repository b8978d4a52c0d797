package transport

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/goroce/roce/internal/backoff"
	"github.com/goroce/roce/internal/cm"
	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/packet/mad"
	"github.com/goroce/roce/qp"
)

var errDisconnected = fmt.Errorf("disconnected: %w", net.ErrClosed)

// A QPConn is a connection on a queue pair of the caller's own, made by
// [Device.Connect] or [Request.AcceptQP]. Unlike a [Conn], it posts and consumes
// nothing. It ends when either side disconnects, or the queue pair fails or is
// destroyed. The queue pair is then in ERR, and still its owner's to destroy. A
// QPConn is safe for concurrent use.
type QPConn struct {
	info     ConnInfo
	qp       *qp.QP
	exchange *cm.Exchange
	done     chan struct{}
	err      error // may be read once done or ended is closed

	// ended is closed no later than done, and as soon as a call of a Conn has found the
	// queue pair failed. Its requests may then still be flushing.
	ended   chan struct{}
	endOnce sync.Once
}

// A QPConnConfig holds the settings of one end of a [QPConn].
type QPConnConfig struct {
	_ struct{} // keyed literals only

	// PrivateData is for the peer: up to 56 bytes from [Device.Connect], and
	// 196 from [Request.AcceptQP].
	PrivateData []byte

	// Attr is for this end's queue pair, as in [qp.QP.Connect]. Peer and SendPSN
	// must be unset. MTU and the two depths are upper bounds, which the peer may
	// lower. Only Connect takes a Source. Timeout, Retries and RNRRetries also go
	// to the peer where the protocol carries them, and Linux applies them to its
	// own queue pair.
	Attr qp.Attr
}

// ConnInfo describes a [Conn] or a [QPConn], or what a [Request] asks for.
type ConnInfo struct {
	_ struct{} // keyed literals only

	Local, Remote Addr
	Type          qp.Type

	// PrivateData is the peer's. No length travels, so it is padded with zeros. It
	// must not be changed.
	PrivateData []byte

	MTU int // the path MTU; 0 for UD

	// Translated means that NAT lies between the ends. Remote is then the address that the
	// peer's packets come from here.
	Translated bool

	// TLS has the peer's verified identity, or is nil if the device does not encrypt. Connections
	// share it, so it must not be changed.
	TLS *tls.ConnectionState

	// How many READs and atomics this end may issue at once, and how many it
	// serves. Of a request, the most that the peer would agree to.
	InitiatorDepth, ResponderDepth int
}

// Info returns what the two ends agreed on.
func (c *QPConn) Info() ConnInfo { return c.info }

// Done returns a channel that is closed once the connection has ended and the queue
// pair has flushed its requests. Earlier completions stay in their queues.
func (c *QPConn) Done() <-chan struct{} { return c.done }

// Err returns nil until Done is closed, and then the reason: [ErrClosedByPeer],
// [net.ErrClosed], or the failure of the queue pair. Flushed requests have the
// same cause.
func (c *QPConn) Err() error {
	select {
	case <-c.done:
		return c.err
	default:
		return nil
	}
}

// Close ends the connection without waiting for the peer. It sends the
// acknowledgement that the queue pair owes, flushes all its requests, even sends
// under way, and tells the peer, again if that is lost. Close always returns nil.
func (c *QPConn) Close() error {
	if c.Err() == nil { // after the end, the queue pair may be in new use
		c.qp.Fail(errDisconnected)
	}
	<-c.done
	return nil
}

// Disconnect is [QPConn.Close], and then waits until the peer has confirmed. After
// 10 s of silence it returns [ErrUnreachable]. The connection ends in any case.
func (c *QPConn) Disconnect(ctx context.Context) (err error) {
	defer wrapCM(&err, "disconnect from", c.info.Remote)
	_ = c.Close()
	select {
	case <-c.exchange.Gone():
	case <-ctx.Done():
		return ctx.Err()
	}
	if !c.exchange.Confirmed() {
		return publicError(cm.ErrSilent)
	}
	return nil
}

// newQPConn returns the connection for a connected queue pair, if settle, which runs on
// the connection manager's goroutine, returns nil.
func (d *Device) newQPConn(x *cm.Exchange, q *qp.QP, info ConnInfo, settle func(*cm.Machine) error) (*QPConn, error) {
	c, failed := &QPConn{info: info, qp: q, exchange: x, done: make(chan struct{}), ended: make(chan struct{})}, q.Failed()
	err := d.eng.Manager.Do(func(m *cm.Machine) error {
		if err := settle(m); err != nil {
			return err
		}
		// Starting it here orders it before the wait in Device.Close.
		d.qpConns.Go(func() {
			c.log(d, "connected")
			c.follow(d, failed)
		})
		return nil
	})
	if err != nil {
		err = publicError(err)
		q.Fail(err)
		return nil, err
	}
	return c, nil
}

func (c *QPConn) log(d *Device, what string) {
	entry := d.log.Check(zap.DebugLevel, what)
	if entry == nil {
		return
	}
	var why error
	select {
	case <-c.ended:
		why = c.err
	default:
	}
	entry.Write(zap.Stringer("local", c.info.Local), zap.Stringer("remote", c.info.Remote), zap.Stringer("qp", c.qp.QPN()),
		zap.Int("mtu", c.info.MTU), zap.Error(why))
}

// follow makes the queue pair and the exchange end together: the queue pair
// first, so that its last ACK leaves ahead of the DREQ or DREP.
func (c *QPConn) follow(d *Device, failed <-chan struct{}) {
	select {
	case <-failed:
	case <-c.exchange.Ended():
		if owner := d.eng.Owner(c.qp.QPN()); owner != nil && d.sockets.queues() > 1 {
			awaitLastAnswer(owner)
		}
		c.qp.Fail(c.exchange.Err())
	}
	c.noteEnd(stopCause(c.qp))
	c.log(d, "connection ended")
	_ = d.eng.Manager.Do(func(m *cm.Machine) error { // once it has stopped, there is nobody to tell
		m.Disconnect(c.exchange, c.err)
		return nil
	})
	close(c.done)
}

// awaitLastAnswer gives the peer's last ACK or NAK a moment to catch up with its DREQ, since the
// two may have come to different queues.
func awaitLastAnswer(owner engine.Owner) {
	const patience = 50 * time.Millisecond
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	_ = backoff.Until(ctx, func() (bool, error) { return !owner.Sending(), nil }) // then there is none
}

func (c *QPConn) noteEnd(cause error) {
	c.endOnce.Do(func() {
		c.err = cause
		close(c.ended)
	})
}

// stopCause returns why q.Failed was closed, which a reset makes q forget.
func stopCause(q *qp.QP) error { return cmp.Or(q.Err(), errDisconnected) }

// describeRequest returns a request's addresses, as the end that sent it or the
// other one sees them.
func describeRequest(x *cm.Exchange, service mad.ServiceID, ours bool) ConnInfo {
	end := func(device netip.AddrPort, calling bool) Addr {
		if calling {
			return Addr{Device: device, Port: x.IP.Src.Port()}
		}
		return Addr{Device: device, Port: service.Port()}
	}
	return ConnInfo{Local: end(x.Path.Src, ours), Remote: end(x.Path.Dst, !ours), Translated: x.Path.Translated, TLS: tlsOf(&x.Path)}
}
