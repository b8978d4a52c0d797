package qp

import (
	"context"
	"encoding/binary"
	"errors"
	"net/netip"
	"time"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/hello"
	"github.com/goroce/roce/internal/keepalive"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/packet"
)

// This file is a queue pair as [engine.Attached].

func (o *owner) Introduce(peer *path.Peer) { o.flow.Introduce(peer) }

func (o *owner) Introduced() *path.Peer { return o.flow.Introduced() }

func (o *owner) Path() *path.Path { return o.shown.getPath() }

func (o *owner) Reading() engine.Reading {
	s := (*QP)(o).Stats()
	return engine.Reading{Sent: s.PacketsSent, Resent: s.Retransmitted, MTU: o.shown.settings().mtu, Peer: o.Introduced()}
}

// HasSent checks a QP number and a PSN, of which a stranger would have to guess 36 bits.
func (o *owner) HasSent(peer netip.AddrPort, quote []byte) bool {
	const recent, srcQPEnd = 1 << 12, link.BTHLen + 8
	q, set, opcode := (*QP)(o), o.shown.settings(), packet.Opcode(quote[0])
	switch {
	case opcode.Transport() != q.cfg.Type.transport():
		return false
	case q.cfg.Type == UD:
		if len(quote) < srcQPEnd || packet.QPN(binary.BigEndian.Uint32(quote[srcQPEnd-4:])) != q.slot.QPN {
			return false
		}
	case link.DestQP(quote) != set.peer.QPN || peer.Addr().WithZone("") != set.route.Dst.Addr().WithZone(""):
		return false
	}
	q.borrow()
	defer q.giveBack()
	next, sent := q.m.req.psnOf(q.m.req.high), q.m.req.high
	if opcode.IsResponse() {
		next, sent = q.m.resp.psn, q.m.resp.expected
	}
	behind := seq(next.Sub(link.PSN(quote)))
	return behind > 0 && behind <= min(sent, recent)
}

func (o *owner) Route() link.Envelope { return o.shown.settings().route.Envelope }

// This file is a queue pair as a [keepalive.Conn], and as the subject of its peer's roll call.

// Ping posts an empty WRITE, which names no memory and takes no receive.
func (o *owner) Ping() (ok bool, silence error) {
	q := (*QP)(o)
	if q.do(context.Background(), nil, []SendWR{{Op: Write}}) == nil {
		return true, nil
	}
	if cause := q.Err(); errors.Is(cause, RetryExceeded) {
		return false, cause
	}
	return false, nil
}

func (o *owner) Fail(cause error) { (*QP)(o).Fail(cause) }

func (o *owner) Ended() bool { return o.shown.getState() == Err }

func (o *owner) Line() (keepalive.Line, hello.Name, bool) {
	peer, set := o.flow.Introduced(), o.shown.settings()
	if peer == nil || !peer.RollCall {
		return keepalive.Line{Envelope: set.route.Envelope}, hello.Name{}, false
	}
	line := keepalive.Line{Envelope: set.route.Envelope, Instance: peer.Instance, MTU: set.mtu, RetryAfter: set.timeout, Retries: set.retries}
	line.Envelope.TrafficClass, line.Envelope.HopLimit = set.trafficClass, set.hopLimit
	return line, hello.Name{Asker: o.slot.QPN, Asked: set.peer.QPN}, true
}

func (o *owner) IsConnectedTo(arrived link.Envelope, qpn packet.QPN) bool {
	state, set := o.shown.getState(), o.shown.settings()
	return state >= RTR && state != Err && set.peer.QPN == qpn && set.route.Hears(&arrived)
}

// This file is how a connection learns that its peer has gone, before its retries have run out.
// A queue pair that was connected by hand does not, since its peer may not be up yet.

// suspicionAfter is the silence after which a connection asks whether its peer has restarted.
const suspicionAfter = 20 * time.Millisecond

// suspectRestart follows the deadlines of a step. The answer comes to [owner.Forsake].
func (q *QP) suspectRestart() {
	if r := &q.m.req; r.probeDue && r.probes > 1 && r.set.isConnection && r.now-r.since >= suspicionAfter {
		q.eng.Keepalive.Suspect((*owner)(q))
	}
}

func (o *owner) Forsake(why error) {
	q := (*QP)(o)
	q.borrow()
	defer q.giveBack()
	q.forsake(why)
}

func (o *owner) Bounced(psn packet.PSN) {
	q := (*QP)(o)
	q.borrow()
	defer q.giveBack()
	q.receiveNow() // the request may have been answered after all
	r := &q.m.req
	outstanding := seq((psn-r.psnOf(r.unacked))&packet.MaxPSN) < r.high-r.unacked

	// A firewall may be refusing only this source port, which the flow will then leave.
	if outstanding && (r.answered || !q.flow.IsSpread()) {
		q.forsake(link.ErrPeerGone)
	}
}

func (o *owner) Sever(isBroken func(engine.Bond) bool, why error) {
	q := (*QP)(o)
	q.borrow()
	defer q.giveBack()
	if q.ended != nil {
		return
	}
	q.receiveNow()
	r, set := &q.m.req, &q.m.set
	bond := engine.Bond{Route: set.route.Envelope, QPN: set.peer.QPN, Unheard: r.high > 0 && !r.seen.heard}
	bond.Holder, bond.KnownFor = r.seen.pin.Holder, r.now-set.firstHeardAt
	if set.route.Dst.IsValid() && isBroken(bond) {
		q.failAsUnanswered(why)
	}
}

// forsake fails a connection.
func (q *QP) forsake(why error) {
	if q.m.set.isConnection && q.ended == nil {
		q.receiveNow()
		q.failAsUnanswered(why)
	}
}

// failAsUnanswered fails the queue pair as if its retries had run out.
func (q *QP) failAsUnanswered(why error) {
	switch r, failure := &q.m.req, (&Error{Status: RetryExceeded, Cause: why}); {
	case r.state == Err:
	case r.head < r.started:
		r.failHead(failure)
	default:
		r.fail(failure)
	}
}

// This file is how a queue pair that is connected by hand keeps to its encrypted sessions, so that it
// carries on when certificates expire or change. It counts as new until it first sends or receives.

// noteSession takes the session in which a packet has come from the peer.
func (q *QP) noteSession(s link.Session) {
	set := &q.m.set
	if s == set.heardIn || set.route.Session != nil || q.m.typ == UD {
		return
	}
	if set.heardIn == nil {
		set.firstHeardAt = q.m.now
	}
	set.heardIn = s
	q.shown.setSettings(*set)
	q.chooseEpoch()
}

// chooseEpoch settles in which session the queue pair sends, unless that is settled.
func (q *QP) chooseEpoch() {
	route := &q.m.set.route
	if q.eng.Seal == nil || route.Epoch != 0 || route.Session != nil || !route.Dst.IsValid() || q.m.state == Err {
		return
	}
	route.Epoch = q.eng.Seal.Epoch(route.Envelope)
	q.flow.Aim(route.Envelope)
	q.shown.setSettings(q.m.set)
}

func (o *owner) HeardIn() link.Session { return o.shown.settings().heardIn }

// attach takes the terms of a handshake, as the queue pair is about to connect.
func (q *QP) attach(terms *engine.Terms, next *settings) {
	next.route.Src = netip.AddrPortFrom(next.route.Src.Addr(), terms.Route.Src.Port())
	next.route.Translated, next.route.Session = terms.Route.Translated, terms.Route.Session
	if q.cfg.Type == RC {
		next.isConnection, next.capsReads = true, next.capsReads && !terms.UncappedReads
		q.m.leisurely = terms.DelayedACK
		q.flow.Introduce(terms.Peer)
		q.slot.BecomeConnection(next.route.Dst, next.peer.QPN)
	}
}

// fromPeer reports whether the batch being handled is from this connection's peer.
func (m *machine) fromPeer() bool {
	arrived := &m.arrival.Envelope
	if m.typ == UD {
		return !arrived.Translated && arrived.IsFromClient() && arrived.MayBegin(0)
	}
	route, pin := &m.set.route, &m.req.seen.pin
	if !route.Hears(arrived) || route.Session == nil && *pin == (link.Pin{}) && !arrived.MayBegin(m.now-m.connectedAt) {
		return false
	}
	return pin.Admits(arrived)
}
