package stream

import (
	"bytes"
	"context"
	"errors"
	"fmt"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/internal/channel"
	"github.com/goroce/roce/transport/stream/internal/framing"
	"github.com/goroce/roce/transport/stream/internal/ring"
	"github.com/goroce/roce/transport/stream/internal/trunk"
)

// This file has the handshake through the connection manager, in which the two ends choose a
// version of the framing. In version 1 a stream has a queue pair and a ring buffer of its own, and
// in version 2 streams share a trunk. Either way the handshake opens one stream.

// An offer is a queue pair that is not connected yet, and what is prepared on it: a ring for
// version 1, a trunk for version 2, or both until the client knows the server's choice.
type offer struct {
	dev   *transport.Device
	cfg   Config
	ch    *channel.Channel
	ring  *ring.Stream
	trunk *trunk.Trunk
	first *trunk.Stream
}

func newOffer(dev *transport.Device, cfg Config, withTrunk bool) (o *offer, err error) {
	o = &offer{dev: dev, cfg: cfg}
	o.ch, err = channel.New(dev, channel.Config{SendDepth: trunk.SendDepth, RecvDepth: ring.RecvDepth, PeerTimeout: cfg.PeerTimeout})
	if err == nil && withTrunk {
		o.trunk, o.first = trunk.Offer(dev, o.ch, o.ch.Attr(cfg.Attr), cfg.options())
	}
	return o, err
}

func (o *offer) addRing() (err error) {
	o.ring, err = ring.Offer(o.ch, o.cfg.window(), o.cfg.Window != 0)
	if err != nil && o.trunk != nil { // the device's limits may allow one without the other
		o.withdrawTrunk(err)
		return o.addRing()
	}
	return err
}

func (o *offer) startRing(conn *transport.QPConn, theirs framing.Hello, dialled bool) (end, error) {
	if err := o.ring.Start(conn, theirs.Ring, dialled); err != nil {
		return nil, err
	}
	return o.ring, nil
}

// config returns this end's part of the handshake.
func (o *offer) config() transport.QPConnConfig {
	h := framing.Hello{Version: framing.Ring, Ring: mr.Remote{Length: uint64(o.cfg.window())}}
	if o.ring != nil {
		h.Ring = o.ring.Ring()
	}
	if o.trunk != nil {
		h.Version, h.Trunk = framing.Shared, o.trunk.Describe(o.first)
	}
	return transport.QPConnConfig{PrivateData: h.Encode(), Attr: o.ch.Attr(o.cfg.Attr)}
}

func (o *offer) withdrawTrunk(cause error) {
	if o.trunk != nil {
		o.trunk.Withdraw(cause)
		o.first.Release()
		o.trunk = nil
	}
}

// abandon frees everything after a handshake has failed.
func (o *offer) abandon(cause error) {
	o.ch.Destroy()
	o.withdrawTrunk(cause)
	if o.ring != nil {
		o.ring.Withdraw()
	}
}

// connect makes a stream through the connection manager, and with it a trunk if it can.
func connect(ctx context.Context, dev *transport.Device, addr string, cfg Config) (_ end, err error) {
	o, err := newOffer(dev, cfg, true)
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			o.abandon(err)
		}
	}()
	if err := o.addRing(); err != nil {
		return nil, err
	}
	conn, err := dev.Connect(ctx, addr, o.ch.QP, o.config())
	if err != nil {
		return nil, explainRejection(err)
	}
	info := conn.Info()
	theirs, err := framing.ParseHello(info.PrivateData)
	switch {
	case err != nil:
	case theirs.Version == framing.Ring:
		o.withdrawTrunk(trunk.ErrElsewhere)
		return o.startRing(conn, theirs, true)
	case theirs.Version != framing.Shared || o.trunk == nil || !theirs.OffersTrunk():
		err = framing.Violation("it answers with version %d, which was not offered or is incomplete", theirs.Version)
	default:
		err = o.trunk.Meet(info, theirs, o.first, nil)
	}
	if err != nil {
		_ = conn.Close()
		return nil, err
	}
	o.ring.Withdraw()
	key := trunkKey{dev: dev, peer: info.Remote.Device, settings: cfg.trunkSettings()}
	if info.TLS != nil {
		key.verified = hostIn(addr)
	}
	trunks.start(key, o.trunk, conn)
	return o.first, nil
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
func (l *listener) handshake(ctx context.Context, r *transport.Request, later *porch) end {
	theirs, err := framing.ParseHello(r.Info().PrivateData)
	if err != nil {
		// The rejection tells the peer which framing this end speaks. It fails only if the request
		// has been withdrawn.
		_ = r.Reject(framing.Hello{Version: framing.Shared}.Encode())
		return nil
	}
	e, err := l.accept(ctx, r, theirs, later)
	if errors.Is(err, transport.ErrLimit) {
		_ = r.RejectAsFull() // fails only if the request has been withdrawn
	} else if err != nil {
		// This does nothing if the request is decided already. The rejection carries no hello,
		// since one would suggest that the peer's hello was at fault.
		_ = r.Reject(nil)
	}
	return e
}

func (l *listener) accept(ctx context.Context, r *transport.Request, theirs framing.Hello, later *porch) (_ end, err error) {
	o, err := newOffer(l.dev, l.cfg, theirs.OffersTrunk())
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			o.abandon(err)
		}
	}()
	if o.trunk != nil {
		err = o.trunk.Meet(r.Info(), theirs, o.first, later.enter)
	} else {
		err = o.addRing()
	}
	var conn *transport.QPConn
	if err == nil {
		conn, err = r.AcceptQP(ctx, o.ch.QP, o.config())
	}
	switch {
	case err != nil:
		return nil, err
	case o.trunk != nil:
		o.trunk.Start(conn, func() {})
		return o.first, nil
	}
	return o.startRing(conn, theirs, false)
}
