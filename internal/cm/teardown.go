package cm

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet/mad"
)

// Cancel ends the wait for Ready, and returns why the exchange has ended. It abandons the handshake
// for the reason err, unless Ready is closed after all, and then returns nil. To a deadline it adds
// what is known of the peer's silence.
func (x *Exchange) Cancel(err error) error {
	x.m.mu.Lock()
	defer x.m.mu.Unlock()
	if x.IsReady() {
		return nil
	}
	if errors.Is(err, context.DeadlineExceeded) {
		err = fmt.Errorf("%w (%w)", err, x.unanswered())
	}
	x.abandon(err)
	return x.Err()
}

// Abandon gives up a handshake for the reason err, and tells the peer. It does nothing to a
// connection that was established.
func (x *Exchange) Abandon(err error) {
	x.m.mu.Lock()
	defer x.m.mu.Unlock()
	x.abandon(err)
}

func (x *Exchange) abandon(err error) {
	switch x.state {
	case requesting:
		// We may not know the peer's ID, so it finds the request by our GUID.
		rej := &mad.REJ{Header: x.header(), Subject: mad.SubjectOther, Reason: mad.ReasonTimeout, InfoLen: 8}
		binary.BigEndian.PutUint64(rej.Info[:], uint64(x.m.cfg.GUID))
		x.send(rej)
		x.finish(err, nil)
	case lookingUp:
		x.finish(err, nil)
	case answered:
		x.rejectReply(mad.ReasonConsumer, err)
	case pending:
		// ReasonTimeout will not do: Linux would look the request up by our GUID, which it has yet
		// to learn.
		x.refuse(mad.ReasonNoResources, err)
	case replied:
		reason := mad.ReasonNoResources
		if x.m.listenerFor(x.listener.cfg.Service, x.Path.Src.Addr()) == nil {
			reason = mad.ReasonServiceID // as for the requests that the listener had yet to accept
		}
		// If the peer missed our REP, it repeats its REQ, and timewait then answers with a refusal
		// of the REQ.
		x.send(&mad.REJ{Header: x.header(), Subject: mad.SubjectOther, Reason: reason})
		x.finish(err, Refusal(x.Request, reason, nil))
	default:
	}
}

func (x *Exchange) receiveREJ(rej *mad.REJ) {
	switch {
	case x.state == requesting:
		x.finish(&RejectError{Reason: rej.Reason, MTU: rej.MTU(), Data: rej.Private[:]}, nil)
	case x.state != lookingUp && x.state != finished && rej.Local == x.remoteID:
		x.finish(fmt.Errorf("%w (%v)", ErrClosedByPeer, rej.Reason), nil)
	}
}

// Disconnect ends a connection for the reason err, or completes an end that the peer began. Every
// established connection needs this call. The queue pair must be stopped first, so that its last ACK
// precedes our message.
func (x *Exchange) Disconnect(err error) {
	x.m.mu.Lock()
	defer x.m.mu.Unlock()
	x.disconnect(err)
}

func (x *Exchange) disconnect(err error) {
	switch x.state {
	case established:
		x.end(err)
		x.transaction = x.m.cfg.Rand()
		x.insist(disconnecting, &mad.DREQ{Header: x.header(), RemoteQPN: x.peerQP.qpn}, disconnectTimeout)
	case draining:
		x.send(&mad.DREP{Header: x.header()})
		x.finish(nil, nil)
	default:
	}
}

func (x *Exchange) receiveDREQ(dreq *mad.DREQ) {
	if dreq.Local != x.remoteID || dreq.RemoteQPN != x.qpn {
		return
	}
	x.establish() // the peer has had our reply, so only its RTU was lost
	switch x.state {
	case established:
		x.enter(draining)
		x.transaction = dreq.Transaction
		x.end(ErrClosedByPeer)
	case answered, disconnecting:
		x.send(&mad.DREP{Header: answering(dreq)})
		x.finish(ErrClosedByPeer, nil)
	default:
	}
}

// receiveStray handles a message that names no exchange under way. It answers those whose sender
// would otherwise wait, whose UDP port is known only if the exchange is still in timewait.
func (m *Manager) receiveStray(back link.Envelope, msg mad.Message) {
	answerTo := back
	if x := m.exchanges[msg.Head().Remote]; x != nil && link.SameHost(x.Path.Dst, back.Dst) {
		answerTo.Dst = x.Path.Dst
	}
	switch msg := msg.(type) {
	case *mad.DREQ:
		m.cfg.Send(answerTo, &mad.DREP{Header: answering(msg)})
	case *mad.REP:
		m.cfg.Send(answerTo, &mad.REJ{Header: answering(msg), Subject: mad.SubjectREP, Reason: mad.ReasonCommID})
	case *mad.REJ: // a client that gives up before it knows our ID names its request by its GUID
		x := m.requests[requestKey{senderOf(back), binary.BigEndian.Uint64(msg.Info[:]), msg.Local, mad.SpaceTCP}]
		if x != nil && msg.Reason == mad.ReasonTimeout && x.hears(back) {
			x.receiveREJ(msg)
		}
	}
}
