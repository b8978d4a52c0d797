package transport

import (
	"cmp"
	"context"
	"fmt"
	"reflect"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet/mad"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport/internal/conn"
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

// newConn builds a Conn, and calls connect to connect its queue pair.
func (d *Device) newConn(cfg ConnConfig, connect func(*qp.QP, QPConnConfig) (*QPConn, error)) (*Conn, error) {
	c, err := d.buildConn(cfg)
	if err != nil {
		return nil, fmt.Errorf("transport: new connection: %w", err)
	}
	if c.qpConn, err = connect(c.end.QP, QPConnConfig{amendment: cfg.amendment, PrivateData: cfg.PrivateData, Attr: c.end.Attr}); err != nil {
		c.end.Destroy()
		c.messages.account.Close()
		return nil, err
	}
	c.end.KeepAlive()
	c.shutdown = c.Shutdown
	if err := d.conns().Register(&c.shutdown); err != nil {
		_ = c.Close() // nothing was sent
		return nil, err
	}
	return c, nil
}

// buildConn returns a Conn that is ready for its handshake.
func (d *Device) buildConn(asked ConnConfig) (*Conn, error) {
	cfg, err := asked.withDefaults()
	if err != nil {
		return nil, err
	}
	c := &Conn{dev: d, cfg: cfg, recvTurn: make(chan struct{}, 1)}
	m := &c.messages
	c.end, err = d.conns().NewEndpoint(conn.Config{
		PD: cfg.PD, SendDepth: cfg.SendDepth, RecvDepth: cfg.RecvDepth, PeerTimeout: cfg.PeerTimeout, Attr: cfg.Attr,
		Rings: m, Store: m, Size: cfg.RecvDepth * cfg.MaxMessage, Access: mr.LocalWrite,
	})
	if err != nil {
		return nil, err
	}
	m.region, m.slotSize, m.slots, m.arrived = c.end.Region, cfg.MaxMessage, make([]slot, cfg.RecvDepth), make(chan struct{}, 1)
	m.account.Open(&d.conns().Unread, asked.RecvDepth != 0 || cfg.MaxMessage > defaultMaxMessage)
	for i := range m.slots {
		m.slots[i].ChargeTo(&m.account)
	}
	return c, nil
}

// checkConns returns an error if a listener could make no Conn with cfg, which would otherwise show
// as every request being rejected. Some faults only the device can see, so it builds one.
func (d *Device) checkConns(cfg ConnConfig) error {
	switch {
	case reflect.ValueOf(cfg).IsZero():
		return nil
	case cfg.Attr.Source.IsValid():
		return errSourceIsFixed
	}
	c, err := d.buildConn(cfg)
	if err != nil {
		return err
	}
	defer c.end.Destroy()
	_, err = d.newTerms(c.end.QP, QPConnConfig{Attr: cfg.Attr})
	return cmp.Or(err, checkData(cfg.PrivateData, len(mad.REP{}.Private)))
}
