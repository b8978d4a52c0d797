package qp

import (
	"time"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet"
)

// This file is how a connection learns that its peer has gone, before its retries have run out.
// A queue pair that was connected by hand does not, since its peer may not be up yet.

// suspicionAfter is the silence after which a connection asks whether its peer has restarted.
const suspicionAfter = 20 * time.Millisecond

func (o *owner) MarkAsConnection() {
	q := (*QP)(o)
	q.borrow()
	defer q.giveBack()
	if set := &q.m.set; q.ended == nil && q.m.state == RTS {
		set.isConnection = true
		q.slot.BecomeConnection(set.route.Dst, set.peer.QPN)
	}
}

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
