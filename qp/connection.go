package qp

import (
	"context"
	"time"

	"github.com/goroce/roce/internal/chans"
	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/sched"
	"github.com/goroce/roce/packet"
)

// This file is a queue pair as an [engine.Connection].

func (o *owner) Agree(terms engine.Terms) { o.nextTerms.Store(&terms) }

func (o *owner) Task() *sched.Task { return o.task }

func (o *owner) When(c engine.Condition) <-chan struct{} {
	q := (*QP)(o)
	q.lock()
	defer q.unlock() // which calls notify
	if q.awaited == nil {
		q.awaited = make(map[engine.Condition]chan struct{})
	}
	if q.awaited[c] == nil {
		q.awaited[c] = make(chan struct{})
	}
	return q.awaited[c]
}

// notify ends the waits whose conditions hold. Steps and calls between them call it while there are any.
func (q *QP) notify() {
	service := q.service()
	unacked, _ := q.m.Requester.Span()
	_, expected := q.m.Responder.Expected()
	holds := [...]bool{
		// A packet with the wrong PSN may be left over from an earlier connection.
		engine.Heard:    q.heard && (q.cfg.Type != RC || expected > 0 || unacked > 0),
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

// Flush posts an empty WRITE, which names no memory and takes no receive. Requests complete in order.
func (o *owner) Flush(ctx context.Context) error { return (*QP)(o).do(ctx, nil, []SendWR{{Op: Write}}) }

func (o *owner) WindDown() engine.Service {
	q := (*QP)(o)
	q.lock()
	defer q.unlock()
	if q.receiveNow(); q.State() != Err { // what has arrived has begun
		q.m.Responder.WindDown()
	}
	return q.service()
}

func (q *QP) service() engine.Service {
	r := &q.m.Responder
	mayGoOn, reads, gap := r.LastRead()
	if q.State() == Err {
		return engine.Service{CutOff: q.cutOff, Reads: reads}
	}
	return engine.Service{Busy: r.IsBusy(), Unreliable: q.cfg.Type != RC, Silence: q.now - r.MovedAt(), ReadMayGoOn: mayGoOn, Reads: reads, ReadGap: gap}
}

func (o *owner) Progress() engine.Progress {
	p := engine.Progress{Silence: o.eng.Clock.Now() - time.Duration(o.shown.progressAt.Load())}
	if path := o.shown.path.Load(); path != nil {
		p.Overdue = path.Overdue(int(o.shown.inFlight.Load()))
	}
	return p
}

// Detach ends the calls of Do and the receives, and keeps the peer away from all memory.
func (o *owner) Detach() {
	q := (*QP)(o)
	q.lock()
	defer q.unlock()
	if !chans.IsReady(q.detached) && q.State() != Err {
		q.receiveNow()
		q.m.Responder.Detach()
		q.m.RNRDelay = closedDelay
		q.flushReceives(engine.ErrDetached)
		close(q.detached)
	}
}

// closedDelay is the longest that an RNR NAK can ask for, and so what a detached responder does.
var closedDelay = packet.RNRNAK(time.Hour).RNRDelay()
