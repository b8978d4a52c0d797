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

// requested returns the exchange for a request. Nothing is kept of it unless it is admitted.
func (m *Manager) requested(back link.Envelope, req mad.Message, key requestKey) *Exchange {
	return &Exchange{
		Path: back, Request: req, m: m, state: pending,
		key: key, remoteID: key.id, transaction: req.Head().Transaction, spare: sparePerRequest,
	}
}

func (m *Manager) receiveREQ(back link.Envelope, req *mad.REQ) {
	x := m.requested(back, req, requestKey{senderOf(back), uint64(req.GUID), req.Local, mad.SpaceTCP})
	switch l := x.screen(req.Service, req.PKey, req.Private[:]); {
	case l == nil || !x.screenPath(l, req):
	case m.lacksProbe(back, req):
		// The rejection is remembered. Otherwise a late probe would let in a repeat of the request,
		// which the client no longer waits for.
		x.admit().conclude(mtuRefusal(req, req.MTU, probeMissing), errDecided)
	case !x.hasRoom(l):
		// An MRA is not a refusal: the peer asks again, so a burst of requests only has to wait.
		x.send(&mad.MRA{Header: answering(req), Timeout: backlogTime})
	default:
		if x.admit(); x.claimPeerQP(&req.Offer) {
			l.add(x)
		} else {
			x.refuse(mad.ReasonStale, errStale)
		}
	}
}

func (m *Manager) receiveSIDRREQ(back link.Envelope, req *mad.SIDRREQ) {
	x := m.requested(back, req, requestKey{senderOf(back), uint64(req.LocalLID), req.Local, mad.SpaceUDP})
	if l := x.screen(req.Service, req.PKey, req.Private[:]); l != nil && x.hasRoom(l) {
		l.add(x.admit())
	}
}

// screen returns the listener for a new request. It answers a repeated or unacceptable one itself.
func (x *Exchange) screen(service mad.ServiceID, pkey uint16, private []byte) *Listener {
	var err error
	x.IP, err = mad.ParseIPHeader(private)
	l, peer := x.m.listenerFor(service, x.Path.Src.Addr()), x.Path.Dst.Addr()
	switch first := x.m.requests[x.key]; {
	case first != nil:
		first.answerRepeat(x.Path)
	case l == nil || service.Space() != x.key.space:
		x.turnAway(mad.ReasonServiceID, "nothing listens")
	case !l.allows(peer):
		x.turnAway(mad.ReasonServiceID, "address is not allowed")
	case pkey|0x8000 != packet.DefaultPKey:
		x.turnAway(mad.ReasonGID, "unknown partition")
	case err != nil:
		x.turnAway(mad.ReasonUnsupported, "no IP header")
	case l.cfg.PerPeer > 0 && l.perPeer[peer] >= l.cfg.PerPeer:
		x.turnAway(mad.ReasonNoResources, "the peer has its share of connections")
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
func (x *Exchange) screenPath(l *Listener, req *mad.REQ) bool {
	mtu, err := x.m.cfg.MTU(x.Path.Src.Addr(), x.Path.Dst.Addr())
	switch mtu = min(mtu, l.cfg.MTU); {
	case req.Transport != mad.RC && req.Transport != mad.UC:
		x.turnAway(mad.ReasonTransport, "unknown transport")
	case !validQPN(req.QPN):
		x.turnAway(mad.ReasonNoQP, "reserved QP number")
	case !namesItsPath(req, x.Path):
		x.turnAway(mad.ReasonGID, "GIDs differ from the packet's addresses")
	case err != nil:
		x.turnAway(mad.ReasonGID, err.Error())
	case req.MTU == 0 || req.MTU > mtu:
		x.send(mtuRefusal(req, mtu, ""))
		x.m.cfg.Refused(x.Path.Dst, req, fmt.Sprintf("path MTU %d is asked for, and ours is %d", req.MTU, mtu))
	default:
		return true
	}
	return false
}

func (x *Exchange) hasRoom(l *Listener) bool {
	room := l.pending < l.cfg.Backlog && x.m.pending < x.m.cfg.MaxPending
	if !room {
		x.m.cfg.Refused(x.Path.Dst, x.Request, "backlog is full")
	}
	return room
}

func (x *Exchange) turnAway(reason mad.Reason, why string) {
	x.send(Refusal(x.Request, reason, nil))
	x.m.cfg.Refused(x.Path.Dst, x.Request, why)
}

// decide calls f if x still waits for Accept, Answer or Reject, and otherwise returns why not.
func (x *Exchange) decide(f func()) error {
	x.m.mu.Lock()
	defer x.m.mu.Unlock()
	if x.state != pending {
		return cmp.Or(x.Err(), errDecided)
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
		x.conclude(&rep, errDecided)
	})
}

// Reject refuses a pending request.
func (x *Exchange) Reject(reason mad.Reason, data []byte) error {
	return x.decide(func() { x.conclude(Refusal(x.Request, reason, data), errDecided) })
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
