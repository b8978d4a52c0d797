package qp

import "fmt"

// This file is how a queue pair ends requests, fails, and tells the application.

// results are what a step has for the application.
type results struct {
	any             bool
	sends, receives completions
	calls           []*call
	events          []Event
	discard         bool // requests end without completions
}

type completions struct {
	list   []Completion
	urgent bool // one is solicited, or a failure
}

// complete adds a completion to one of the two lists, as failed if err is set.
func (q *QP) complete(to *completions, done Completion, solicited bool, err *Error) {
	if q.results.discard {
		return
	}
	if err != nil {
		done = Completion{ID: done.ID, Op: done.Op, Status: err.Status, Err: err}
	}
	done.QPN = q.slot.QPN
	to.list, to.urgent, q.results.any = append(to.list, done), to.urgent || solicited || err != nil, true
}

func (q *QP) raise(event EventType, cause error) {
	q.results.events, q.results.any = append(q.results.events, Event{Type: event, QP: q, Err: cause}), true
}

// fail moves to ERR, unless the queue pair is there already. Its requests are flushed later in the step.
func (q *QP) fail(cause error) {
	q.shown.setState(Err, cause)
	q.m.Stop()
}

// failWith is fail for a cause that no completion reports.
func (q *QP) failWith(event EventType, cause error) {
	if q.State() != Err {
		q.raise(event, cause)
		q.fail(cause)
	}
}

// flush ends the requests that the state does not allow to run: the sends in SQE, and everything in
// ERR. It follows whatever may have caused a failure.
func (q *QP) flush() {
	state := q.State()
	if state < SQE {
		return
	}
	q.m.Post(q.sq.tail.Load())
	q.m.Requester.Flush()
	if q.draining = false; state != Err {
		return
	}
	q.m.Stop()
	if q.m.Responder.Flush() {
		q.cutOff = fmt.Errorf("an operation of the peer was cut off: %w", q.Err())
	}
	q.flushReceives(q.Err())
	q.flow.LeaveWindow(&q.m.Requester)
	q.leavePeer()
	if !q.flushed && q.cfg.SRQ != nil && !q.results.discard {
		q.raise(EventLastWQE, nil)
	}
	q.flushed, q.results.any = true, q.results.any || !q.flushed
}

// publish makes the step's results visible. Free places in the send queue come first, so that
// whoever sees a completion can post again.
func (q *QP) publish() {
	if n := q.sq.retire(q.m.Requester.Head()); n > 0 && q.rings != nil {
		q.rings.Retire(n)
	}
	if q.shown.setFlight(&q.m.Requester, q.now); q.awaited != nil {
		q.notify()
	}
	r := &q.results
	if !r.any {
		return
	}
	for _, e := range r.events {
		q.emit(e)
	}
	if q.flushed {
		// Whoever learns of the failure and then asks for Err finds the completions there.
		q.shown.announceFailure(q.pushCompletions)
	} else {
		q.pushCompletions()
	}
	for _, c := range r.calls {
		c.done <- struct{}{}
	}
	clear(r.calls)
	r.events, r.calls, r.any = nil, r.calls[:0], false
}

func (q *QP) pushCompletions() {
	for i, c := range [...]*completions{&q.results.sends, &q.results.receives} {
		switch receives := i == 1; {
		case len(c.list) == 0:
		case q.rings != nil:
			q.rings.Complete(c.list, receives, c.urgent)
		case receives:
			q.cfg.RecvCQ.push(q, c.list, c.urgent)
		default:
			q.cfg.SendCQ.push(q, c.list, c.urgent)
		}
		c.list, c.urgent = c.list[:0], false
	}
}
