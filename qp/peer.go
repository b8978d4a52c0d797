package qp

import (
	"cmp"
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/hello"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/peer"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp/internal/protocol"
)

// This file is all of a queue pair's dealings with its peer, to which it is a [peer.QP].

// suspicionAfter is the silence after which a connection asks whether its peer has restarted.
const suspicionAfter = 20 * time.Millisecond

// attach takes the terms of a handshake, as the queue pair is about to connect.
func (q *QP) attach(terms *engine.Terms, next *settings) {
	if next.route.Follow(terms.Route); q.cfg.Type == RC {
		next.IsConnection, next.peerGUID, next.CapsReads = true, terms.GUID, next.CapsReads && !terms.UncappedReads
		next.DelayedACK, next.CutsShort, q.slot.WasConnection = terms.DelayedACK, terms.CutsShort, true
		if q.rings != nil { // the library's own connections, whose retries no verbs program counts
			next.movedAt = cmp.Or(terms.MovedAt, new(atomic.Int64))
		}
	}
}

// joinPeer is called as an RC or UC queue pair enters RTR.
func (q *QP) joinPeer(set *settings) {
	q.member.Store(q.eng.Peers.Join((*owner)(q), q.flow, peer.Terms{
		Route: set.route.Envelope, Name: hello.Name{Asker: q.slot.QPN, Asked: set.peer.QPN}, MTU: set.MTU, Reliable: q.cfg.Type == RC,
		IsConnection: set.IsConnection, GUID: set.peerGUID, RetryTime: set.Timeout * time.Duration(set.Retries+1),
	}))
}

// leavePeer is called in ERR, before the failure is published.
func (q *QP) leavePeer() {
	var unanswered error
	if failure, ok := errors.AsType[*Error](q.Err()); ok && failure.Status == RetryExceeded && !errors.Is(failure, link.ErrPeerGone) {
		unanswered = failure.Cause
	}
	q.member.Load().Leave(unanswered)
}

// hears reports whether a batch is from the queue pair's peer.
func (q *QP) hears(b *link.Batch) bool {
	if q.cfg.Type == UD {
		return b.MayCarryUD()
	}
	return q.member.Load().Hears(b)
}

// suspectRestart follows the deadlines of a step.
func (q *QP) suspectRestart() {
	if q.set.IsConnection && q.m.Requester.Silence() >= suspicionAfter {
		q.member.Load().Suspect()
	}
}

func (o *owner) Member() *peer.Member { return o.member.Load() }

// Ping posts an empty WRITE, which names no memory and takes no receive.
func (o *owner) Ping() bool { return o.Flush(context.Background()) == nil }

func (o *owner) Abort(m *peer.Member, why error) {
	q := (*QP)(o)
	q.lock()
	defer q.unlock()
	if q.ended != nil || q.member.Load() != m {
		return
	}
	q.receiveNow()
	if q.State() != Err && !q.m.Requester.IsDrained() {
		q.m.Requester.Fail(RetryExceeded.because(why))
	}
	q.fail(&Error{Status: RetryExceeded, Cause: why})
}

func (o *owner) Awaits(psn packet.PSN) bool {
	q := (*QP)(o)
	q.lock()
	defer q.unlock()
	q.receiveNow() // the request may have been answered after all
	r := &q.m.Requester
	unacked, high := r.Span()

	// A firewall may be refusing only this source port, which the flow will then leave.
	return protocol.Seq((r.NextPSN()-1-psn)&packet.MaxPSN) < high-unacked && (r.Answered() || !q.flow.IsSpread())
}

func (o *owner) HasSent(opcode packet.Opcode, psn packet.PSN) bool {
	const recent = 1 << 12
	q := (*QP)(o)
	q.lock()
	defer q.unlock()
	next := q.m.Requester.NextPSN()
	_, sent := q.m.Requester.Span()
	if opcode.IsResponse() {
		next, sent = q.m.Responder.Expected()
	}
	behind := protocol.Seq(next.Sub(psn))
	return opcode.Transport() == q.cfg.Type.transport() && behind > 0 && behind <= min(sent, recent)
}

func (o *owner) Traffic() (sent, resent uint64, ok bool) {
	s := (*QP)(o).Stats()
	return s.PacketsSent, s.Retransmitted, o.shown.path.Load() != nil && o.shown.getState() != Err
}
