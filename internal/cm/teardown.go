package cm

import (
	"encoding/binary"
	"fmt"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet/mad"
)

// Abandon gives up a handshake for the reason err, and tells the peer. It does
// nothing to a connection that was established.
func (m *Machine) Abandon(x *Exchange, err error) {
	switch x.state {
	case requesting:
		// We may not know the peer's ID, so it finds the request by our GUID.
		rej := &mad.REJ{Header: x.header(), Subject: mad.SubjectOther, Reason: mad.ReasonTimeout, InfoLen: 8}
		binary.BigEndian.PutUint64(rej.Info[:], uint64(m.guid))
		m.cfg.Send(x.Path, rej)
		m.finish(x, err, nil)
	case lookingUp:
		m.finish(x, err, nil)
	case answered:
		m.rejectReply(x, mad.ReasonConsumer, err)
	case pending:
		// ReasonTimeout will not do: Linux would look the request up by our GUID, which it has yet
		// to learn.
		m.refuse(x, mad.ReasonNoResources, nil, err)
	case replied:
		reason := mad.ReasonNoResources
		if m.listenerFor(x.service, x.Path.Src.Addr()) == nil {
			reason = mad.ReasonServiceID // as for the requests that the listener had yet to accept
		}
		// If the peer missed our REP, it repeats its REQ, and timewait then answers with a refusal
		// of the REQ.
		m.cfg.Send(x.Path, &mad.REJ{Header: x.header(), Subject: mad.SubjectOther, Reason: reason})
		m.finish(x, err, Refusal(x.Request, reason, nil))
	default:
	}
}

func (m *Machine) receiveREJ(back link.Envelope, rej *mad.REJ) {
	x := m.exchanges[rej.Remote]
	if x == nil && rej.Reason == mad.ReasonTimeout {
		guid := binary.BigEndian.Uint64(rej.Info[:])
		x = m.requests[requestKey{from: senderOf(back), device: guid, id: rej.Local}]
	}
	switch {
	case x == nil || !x.hears(back) || x.state == lookingUp:
	case x.state == requesting:
		m.finish(x, &RejectError{Reason: rej.Reason, MTU: rej.MTU(), Data: rej.Private[:]}, nil)
	case rej.Local == x.remoteID:
		m.finish(x, fmt.Errorf("%w (%v)", ErrClosedByPeer, rej.Reason), nil)
	}
}

// Disconnect ends a connection for the reason err, or completes an end that
// the peer began. Every established connection needs this call. The queue pair
// must be stopped first, so that its last ACK precedes our message.
func (m *Machine) Disconnect(x *Exchange, err error) {
	switch x.state {
	case established:
		x.end(err)
		m.releasePeerQP(x)
		x.transaction = m.cfg.Rand()
		m.insist(x, disconnecting, &mad.DREQ{Header: x.header(), RemoteQPN: x.peerQP.qpn}, disconnectPatience)
	case draining:
		m.cfg.Send(x.Path, &mad.DREP{Header: x.header()})
		m.finish(x, nil, nil)
	default:
	}
}

func (m *Machine) receiveDREQ(x *Exchange, dreq *mad.DREQ) {
	if dreq.Local != x.remoteID || dreq.RemoteQPN != x.qpn {
		return
	}
	m.Establish(x) // the peer has had our reply, so only its RTU was lost
	switch x.state {
	case established:
		m.enter(x, draining)
		m.releasePeerQP(x)
		x.transaction = dreq.Transaction
		x.end(ErrClosedByPeer)
	case answered, disconnecting:
		m.cfg.Send(x.Path, &mad.DREP{Header: answering(dreq)})
		m.finish(x, ErrClosedByPeer, nil)
	default:
	}
}

// receiveStray answers a message for an exchange that we no longer have, so that its sender need
// not wait. The sender's UDP port is known only if the exchange is still in timewait.
func (m *Machine) receiveStray(back link.Envelope, msg mad.Message) {
	if r := m.timewait.byID[msg.Head().Remote]; r != nil && sameHost(r.peer, back.Dst) {
		back.Dst = r.peer
	}
	switch msg.(type) {
	case *mad.DREQ:
		m.cfg.Send(back, &mad.DREP{Header: answering(msg)})
	case *mad.REP:
		m.cfg.Send(back, &mad.REJ{Header: answering(msg), Subject: mad.SubjectREP, Reason: mad.ReasonCommID})
	}
}
