package qp

import (
	"context"
	"time"

	"github.com/goroce/roce/internal/engine"
)

// This file is a queue pair as an [engine.Connection].

func (o *owner) Agree(terms engine.Terms) { o.nextTerms.Store(&terms) }

func (o *owner) When(c engine.Condition) <-chan struct{} {
	q := (*QP)(o)
	q.borrow()
	defer q.giveBack() // which calls notify
	if q.awaited == nil {
		q.awaited = make(map[engine.Condition]chan struct{})
	}
	if q.awaited[c] == nil {
		q.awaited[c] = make(chan struct{})
	}
	return q.awaited[c]
}

// notify ends the waits whose conditions hold. Steps and borrowers call it while there are any.
func (q *QP) notify() {
	m, service := &q.m, q.m.resp.service()
	holds := [...]bool{
		// A packet with the wrong PSN may be left over from an earlier connection.
		engine.Heard:    m.req.seen.heard && (m.typ != RC || m.resp.expected > 0 || m.req.unacked > 0),
		engine.Sent:     q.sq.head.Load() == q.sq.tail.Load(),
		engine.Served:   !service.Busy,
		engine.ReadOver: !service.ReadMayGoOn,
	}
	for c, met := range q.awaited {
		if holds[c] {
			close(met)
			delete(q.awaited, c)
		}
	}
	if len(q.awaited) == 0 {
		q.awaited = nil
	}
}

func (o *owner) OnSent(f func(requests, bytes int)) {
	o.cfg.SendCQ.divert = func(batch []Completion) {
		requests, bytes := 0, 0
		for ; requests < len(batch) && batch[requests].Err == nil; requests++ {
			bytes += batch[requests].Len
		}
		f(requests, bytes)
	}
}

// Flush posts an empty WRITE, which names no memory and takes no receive. Requests complete in order.
func (o *owner) Flush(ctx context.Context) error { return (*QP)(o).do(ctx, nil, []SendWR{{Op: Write}}) }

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
	p := engine.Progress{Silence: o.eng.Clock.Now() - time.Duration(o.shown.progressAt.Load())}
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
