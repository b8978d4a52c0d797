package transport

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"go.uber.org/zap"

	"github.com/goroce/roce/internal/chans"
	"github.com/goroce/roce/internal/cm"
	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/internal/peer"
	"github.com/goroce/roce/internal/seal"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/packet/mad"
	"github.com/goroce/roce/qp"
)

// DatagramQKey is the Q_Key that datagram services have and expect in librdmacm, the C library for
// the connection manager. A Q_Key is a number that a datagram must carry to be accepted.
const DatagramQKey packet.QKey = 0x01234567

// staleRetries is how often a request is repeated after a "stale connection" rejection. Linux
// needs a moment to end the old connection.
const staleRetries = 3

// Connect connects q, an RC or UC queue pair in RESET or INIT, to the listener at addr (see
// [Addr]). Post receives first, since the peer may send at once.
//
// A host name's addresses are raced, as by package net. It offers the route's MTU. It offers a lower MTU if
// the peer asks for one or, between devices with extensions, if probe packets of the offered size
// do not get through. It waits until ctx ends, or about 70 s. If it fails, q is either unchanged or
// in ERR.
func (d *Device) Connect(ctx context.Context, addr string, q *qp.QP, cfg QPConnConfig) (c *QPConn, err error) {
	defer wrapCM(&err, "connect to", addr)
	t, err := d.newTerms(q, cfg)
	if err != nil {
		return nil, err
	}
	req := t.request()
	if err := checkData(cfg.PrivateData, len(req.Private)-mad.IPHeaderLen); err != nil {
		return nil, err
	}
	x, err := d.callEach(ctx, addr, cfg.Attr.Source, d.chooseSourcePort, func(ctx context.Context, call cm.Call, mtu int) (*cm.Exchange, error) {
		call.Data, call.Path.TrafficClass = cfg.PrivateData, *cmp.Or(cfg.Attr.TrafficClass, t.defaults.TrafficClass)&^link.ECNMask
		req.MTU = min(mtu, cmp.Or(cfg.Attr.MTU, mtu))
		return d.negotiate(ctx, q, call, req)
	})
	if err != nil {
		return nil, err
	}
	return d.confirm(x, t)
}

// negotiate sends requests until one is answered, or asking again cannot help.
func (d *Device) negotiate(ctx context.Context, q *qp.QP, call cm.Call, req mad.REQ) (*cm.Exchange, error) {
	remote := d.eng.Peers.Open(call.Path)
	defer remote.Release()
	known := 0 // this attempt stands by an MTU, even if the peer forgets it meanwhile
	for stale := 0; ; {
		offer, began := peer.Offer{MTU: req.MTU, Known: true}, time.Now()
		if req.MTU > known {
			offer = remote.OfferMTU(call.Path, req.MTU)
		}
		req.MTU, call.Probed = offer.MTU, offer.Probed
		x, err := d.call(ctx, call.Path, q.Failed(), func() *cm.Exchange { return d.eng.Manager.Connect(call, req) })
		rejection, rejected := errors.AsType[*cm.RejectError](err)
		switch {
		case err == nil && !cm.IsMarked(x.Reply().(*mad.REP).GUID):
			remote.NoteStandard()
			return x, nil
		case err == nil && offer.Known:
			return x, nil
		case err == nil, rejected && call.Probed && rejection.ProbeMissing():
			if known = remote.FindMTU(ctx, q.Failed(), call.Path, req.MTU, time.Since(began)); known == 0 {
				err = cmp.Or(ctx.Err(), fmt.Errorf("%w: %w", errQPStopped, cmp.Or(q.Err(), engine.ErrClosed)))
				x.Abandon(err)
				return nil, err
			}
			if known < req.MTU {
				d.log.Info("path MTU lowered: longer packets do not pass", zap.Stringer("peer", call.Path.Dst), zap.Int("from", req.MTU), zap.Int("to", known))
				x.RejectMTU() // if the peer has accepted
			} else if err == nil {
				return x, nil
			}
			req.MTU = known
		case rejected && rejection.Reason == mad.ReasonStale && stale < staleRetries:
			stale++
		case rejected && rejection.Reason == mad.ReasonMTU:
			if req.MTU == path.MinMTU {
				return nil, fmt.Errorf("path MTU %d is the lowest: %w", req.MTU, publicError(err))
			}
			req.MTU = min(req.MTU/2, cmp.Or(rejection.MTU, req.MTU))
		default:
			return x, publicError(err)
		}
	}
}

// confirm connects the queue pair as the peer's reply (REP) says, and tells the peer.
func (d *Device) confirm(x *cm.Exchange, t *terms) (*QPConn, error) {
	req, rep := x.Request.(*mad.REQ), x.Reply().(*mad.REP)
	info := describeRequest(x, req.Service, true)
	info.Type, info.MTU, info.PrivateData = t.typ, req.MTU, rep.Private[:]
	info.InitiatorDepth = int(min(req.InitiatorDepth, rep.ResponderDepth))
	info.ResponderDepth = int(min(req.ResponderDepth, rep.InitiatorDepth))
	if t.typ == qp.RC && t.attr.ResponderDepth == nil {
		// Linux lets an application reply with more than was offered, and use it.
		info.ResponderDepth = min(int(rep.InitiatorDepth), d.eng.Limits.ReadDepth)
	}
	if err := t.connect(x, &rep.Offer, info); err != nil {
		x.Abandon(err)
		return nil, err
	}
	return d.newQPConn(x, t.qp, info, x.Confirm())
}

// Lookup asks the datagram service at addr (see [Addr]) for its UD queue pair,
// passing it up to 180 bytes of private data. It returns where to send, for
// [qp.QP.NewAddressHandle], and the service's private data, padded with zeros.
// It tries addresses and waits as [Device.Connect] does.
func (d *Device) Lookup(ctx context.Context, addr string, data []byte) (to qp.Destination, reply []byte, err error) {
	defer wrapCM(&err, "look up", addr)
	if err := checkData(data, len(mad.SIDRREQ{}.Private)-mad.IPHeaderLen); err != nil {
		return to, nil, err
	}
	x, err := d.callEach(ctx, addr, netip.Addr{}, func(*link.Envelope) {}, func(ctx context.Context, call cm.Call, _ int) (*cm.Exchange, error) {
		call.Data = data
		x, err := d.call(ctx, call.Path, nil, func() *cm.Exchange { return d.eng.Manager.Lookup(call) })
		return x, publicError(err)
	})
	if err != nil {
		return to, nil, err
	}
	rep := x.Reply().(*mad.SIDRREP)
	return qp.Destination{Addr: x.Path.Dst, QPN: rep.QPN, QKey: &rep.QKey, Source: x.Path.Src.Addr()}, rep.Private[:], nil
}

// call begins an exchange and waits for the peer's answer.
func (d *Device) call(ctx context.Context, route link.Envelope, qpFailed <-chan struct{}, begin func() *cm.Exchange) (*cm.Exchange, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	x := begin()
	select {
	case <-x.Ready():
	case <-x.Ended():
	case <-qpFailed:
	case <-seal.Of(&route).Retired():
	case <-ctx.Done():
	}
	return x, x.Cancel(cmp.Or(ctx.Err(), whyStopped(&route)))
}

var errQPStopped = errors.New("the queue pair failed or was destroyed meanwhile")

// whyStopped returns why a handshake was given up, when the reason is not its context.
func whyStopped(route *link.Envelope) error {
	if chans.IsReady(seal.Of(route).Retired()) {
		return link.ErrSessionOver
	}
	return errQPStopped
}
