package cm

import (
	"cmp"
	"fmt"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/packet/mad"
)

// sparePerRequest limits amplification towards an address that may be forged. As in section 8 of
// RFC 9000, a request may cause three messages of its own length. One of the three is reserved for
// the immediate answer to a repeat, or for the rejection that ends an unconfirmed exchange.
const sparePerRequest = 2

// A requestKey recognises a request that comes again.
type requestKey struct {
	from   sender
	device uint64 // the GUID, or the UDP port for a lookup, which has no GUID
	id     mad.CommID
	space  mad.ServiceID // which tells a connection from a lookup
}

// An arrival is a REQ or a SIDR_REQ for which no state is kept yet.
type arrival struct {
	m    *Manager
	msg  mad.Message
	back link.Envelope
	key  requestKey
	ip   mad.IPHeader
}

func (m *Manager) receiveREQ(back link.Envelope, req *mad.REQ) {
	a := arrival{m: m, msg: req, back: back, key: requestKey{senderOf(back), uint64(req.GUID), req.Local, mad.SpaceTCP}}
	switch l := a.screen(req.Service, req.PKey, req.Private[:]); {
	case l == nil || !a.screenPath(l, req):
	case m.lacksProbe(back, req):
		// The rejection is remembered. Otherwise a late probe would let in a repeat of the request,
		// which the client no longer waits for.
		a.admit().conclude(mtuRefusal(req, req.MTU, probeMissing), ErrDecided)
	case !a.hasRoom(l):
		// An MRA is not a refusal: the peer asks again, so a burst of requests only has to wait.
		m.cfg.Send(back, &mad.MRA{Header: answering(req), Timeout: backlogTime})
	default:
		if x := a.admit(); x.claimPeerQP(&req.Offer) {
			l.add(x)
		} else {
			x.refuse(mad.ReasonStale, ErrStale)
		}
	}
}

func (m *Manager) receiveSIDRREQ(back link.Envelope, req *mad.SIDRREQ) {
	a := arrival{m: m, msg: req, back: back, key: requestKey{senderOf(back), uint64(req.LocalLID), req.Local, mad.SpaceUDP}}
	if l := a.screen(req.Service, req.PKey, req.Private[:]); l != nil && a.hasRoom(l) {
		l.add(a.admit())
	}
}

// screen returns the listener for a new request. It answers a repeated or unacceptable one itself.
func (a *arrival) screen(service mad.ServiceID, pkey uint16, private []byte) *Listener {
	var err error
	a.ip, err = mad.ParseIPHeader(private)
	l, peer := a.m.listenerFor(service, a.back.Src.Addr()), a.back.Dst.Addr()
	switch x := a.m.requests[a.key]; {
	case x != nil:
		x.answerRepeat(a.back)
	case l == nil || service.Space() != a.key.space:
		a.turnAway(mad.ReasonServiceID, "nothing listens")
	case !l.allows(peer):
		a.turnAway(mad.ReasonServiceID, "address is not allowed")
	case pkey|0x8000 != packet.DefaultPKey:
		a.turnAway(mad.ReasonGID, "unknown partition")
	case err != nil:
		a.turnAway(mad.ReasonUnsupported, "no IP header")
	case l.cfg.PerPeer > 0 && l.perPeer[peer] >= l.cfg.PerPeer:
		a.turnAway(mad.ReasonNoResources, "the peer has its share of connections")
	default:
		return l
	}
	return nil
}

func (x *Exchange) answerRepeat(back link.Envelope) {
	switch x.spare += sparePerRequest; {
	case x.state == pending && x.key.space == mad.SpaceTCP:
		x.send(&mad.MRA{Header: x.header(), Timeout: decisionTime})
	case x.state == replied:
		x.send(x.outgoing)
	case x.verdict != nil:
		x.m.cfg.Send(back, x.verdict)
	}
}

// screenPath reports whether a queue pair could be connected as req asks.
func (a *arrival) screenPath(l *Listener, req *mad.REQ) bool {
	mtu, err := a.m.cfg.MTU(a.back.Src.Addr(), a.back.Dst.Addr())
	switch mtu = min(mtu, l.cfg.MTU); {
	case req.Transport != mad.RC && req.Transport != mad.UC:
		a.turnAway(mad.ReasonTransport, "unknown transport")
	case !validQPN(req.QPN):
		a.turnAway(mad.ReasonNoQP, "reserved QP number")
	case !namesItsPath(req, a.back):
		a.turnAway(mad.ReasonGID, "GIDs differ from the packet's addresses")
	case err != nil:
		a.turnAway(mad.ReasonGID, err.Error())
	case req.MTU == 0 || req.MTU > mtu:
		a.m.cfg.Send(a.back, mtuRefusal(req, mtu, ""))
		a.m.cfg.Refused(a.back.Dst, req, fmt.Sprintf("path MTU %d is asked for, and ours is %d", req.MTU, mtu))
	default:
		return true
	}
	return false
}

func (a *arrival) hasRoom(l *Listener) bool {
	room := l.pending < l.cfg.Backlog && a.m.pending < a.m.cfg.MaxPending
	if !room {
		a.m.cfg.Refused(a.back.Dst, a.msg, "backlog is full")
	}
	return room
}

func (a *arrival) turnAway(reason mad.Reason, why string) {
	a.m.cfg.Send(a.back, Refusal(a.msg, reason, nil))
	a.m.cfg.Refused(a.back.Dst, a.msg, why)
}

func (a *arrival) admit() *Exchange {
	x := a.m.newExchange(pending, a.back, a.msg, a.ip)
	x.key, x.remoteID, x.transaction, x.spare = a.key, a.key.id, a.msg.Head().Transaction, sparePerRequest
	a.m.requests[a.key] = x
	return x
}

// decide calls f if x still waits for Accept, Answer or Reject, and otherwise returns why not.
func (x *Exchange) decide(f func()) error {
	x.m.mu.Lock()
	defer x.m.mu.Unlock()
	if x.state != pending {
		return cmp.Or(x.Err(), ErrDecided)
	}
	f()
	return nil
}

// Accept replies to a pending REQ. The queue pair in rep must be connected.
func (x *Exchange) Accept(rep mad.REP) error {
	return x.decide(func() {
		rep.Header, rep.GUID, x.qpn = x.header(), x.m.cfg.GUID, rep.QPN
		x.insist(replied, &rep, replyTimeout)
	})
}

// Answer replies to a pending SIDR_REQ.
func (x *Exchange) Answer(rep mad.SIDRREP) error {
	return x.decide(func() {
		rep.Header, rep.Service = answering(x.Request), x.Request.(*mad.SIDRREQ).Service
		x.conclude(&rep, ErrDecided)
	})
}

// Reject refuses a pending request.
func (x *Exchange) Reject(reason mad.Reason, data []byte) error {
	return x.decide(func() { x.conclude(Refusal(x.Request, reason, data), ErrDecided) })
}

func (x *Exchange) refuse(reason mad.Reason, err error) {
	x.conclude(Refusal(x.Request, reason, nil), err)
}

func (x *Exchange) conclude(verdict mad.Message, err error) {
	x.send(verdict)
	x.finish(err, verdict)
}

// Establish completes a connection that we accepted, as the RTU does. The owner should call it when
// arriving data shows that the peer has our reply.
func (x *Exchange) Establish() {
	x.m.mu.Lock()
	defer x.m.mu.Unlock()
	x.establish()
}

func (x *Exchange) establish() {
	if x.state == replied {
		x.enter(established)
		x.noteAnswer()
		close(x.ready)
	}
}
