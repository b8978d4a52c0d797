package qp

import (
	"fmt"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
)

// This file is for roce exec, whose programs keep their queues in rings of their own. Nothing in
// it is part of the stable API.

// Rings stand in for a queue pair's receive queue and completion queues. The methods are called
// within steps, one at a time, and have the limits of an [mr.Store]'s.
type Rings interface {
	// TakeRecv removes the oldest receive. Its SGL need only last until the next call.
	TakeRecv() (_ RecvWR, ok bool)

	// Retire says that n more send requests have ended. It comes before their completions.
	Retire(n int)

	// Complete takes completions of one kind. They are urgent if any is solicited or a failure.
	Complete(done []Completion, receives, urgent bool)
}

// A RingQP is a queue pair with [Rings].
type RingQP struct {
	_ struct{} // keyed literals only

	*QP
}

// NewRingQP is [New] with rings in place of the CQs of cfg. An SRQ there only lends its protection
// domain, and keeps receives from being flushed.
func NewRingQP(eng *engine.Engine, emit func(Event), pd *mr.PD, cfg Config, rings Rings) (RingQP, error) {
	q, err := build(eng, emit, pd, cfg, rings)
	if err != nil {
		return RingQP{}, fmt.Errorf("qp: new QP: %w", err)
	}
	go q.task.Serve()
	return RingQP{QP: q}, nil
}

// Add queues a request for the next call of Ring. The poster has long since returned, so a request
// that is invalid, or that comes with a reason to refuse it, fails in its turn instead. The error
// is about the queue.
func (q RingQP) Add(wr *SendWR, refusal error) error {
	sq := &q.sq
	sq.mu.Lock()
	defer sq.mu.Unlock()
	switch {
	case sq.refusal != nil:
		return sq.refusal
	case sq.free() == 0:
		return errSendQueueFull
	}
	w := sq.ring.claim(sq.tail.Load())
	if refusal == nil {
		refusal = q.prepare(w, wr, nil)
	}
	if refusal != nil {
		w.release()
		w.request = request{id: wr.ID, op: wr.Op, class: classLocal, err: &Error{Status: LocalOperationError, Cause: refusal}}
	}
	sq.publish(1)
	return nil
}

// Ring takes a step for the requests that were added, or for receives that are to be flushed. It
// may wait for their memory.
func (q RingQP) Ring() { q.task.StepOrWake() }

// Address returns the handle for a queue pair at the end of a route.
func (q RingQP) Address(route engine.Route, qpn packet.QPN, qkey packet.QKey) AddressHandle {
	if route.Dst.Addr().IsMulticast() {
		qpn = packet.MulticastQPN
	}
	return AddressHandle{eng: q.eng, route: route, qpn: qpn, qkey: qkey}
}

// Draining reports whether the queue pair is in SQD, and has yet to finish what it had started.
func (q RingQP) Draining() bool {
	q.task.Borrow()
	defer q.task.Return()
	return q.m.req.draining
}

// takeFrom moves the oldest receive of the rings into w, if there is one.
func (w *recvWQE) takeFrom(rings Rings) bool {
	wr, ok := rings.TakeRecv()
	if ok {
		w.id = wr.ID
		w.sgl.set(wr.SGL)
	}
	return ok
}

func (c *completions) handTo(rings Rings, receives bool) {
	if len(c.list) > 0 {
		rings.Complete(c.list, receives, c.urgent)
		c.list, c.urgent = c.list[:0], false
	}
}
