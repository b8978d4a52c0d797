package qp

import (
	"fmt"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/sched"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp/internal/protocol"
)

// This file is for roce exec, whose programs keep their queues in rings of their own, and for the
// queue pairs under a Conn and a stream. Nothing in it is part of the stable API.

// Rings stand in for a queue pair's receive queue and completion queues, when those are kept
// outside this package. The engine calls the methods one at a time, and the restrictions on an
// [mr.Store]'s methods apply to them. Complete must not ask its queue pair for its state either.
type Rings interface {
	// TakeRecv removes the oldest receive. Its SGL need only last until the next call.
	TakeRecv() (_ RecvWR, ok bool)

	// Retire says that n more send requests have ended. It is called before their completions are
	// delivered.
	Retire(n int)

	// Complete takes completions that are either all of receives or all of send requests. They are
	// urgent if any is solicited or a failure.
	Complete(done []Completion, receives, urgent bool)
}

// A RingQP is a queue pair with [Rings]. Once it is destroyed, they are never called again.
type RingQP struct {
	_ struct{} // keyed literals only

	*QP
}

// NewRingQP is like [New], with rings in place of the CQs of cfg unless they are nil. With rings, an
// SRQ in cfg only supplies its protection domain, and keeps receives from being flushed.
func NewRingQP(eng *engine.Engine, emit func(Event), pd *mr.PD, cfg Config, rings Rings) (RingQP, error) {
	q, err := build(eng, emit, pd, cfg, rings)
	if err != nil {
		return RingQP{}, fmt.Errorf("qp: new QP: %w", err)
	}
	go q.task.Serve()
	return RingQP{QP: q}, nil
}

// Send is [QP.PostSend] without Inline, for a poster that has time to send long requests too.
func (q RingQP) Send(wrs ...SendWR) (int, error) { return q.postSend(wrs, nil, (*sched.Task).Called) }

// Add queues a request for the next call of Ring. The program's own call to post the request has
// already returned, and cannot be told of an error. So a request that is invalid, or for which
// refusal is set, is queued and fails when its turn comes. Add returns an error only if the queue
// cannot take the request.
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
		w.id, w.op, w.Kind, w.Fence, w.Err = wr.ID, wr.Op, protocol.Local, false, LocalOperationError.because(refusal)
	}
	sq.publish(1)
	return nil
}

// Ring makes the engine work on the requests that were added, or on receives that are to be
// flushed. It may wait for their memory.
func (q RingQP) Ring() { q.task.Run() }

// Wake is Ring, but leaves the work to another goroutine.
func (q RingQP) Wake() { q.task.Wake(0) }

// Address returns the handle for a queue pair at the end of a route.
func (q RingQP) Address(route engine.Route, qpn packet.QPN, qkey packet.QKey) AddressHandle {
	if route.Dst.Addr().IsMulticast() {
		qpn = packet.MulticastQPN
	}
	return AddressHandle{eng: q.eng, route: route, qpn: qpn, qkey: qkey}
}

// Progress returns the first PSN that the queue pair has not sent, and the one that it expects next.
// It also reports whether the queue pair is in SQD, and has yet to finish what it had started.
func (q RingQP) Progress() (send, receive packet.PSN, draining bool) {
	q.task.Lock()
	defer q.task.Unlock()
	receive, _ = q.m.Responder.Expected()
	return q.m.Requester.NextPSN(), receive, q.draining
}
