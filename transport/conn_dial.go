package transport

import (
	"cmp"
	"context"
	"errors"
	"reflect"

	"go.uber.org/zap"

	"github.com/goroce/roce/packet/mad"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport/internal/accept"
)

// Dial connects to the listener at addr (see [Addr]), which may be any program
// that uses the RDMA connection manager. It tries addresses and waits as
// [Device.Connect] does. Once Dial has returned, ctx no longer matters.
func (d *Device) Dial(ctx context.Context, addr string) (*Conn, error) {
	return d.DialWith(ctx, addr, ConnConfig{})
}

// DialWith is [Device.Dial] with settings.
func (d *Device) DialWith(ctx context.Context, addr string, cfg ConnConfig) (*Conn, error) {
	return d.newConn(cfg, func(q *qp.QP, own QPConnConfig) (*QPConn, error) { return d.Connect(ctx, addr, q, own) })
}

// Accept accepts a request for a reliable connection (RC), and returns a [Conn] with a new queue
// pair. It waits and fails as [Request.AcceptQP] does.
func (r *Request) Accept(ctx context.Context, cfg ConnConfig) (*Conn, error) {
	return r.dev.newConn(cfg, func(q *qp.QP, own QPConnConfig) (*QPConn, error) { return r.AcceptQP(ctx, q, own) })
}

// checkConns returns an error if a listener could make no Conn with cfg.
func (d *Device) checkConns(cfg ConnConfig) error {
	full, err := cfg.withDefaults()
	if err == nil && !reflect.ValueOf(cfg).IsZero() {
		err = d.tryOut(full)
	}
	return cmp.Or(err, checkData(cfg.PrivateData, len(mad.REP{}.Private)))
}

// tryOut finds the faults in cfg that only the device can see, which would
// otherwise show as every request being rejected.
func (d *Device) tryOut(cfg ConnConfig) error {
	if cfg.Attr.Source.IsValid() {
		return errSourceIsFixed
	}
	ch, err := d.newChannel(cfg, new(inbox))
	if err != nil {
		return err
	}
	defer ch.Destroy()
	_, err = d.newTerms(ch.QP, cfg.Attr)
	return err
}

// Accept waits for the next connection, which has the settings in [ListenConfig.Conn]. While it
// waits it answers every request, up to the backlog, so a peer that stalls its handshake holds up
// no other. Further connections that result are kept for later calls. To choose among requests, use
// [Listener.Request] and [Request.Accept] instead.
func (l *Listener) Accept(ctx context.Context) (_ *Conn, err error) {
	defer wrapCM(&err, "accept on", l.addr)
	if l.conns == nil {
		return nil, errors.New("a datagram service has no connections")
	}
	return l.conns.Take(ctx)
}

// newConnQueue returns the queue behind [Listener.Accept].
func (l *Listener) newConnQueue(cfg ListenConfig) *accept.Queue[*Request, *Conn] {
	return accept.NewQueue(accept.Config[*Request, *Conn]{
		Backlog: cfg.Backlog, Closed: l.Done(), Request: l.Request,
		Handshake: func(ctx context.Context, r *Request) (*Conn, bool) {
			c, err := r.Accept(ctx, cfg.Conn)
			if err != nil {
				r.turnDown(err)
			}
			return c, err == nil
		},
		Discard: func(c *Conn) { _ = c.Close() }, // nothing was sent
	})
}

// turnDown rejects a request that could not be accepted, and logs why.
func (r *Request) turnDown(why error) {
	level := zap.DebugLevel
	undecided := errors.Is(why, ErrLimit) && r.RejectAsFull() == nil || r.Reject(nil) == nil
	if undecided && r.info.Type == qp.RC { // the fault is at this end
		level = zap.WarnLevel
	}
	r.dev.log.Log(level, "cannot accept a connection", zap.Error(why))
}
