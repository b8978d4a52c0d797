package stream

import (
	"bytes"
	"context"
	"errors"
	"fmt"

	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/stream/internal/framing"
	"github.com/goroce/roce/transport/stream/internal/trunk"
)

// This file has the handshake through the connection manager, which makes a trunk and opens its
// first stream.

// connect makes a trunk to addr.
func connect(ctx context.Context, dev *transport.Device, addr string, cfg Config) (_ *trunk.Stream, err error) {
	t, first, err := trunk.Offer(dev, cfg.Attr, cfg.PeerTimeout, cfg.options())
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			t.Withdraw(first, err)
		}
	}()
	conn, err := dev.Connect(ctx, addr, t.QP(), t.Describe(first))
	if err != nil {
		return nil, explainRejection(err)
	}
	info := conn.Info()
	theirs, err := framing.ParseHello(info.PrivateData)
	switch {
	case err != nil:
	case theirs.Version != framing.Version:
		err = framing.Violation("it answers with version %d, which was not offered", theirs.Version)
	default:
		err = t.Meet(info, theirs, first, nil)
	}
	if err != nil {
		_ = conn.Close()
		return nil, err
	}
	key := trunkKey{dev: dev, peer: info.Remote.Device, settings: cfg.trunkSettings()}
	if info.TLS != nil {
		key.verified = hostIn(addr)
	}
	trunks.start(key, t, conn)
	return first, nil
}

// explainRejection adds to err that the server speaks another protocol, if its rejection shows that.
func explainRejection(err error) error {
	rejection, ok := errors.AsType[*transport.RejectError](err)
	if ok && len(bytes.Trim(rejection.PrivateData, "\x00")) > 0 && !framing.IsHello(rejection.PrivateData) {
		return fmt.Errorf("the peer does not speak the stream protocol: %w", err)
	}
	return err
}

// handshake accepts r if it comes from a stream, and otherwise returns nil.
func (l *listener) handshake(ctx context.Context, r *transport.Request, later *earlyQueue) *trunk.Stream {
	theirs, err := framing.ParseHello(r.Info().PrivateData)
	if err != nil {
		// The rejection tells the peer which framing this end speaks. It fails only if the request
		// has been withdrawn.
		_ = r.Reject(framing.Hello{Version: framing.Version}.Encode())
		return nil
	}
	s, err := l.accept(ctx, r, theirs, later)
	if errors.Is(err, transport.ErrLimit) {
		_ = r.RejectAsFull() // fails only if the request has been withdrawn
	} else if err != nil {
		// This does nothing if the request is decided already. The rejection carries no hello,
		// since one would suggest that the peer's hello was at fault.
		_ = r.Reject(nil)
	}
	return s
}

func (l *listener) accept(ctx context.Context, r *transport.Request, theirs framing.Hello, later *earlyQueue) (*trunk.Stream, error) {
	t, first, err := trunk.Offer(l.dev, l.cfg.Attr, l.cfg.PeerTimeout, l.cfg.options())
	if err != nil {
		return nil, err
	}
	var conn *transport.QPConn
	if err = t.Meet(r.Info(), theirs, first, later.enter); err == nil {
		conn, err = r.AcceptQP(ctx, t.QP(), t.Describe(first))
	}
	if err != nil {
		t.Withdraw(first, err)
		return nil, err
	}
	t.Start(conn, func() {})
	return first, nil
}
