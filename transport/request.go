package transport

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/goroce/roce/internal/chans"
	"github.com/goroce/roce/internal/cm"
	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/packet/mad"
	"github.com/goroce/roce/qp"
)

var errSourceIsFixed = errors.New("the request fixes Attr.Source")

// A Request is a peer's request to connect, or to find a datagram service. It owns no queue pair or
// buffer. It is safe for concurrent use, and only the first call that accepts, answers or rejects
// it counts. Those calls fail once the request has expired or the peer has withdrawn it.
type Request struct {
	dev      *Device
	exchange *cm.Exchange
	info     ConnInfo
}

func newRequest(d *Device, x *cm.Exchange) *Request {
	var info ConnInfo
	switch req := x.Request.(type) {
	case *mad.REQ:
		info = describeRequest(x, req.Service, false)
		info.Type, info.MTU, info.PrivateData = qp.UC, req.MTU, req.Private[mad.IPHeaderLen:]
		if req.Transport == mad.RC {
			info.Type, info.InitiatorDepth, info.ResponderDepth = qp.RC, int(req.ResponderDepth), int(req.InitiatorDepth)
		}
	case *mad.SIDRREQ:
		info = describeRequest(x, req.Service, false)
		info.Type, info.PrivateData = qp.UD, req.Private[mad.IPHeaderLen:]
	}
	return &Request{dev: d, exchange: x, info: info}
}

// Info returns who asks, and for what.
func (r *Request) Info() ConnInfo { return r.info }

// AcceptQP accepts the request and connects q, which must be of the type asked for and in RESET or
// INIT. Post receives first, since the peer may send at once.
//
// It returns when the peer has confirmed or sent data. That can take up to 20 s, so a server should
// accept each request on a goroutine of its own. The connection may have ended by the time AcceptQP
// returns; what it received is still in the queue pair's CQ.
//
// After an error in the arguments q is unchanged, and the request still awaits a decision. After
// other errors q may be in ERR.
func (r *Request) AcceptQP(ctx context.Context, q *qp.QP, cfg QPConnConfig) (_ *QPConn, err error) {
	defer wrapCM(&err, "accept", r.info.Remote)
	t, err := r.dev.newTerms(q, cfg)
	if err != nil {
		return nil, err
	}
	x, rep := r.exchange, mad.REP{AckDelay: ackDelay}
	if err := cmp.Or(r.check(t), checkData(cfg.PrivateData, len(rep.Private)), ctx.Err(), x.Err()); err != nil {
		return nil, publicError(err)
	}
	info, err := r.agree(t)
	if err != nil {
		return nil, err
	}
	rep.Offer = t.offer
	copy(rep.Private[:], cfg.PrivateData)
	if err := x.Accept(rep); err != nil {
		q.Fail(err)
		return nil, publicError(err)
	}
	select {
	case <-x.Ready():
	case <-engine.OwnerOf(q).When(engine.Heard):
	case <-x.Ended():
	case <-q.Failed():
	case <-ctx.Done():
	}
	// Asking again waits for a step that is under way, whose data the program may have seen already.
	if !chans.IsReady(x.Ready()) && chans.IsReady(engine.OwnerOf(q).When(engine.Heard)) {
		x.Establish() // the peer's data has overtaken its confirmation
	}
	return r.dev.newQPConn(x, q, info, x.Cancel(cmp.Or(ctx.Err(), whyStopped(&x.Path))))
}

func (r *Request) check(t *terms) error {
	switch {
	case r.info.Type == qp.UD:
		return errors.New("a datagram service replies with Answer")
	case t.typ != r.info.Type:
		return fmt.Errorf("the peer asks for %v, but the queue pair is %v", r.info.Type, t.typ)
	case t.attr.Source.IsValid():
		return errSourceIsFixed
	case t.attr.MTU != 0 && t.attr.MTU < r.info.MTU:
		return fmt.Errorf("a reply cannot lower path MTU %d to %d; set ListenConfig.MTU", r.info.MTU, t.attr.MTU)
	}
	return nil
}

// agree lowers t's offer to what the request allows, and connects the queue pair.
func (r *Request) agree(t *terms) (ConnInfo, error) {
	req, info := r.exchange.Request.(*mad.REQ), r.info
	t.offer.InitiatorDepth = min(t.offer.InitiatorDepth, req.ResponderDepth)
	t.offer.ResponderDepth = min(t.offer.ResponderDepth, req.InitiatorDepth)
	info.InitiatorDepth, info.ResponderDepth = int(t.offer.InitiatorDepth), int(t.offer.ResponderDepth)
	if t.attr.TrafficClass == nil && req.TrafficClass != 0 {
		t.attr.TrafficClass = &req.TrafficClass
	}
	// The peer may lengthen our time-out, but not shorten it, since many programs leave their retry
	// counts at zero.
	if asked := min(req.AckTimeout, longestAckTimeout).Duration(); t.typ == qp.RC && t.attr.Timeout == nil && asked > *t.defaults.Timeout {
		t.attr.Timeout = &asked
	}
	return info, t.connect(r.exchange, &req.Offer, info)
}

// Answer replies to a request for a datagram service with the number and Q_Key
// of q, a UD queue pair, and up to 136 bytes of private data. For librdmacm
// peers the Q_Key must be [DatagramQKey]. Nothing remains to be closed.
func (r *Request) Answer(q *qp.QP, data []byte) (err error) {
	defer wrapCM(&err, "answer", r.info.Remote)
	var rep mad.SIDRREP
	info, err := r.dev.inspect(q)
	if err = cmp.Or(err, checkData(data, len(rep.Private))); err != nil {
		return err
	}
	if r.info.Type != qp.UD || info.Config.Type != qp.UD {
		return fmt.Errorf("it is for UD, but the request is %v and the queue pair %v", r.info.Type, info.Config.Type)
	}
	rep.QPN, rep.QKey = q.QPN(), *info.Attr.QKey
	copy(rep.Private[:], data)
	return r.exchange.Answer(rep)
}

// Reject turns the request down, with up to 148 bytes of private data, or 136
// for a datagram service. The peer gets a [RejectError].
func (r *Request) Reject(data []byte) (err error) {
	defer wrapCM(&err, "reject", r.info.Remote)
	room := len(mad.REJ{}.Private)
	if r.info.Type == qp.UD {
		room = len(mad.SIDRREP{}.Private)
	}
	if err := checkData(data, room); err != nil {
		return err
	}
	return r.exchange.Reject(mad.ReasonConsumer, data)
}

// RejectAsFull turns the request down for want of room. The peer's error matches [ErrFull].
func (r *Request) RejectAsFull() (err error) {
	defer wrapCM(&err, "reject", r.info.Remote)
	return r.exchange.Reject(mad.ReasonNoResources, nil)
}
