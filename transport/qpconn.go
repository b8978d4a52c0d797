package transport

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"time"

	"go.uber.org/zap"

	"github.com/goroce/roce/internal/chans"
	"github.com/goroce/roce/internal/cm"
	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/seal"
	"github.com/goroce/roce/packet/mad"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport/internal/conn"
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

	// ended has the reason. It ends no later than done is closed, and as soon as a call of a Conn has
	// found the queue pair failed, which may then still be flushing its outstanding requests.
	ended context.Context
	end   context.CancelCauseFunc
}

// A QPConnConfig holds the settings of one end of a [QPConn].
type QPConnConfig struct {
	amendment // which also allows only keyed literals

	// PrivateData is for the peer: up to 56 bytes from [Device.Connect], and
	// 196 from [Request.AcceptQP].
	PrivateData []byte

	// Attr is for this end's queue pair, as in [qp.QP.Connect]. Peer and SendPSN must be unset.
	// MTU, InitiatorDepth and ResponderDepth are upper bounds, which the peer may lower. Only
	// Connect takes a Source. Timeout, Retries and RNRRetries also go to the peer where the
	// protocol carries them, and Linux applies them to its own queue pair.
	Attr qp.Attr
}

// An amendFunc sees a connection's terms just before its queue pair is given them. It may add to
// them, or fail the handshake. Packages stream and transfer have one.
type (
	amendFunc = func(ConnInfo, *engine.Terms) error
	amendment = engine.Hidden[amendFunc]
)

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
	if !chans.IsReady(c.done) {
		return nil
	}
	return context.Cause(c.ended)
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
	if err = conn.Await(ctx, c.exchange.Gone()); err == nil && !c.exchange.Confirmed() {
		return publicError(cm.ErrSilent)
	}
	return err
}

// newQPConn returns the connection for a connected queue pair, unless its handshake has ended with err.
func (d *Device) newQPConn(x *cm.Exchange, q *qp.QP, info ConnInfo, err error) (*QPConn, error) {
	c, failed := &QPConn{info: info, qp: q, exchange: x, done: make(chan struct{})}, q.Failed()
	c.ended, c.end = context.WithCancelCause(context.Background())
	if err == nil {
		err = d.eng.Manager.Go(func() { c.follow(d, failed) })
	}
	if err != nil {
		err = publicError(err)
		q.Fail(err)
		return nil, err
	}
	if path := engine.OwnerOf(q).Member().Path(); path != nil {
		path.NoteHandshake(x.RoundTrip())
	}
	return c, nil
}

// lastAnswerTimeout is how long the peer's last ACK or NAK may take to catch up with its DREQ, if the
// two can arrive at different sockets.
const lastAnswerTimeout = 50 * time.Millisecond

// follow makes the queue pair and the connection manager's exchange end together. The queue pair
// ends first, so that its last ACK leaves ahead of the disconnect request (DREQ) or reply (DREP).
func (c *QPConn) follow(d *Device, failed <-chan struct{}) {
	c.log(d, "connected")
	select {
	case <-failed:
	case <-c.exchange.Ended():
		if d.sockets.queues() > 1 {
			select {
			case <-engine.OwnerOf(c.qp).When(engine.Sent):
			case <-time.After(lastAnswerTimeout):
			}
		}
		c.qp.Fail(c.exchange.Err())
	}
	c.end(cmp.Or(c.qp.Err(), errDisconnected)) // a reset makes the queue pair forget the cause
	c.log(d, "connection ended")
	c.exchange.Disconnect(context.Cause(c.ended))
	close(c.done)
}

func (c *QPConn) log(d *Device, what string) {
	if entry := d.log.Check(zap.DebugLevel, what); entry != nil {
		entry.Write(zap.Stringer("local", c.info.Local), zap.Stringer("remote", c.info.Remote), zap.Stringer("qp", c.qp.QPN()),
			zap.Int("mtu", c.info.MTU), zap.Error(context.Cause(c.ended)))
	}
}

// describeRequest returns a request's addresses as this end sees them. This end sent the request if
// ours is set.
func describeRequest(x *cm.Exchange, service mad.ServiceID, ours bool) ConnInfo {
	local, remote := service.Port(), x.IP.Src.Port()
	if ours {
		local, remote = remote, local
	}
	return ConnInfo{Local: Addr{x.Path.Src, local}, Remote: Addr{x.Path.Dst, remote}, Translated: x.Path.Translated, TLS: seal.Of(&x.Path).State()}
}
