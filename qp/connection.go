package qp

import "github.com/goroce/roce/internal/engine"

// This file is a queue pair as an [engine.Connection].

func (o *owner) Agree(terms engine.Terms) { o.nextTerms.Store(&terms) }

func (o *owner) Sending() bool { return o.sq.head.Load() != o.sq.tail.Load() }

func (o *owner) WindDown() engine.Service {
	q := (*QP)(o)
	q.borrow()
	defer q.giveBack()
	if q.m.state != Err {
		q.receiveNow() // what has arrived has begun
		q.m.resp.closing = q.m.state != Err
	}
	return q.m.resp.service()
}

func (o *owner) Progress() engine.Progress {
	p := engine.Progress{Count: o.shown.progress.Load()}
	if path := o.shown.getPath(); path != nil {
		p.Overdue = path.Overdue(int(o.shown.inFlight.Load()))
	}
	return p
}

// Detach ends the calls of Do and the receives, and keeps the peer away from all memory.
func (o *owner) Detach() {
	q := (*QP)(o)
	q.borrow()
	defer q.giveBack()
	if r := &q.m.resp; !r.detached && r.state != Err {
		q.receiveNow()
		r.detached, r.operation, r.lastRead.Length = true, 0, 0
		r.set.rnrDelay = closedDelay
		r.dropWork(engine.ErrDetached)
		close(q.detached)
	}
}

func (o *owner) DelayACKs() {
	q := (*QP)(o)
	q.borrow()
	defer q.giveBack()
	q.m.leisurely = true
}
