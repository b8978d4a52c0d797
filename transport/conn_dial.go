package transport

import (
	"cmp"
	"context"
	"errors"
	"net"
	"reflect"

	"go.uber.org/zap"

	"github.com/goroce/roce/packet/mad"
	"github.com/goroce/roce/qp"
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

// Accept accepts an RC request as a [Conn], which brings its own queue pair. It
// waits and fails as [Request.AcceptQP] does.
func (r *Request) Accept(ctx context.Context, cfg ConnConfig) (*Conn, error) {
	return r.dev.newConn(cfg, func(q *qp.QP, own QPConnConfig) (*QPConn, error) { return r.AcceptQP(ctx, q, own) })
}

// An acceptor is the state behind [Listener.Accept].
type acceptor struct {
	cfg    ConnConfig
	err    error         // why the listener can make no Conn
	slots  chan struct{} // a token for each connection that is not yet handed over
	ready  chan *Conn
	ctx    context.Context // of the handshakes
	cancel context.CancelFunc
}

func (a *acceptor) init(d *Device, cfg ListenConfig) (err error) {
	if a.cfg, err = cfg.Conn.withDefaults(); err != nil {
		return err
	}
	if !reflect.ValueOf(cfg.Conn).IsZero() {
		if err := d.tryOut(a.cfg); err != nil {
			return err
		}
	}
	if cfg.Datagram {
		a.err = errors.New("a datagram service has no connections")
	}
	a.slots, a.ready = make(chan struct{}, cmp.Or(cfg.Backlog, defaultBacklog)), make(chan *Conn)
	a.ctx, a.cancel = context.WithCancel(context.Background())
	return checkData(a.cfg.PrivateData, len(mad.REP{}.Private))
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

// Accept waits for the next connection, which has the settings in
// [ListenConfig.Conn]. While it waits it answers every request, up to the
// backlog, so a peer that stalls its handshake holds up no other; connections
// that it does not return go to the next calls. To choose among requests, use
// [Listener.Request] and [Request.Accept] instead.
func (l *Listener) Accept(ctx context.Context) (_ *Conn, err error) {
	defer wrapCM(&err, "accept on", l.addr)
	a := &l.conns
	if a.err != nil {
		return nil, a.err
	}
	// A request is taken only with a slot in hand: one of these two is always nil.
	slots, arrived := a.slots, (<-chan struct{})(nil)
	defer func() {
		if slots == nil {
			<-a.slots
		}
	}()
	for {
		select {
		case slots <- struct{}{}:
			slots, arrived = nil, l.cm.Arrived()
		case <-arrived:
			if r, _ := l.take(); r != nil { // an error means closed, which is seen next
				go l.handshake(r)
				slots, arrived = a.slots, nil
			}
		case c := <-a.ready:
			return c, nil
		case <-l.cm.Closed():
			return nil, net.ErrClosed
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// handshake accepts r, hands the connection to a call of Accept, and frees a slot.
func (l *Listener) handshake(r *Request) {
	a := &l.conns
	defer func() { <-a.slots }()
	c, err := r.Accept(a.ctx, a.cfg)
	if err != nil {
		level := zap.DebugLevel
		if r.Reject(nil) == nil && r.info.Type == qp.RC { // still undecided, so the fault is here
			level = zap.WarnLevel
		}
		l.dev.log.Log(level, "cannot accept a connection", zap.Error(err))
		return
	}
	select {
	case a.ready <- c:
	case <-l.cm.Closed():
		_ = c.Close() // nothing was sent
	}
}
