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

// A QPConn is a connection on a queue pair of the caller's own, made by [Device.Connect] or
// [Request.AcceptQP]. Unlike a [Conn], it posts no requests and takes no completions. It ends when
// either side disconnects, or the queue pair fails or is destroyed. The queue pair is then in ERR,
// and its owner must still destroy it. A QPConn is safe for concurrent use.
type QPConn struct {
	info     ConnInfo
	qp       *qp.QP
	exchange *cm.Exchange
	done     chan struct{}
	err      error // may be read once done or ended is closed

	// ended is closed no later than done, and as soon as a call of a Conn has found the queue pair
	// failed. The queue pair may then still be flushing (failing) its outstanding requests.
	ended   chan struct{}
	endOnce sync.Once
}

// A QPConnConfig holds the settings of one end of a [QPConn].
type QPConnConfig struct {
	_ struct{} // keyed literals only

	// PrivateData is for the peer: up to 56 bytes from [Device.Connect], and
	// 196 from [Request.AcceptQP].
	PrivateData []byte

	// Attr is for this end's queue pair, as in [qp.QP.Connect]. Peer and SendPSN must be unset.
	// MTU, InitiatorDepth and ResponderDepth are upper bounds, which the peer may lower. Only
	// Connect takes a Source. Timeout, Retries and RNRRetries also go to the peer where the
	// protocol carries them, and Linux applies them to its own queue pair.
	Attr qp.Attr
}

// ConnInfo describes a [Conn] or a [QPConn], or what a [Request] asks for.
type ConnInfo struct {
	_ struct{} // keyed literals only

	Local, Remote Addr
	Type          qp.Type

	// PrivateData is what the peer sent in the handshake. The protocol carries no length, so it is
	// padded with zeros. It must not be changed.
	PrivateData []byte

	MTU int // the path MTU; 0 for UD

	// Translated means that NAT lies between the ends. Remote is then the peer's address after
	// translation.
	Translated bool

	// TLS has the peer's verified identity, or is nil if the device does not encrypt. Connections
	// share it, so it must not be changed.
	TLS *tls.ConnectionState

	// InitiatorDepth is how many READs and atomics this end may issue at once, and ResponderDepth
	// how many it serves. For a [Request], they are the most that the peer would agree to.
	InitiatorDepth, ResponderDepth int
}

// Info returns what the two ends agreed on.
func (c *QPConn) Info() ConnInfo { return c.info }

// Done returns a channel that is closed once the connection has ended and the queue pair has
// flushed its requests, which fails them with [qp.Flushed]. Earlier completions stay in their
// queues.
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

// Close ends the connection without waiting for the peer. It sends any acknowledgement that the
// queue pair owes, flushes all its requests, even sends under way, and tells the peer. The message
// to the peer is repeated if it is lost. Close always returns nil.
func (c *QPConn) Close() error {
	if c.Err() == nil { // after the end, the queue pair may have been reused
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

// newQPConn returns the connection for a connected queue pair, unless its handshake has ended with err.
func (d *Device) newQPConn(x *cm.Exchange, q *qp.QP, info ConnInfo, err error) (*QPConn, error) {
	c, failed := &QPConn{info: info, qp: q, exchange: x, done: make(chan struct{}), ended: make(chan struct{})}, q.Failed()
	if err == nil {
		err = d.eng.Manager.Go(func() {
			c.log(d, "connected")
			c.follow(d, failed)
		})
	}
	if err != nil {
		err = publicError(err)
		q.Fail(err)
		return nil, err
	}
	if path := engine.OwnerOf(q).Path(); path != nil {
		path.NoteHandshake(x.RoundTrip())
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

// follow makes the queue pair and the connection manager's exchange end together. The queue pair
// ends first, so that its last ACK leaves ahead of the disconnect request (DREQ) or reply (DREP).
func (c *QPConn) follow(d *Device, failed <-chan struct{}) {
	select {
	case <-failed:
	case <-c.exchange.Ended():
		if d.sockets.queues() > 1 {
			awaitLastAnswer(engine.OwnerOf(c.qp))
		}
		c.qp.Fail(c.exchange.Err())
	}
	c.noteEnd(stopCause(c.qp))
	c.log(d, "connection ended")
	c.exchange.Disconnect(c.err)
	close(c.done)
}

// awaitLastAnswer gives the peer's last ACK or NAK a moment to catch up with its DREQ, since the
// two may have arrived at different sockets.
func awaitLastAnswer(owner engine.Owner) {
	const patience = 50 * time.Millisecond
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	// If the time runs out, no answer is coming.
	_ = backoff.Until(ctx, func() (bool, error) { return !owner.Sending(), nil })
}

func (c *QPConn) noteEnd(cause error) {
	c.endOnce.Do(func() {
		c.err = cause
		close(c.ended)
	})
}

// stopCause returns why q.Failed was closed. A reset makes q forget the cause, so there is a
// default.
func stopCause(q *qp.QP) error { return cmp.Or(q.Err(), errDisconnected) }

// describeRequest returns a request's addresses as this end sees them. This end sent the request if
// ours is set.
func describeRequest(x *cm.Exchange, service mad.ServiceID, ours bool) ConnInfo {
	end := func(device netip.AddrPort, calling bool) Addr {
		if calling {
			return Addr{Device: device, Port: x.IP.Src.Port()}
		}
		return Addr{Device: device, Port: service.Port()}
	}
	return ConnInfo{Local: end(x.Path.Src, ours), Remote: end(x.Path.Dst, !ours), Translated: x.Path.Translated, TLS: tlsOf(&x.Path)}
}
