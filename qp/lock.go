package qp

import "github.com/goroce/roce/internal/path"

// lock takes the queue pair between two steps, for a call that must take effect before it returns.
// It waits for a step that is under way.
func (q *QP) lock() {
	q.task.Lock()
	(*stepper)(q).Begin(q.eng.Clock.Now())
}

// unlock undoes lock. It sends the packets and delivers the completions that the caller's change
// produced, and wakes the queue pair, which may now have more to do.
func (q *QP) unlock() {
	q.conclude()
	q.admit(q.State())
	q.task.Unlock()
	q.task.Wake(0)
}

// conclude does for such a call what the end of a step does.
func (q *QP) conclude() {
	if q.flush(); q.flushed && q.m.Responder.ACKIsDue(true, false) {
		q.flow.SendFreely(path.Burst, q.m.Responder.PullACK)
	}
	q.flow.End()
	q.flow.SendHeld()
	q.publish()
}

// receiveNow has such a call handle the packets that have arrived.
func (q *QP) receiveNow() {
	q.inbox = q.slot.Take(q.inbox)
	q.receive()
}

// failOnRequest moves to ERR, after the packets that have already arrived: the peer's last words may
// come just ahead of the news that it has left.
func (q *QP) failOnRequest(cause error) {
	if q.receiveNow(); q.m.Responder.HasReplies() && q.State() != Err {
		q.sendReplies(path.Burst)
	}
	q.fail(cause)
}
