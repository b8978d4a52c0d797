package qp

import "github.com/goroce/roce/internal/link"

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
