package cm

import (
	"fmt"
	"net/netip"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/packet/mad"
)

// sparePerRequest limits amplification towards an address that may be forged. As in section 8 of
// RFC 9000, a request may cause three messages of its own length. One of the three is reserved for
// the immediate answer to a repeat, or for the rejection that ends an unconfirmed exchange.
const sparePerRequest = 2

// An arrival holds the fields that a REQ and a SIDR_REQ have in common.
type arrival struct {
	msg     mad.Message
	back    link.Envelope
	key     requestKey
	service mad.ServiceID
	pkey    uint16
	private []byte
}

func (m *Machine) receiveREQ(back link.Envelope, req *mad.REQ) {
	a := arrival{
		msg: req, back: back, service: req.Service, pkey: req.PKey, private: req.Private[:],
		key: requestKey{from: senderOf(back), device: uint64(req.GUID), id: req.Local},
	}
	l, ip := m.screen(a, mad.SpaceTCP)
	if l == nil || !m.screenPath(a, l, req) || !m.screenProbe(a, ip, req) {
		return
	}
	if !m.hasRoom(a, l) {
		// An MRA is not a refusal: the peer asks again, so a burst of requests only has to wait.
		m.cfg.Send(a.back, &mad.MRA{Header: answering(req), Timeout: backlogTime})
		return
	}
	x := m.admit(a, ip)
	if m.claimPeerQP(x, &req.Offer) {
		m.enqueue(x, l)
	} else {
		m.refuse(x, mad.ReasonStale, nil, ErrStale)
	}
}

func (m *Machine) receiveSIDRREQ(back link.Envelope, req *mad.SIDRREQ) {
	a := arrival{
		msg: req, back: back, service: req.Service, pkey: req.PKey, private: req.Private[:],
		key: requestKey{from: senderOf(back), device: uint64(req.LocalLID), id: req.Local, lookup: true},
	}
	if l, ip := m.screen(a, mad.SpaceUDP); l != nil && m.hasRoom(a, l) {
		m.enqueue(m.admit(a, ip), l)
	}
}

// screen returns the listener for a new request. It answers a repeated or
// unacceptable one itself, and keeps no state for it.
func (m *Machine) screen(a arrival, space mad.ServiceID) (*Listener, mad.IPHeader) {
	if m.answerRepeat(a) {
		return nil, mad.IPHeader{}
	}
	l := m.listenerFor(a.service, a.back.Src.Addr())
	ip, err := mad.ParseIPHeader(a.private)
	switch {
	case l == nil || a.service.Space() != space:
		m.turnAway(a, mad.ReasonServiceID, "nothing listens")
	case !l.allows(a.back.Dst.Addr()):
		m.turnAway(a, mad.ReasonServiceID, "address is not allowed")
	case a.pkey|0x8000 != packet.DefaultPKey:
		m.turnAway(a, mad.ReasonGID, "unknown partition")
	case err != nil:
		m.turnAway(a, mad.ReasonUnsupported, "no IP header")
	case l.isFullFor(a.back.Dst.Addr()):
		m.turnAway(a, mad.ReasonNoResources, "the peer has its share of connections")
	default:
		return l, ip
	}
	return nil, ip
}

func (m *Machine) answerRepeat(a arrival) bool {
	if r := m.timewait.byRequest[a.key]; r != nil {
		if r.verdict != nil {
			m.cfg.Send(a.back, r.verdict)
		}
		return true
	}
	x := m.requests[a.key]
	if x == nil {
		return false
	}
	switch x.spare += sparePerRequest; {
	case x.state == pending && !a.key.lookup:
		m.cfg.Send(x.Path, &mad.MRA{Header: x.header(), Timeout: decisionTime})
	case x.state == replied:
		m.cfg.Send(x.Path, x.outgoing)
	}
	return true
}

// screenPath reports whether a queue pair could be connected as req asks.
func (m *Machine) screenPath(a arrival, l *Listener, req *mad.REQ) bool {
	local, peer := a.back.Src.Addr(), a.back.Dst.Addr()
	mtu, err := m.cfg.MTU(local, peer)
	mtu = min(mtu, l.cfg.MTU)
	switch {
	case req.Transport != mad.RC && req.Transport != mad.UC:
		m.turnAway(a, mad.ReasonTransport, "unknown transport")
	case !validQPN(req.QPN):
		m.turnAway(a, mad.ReasonNoQP, "reserved QP number")
	case !a.back.Translated && (!isGID(req.LocalGID, peer) || !isGID(req.RemoteGID, local)):
		m.turnAway(a, mad.ReasonGID, "GIDs differ from the packet's addresses")
	case err != nil:
		m.turnAway(a, mad.ReasonGID, err.Error())
	case req.MTU == 0 || req.MTU > mtu:
		rej := &mad.REJ{Header: answering(req)}
		rej.SetMTU(mtu)
		m.cfg.Send(a.back, rej)
		m.cfg.Refused(a.back.Dst, req, fmt.Sprintf("path MTU %d is asked for, and ours is %d", req.MTU, mtu))
	default:
		return true
	}
	return false
}

func isGID(gid, ip netip.Addr) bool { return gid.As16() == ip.As16() }

func (m *Machine) hasRoom(a arrival, l *Listener) bool {
	room := l.pending < l.cfg.Backlog && m.pending < m.cfg.MaxPending
	if !room {
		m.cfg.Refused(a.back.Dst, a.msg, "backlog is full")
	}
	return room
}

func (m *Machine) turnAway(a arrival, reason mad.Reason, why string) {
	m.cfg.Send(a.back, Refusal(a.msg, reason, nil))
	m.cfg.Refused(a.back.Dst, a.msg, why)
}

// Refusal returns the message that turns a request down.
func Refusal(request mad.Message, reason mad.Reason, data []byte) mad.Message {
	if lookup, ok := request.(*mad.SIDRREQ); ok {
		rep := &mad.SIDRREP{Header: answering(request), Status: StatusFor(reason), Service: lookup.Service}
		copy(rep.Private[:], data)
		return rep
	}
	rej := &mad.REJ{Header: answering(request), Reason: reason}
	copy(rej.Private[:], data)
	return rej
}

func (m *Machine) admit(a arrival, ip mad.IPHeader) *Exchange {
	x := m.newExchange(pending, a.back, a.msg, ip)
	x.key, x.service, x.remoteID, x.transaction = a.key, a.service, a.key.id, a.msg.Head().Transaction
	m.requests[a.key], x.spare = x, sparePerRequest
	return x
}

func (m *Machine) enqueue(x *Exchange, l *Listener) {
	x.listener, x.deadline = l, m.now.Add(l.cfg.Expiry)
	m.wakeAfter(x, l.cfg.Expiry)
	l.queue = append(l.queue, x)
	l.charge(x)
	l.pending++
	m.pending++
	l.signal()
}

// undecided returns nil if x still waits for Accept, Answer or Reject.
func (x *Exchange) undecided() error {
	if x.state == pending {
		return nil
	}
	if err := x.Err(); err != nil {
		return err
	}
	return ErrDecided
}

// Accept replies to a pending REQ. The queue pair in rep must be connected.
func (m *Machine) Accept(x *Exchange, rep mad.REP) error {
	if err := x.undecided(); err != nil {
		return err
	}
	rep.Header, rep.GUID, x.qpn = x.header(), m.guid, rep.QPN
	m.insist(x, replied, &rep, replyPatience)
	return nil
}

// Establish completes a connection that we accepted. The machine calls it when the RTU comes. The
// owner should call it too when arriving data shows that the peer has our reply.
func (m *Machine) Establish(x *Exchange) {
	if x.state == replied {
		m.enter(x, established)
		m.noteAnswer(x)
		close(x.ready)
	}
}

// Answer replies to a pending SIDR_REQ.
func (m *Machine) Answer(x *Exchange, rep mad.SIDRREP) error {
	if err := x.undecided(); err != nil {
		return err
	}
	rep.Header, rep.Service = answering(x.Request), x.Request.(*mad.SIDRREQ).Service
	m.conclude(x, &rep, ErrDecided)
	return nil
}

// Reject refuses a pending request on the application's behalf.
func (m *Machine) Reject(x *Exchange, data []byte) error {
	return m.RejectFor(x, mad.ReasonConsumer, data)
}

// RejectFor is Reject with another reason.
func (m *Machine) RejectFor(x *Exchange, reason mad.Reason, data []byte) error {
	if err := x.undecided(); err != nil {
		return err
	}
	m.refuse(x, reason, data, ErrDecided)
	return nil
}

func (m *Machine) refuse(x *Exchange, reason mad.Reason, data []byte, err error) {
	m.conclude(x, Refusal(x.Request, reason, data), err)
}

func (m *Machine) conclude(x *Exchange, verdict mad.Message, err error) {
	m.cfg.Send(x.Path, verdict)
	m.finish(x, err, verdict)
}
