package qp

import (
	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/internal/sched"
)

// borrow takes the machine between two steps, for a call that must take effect before
// it returns. It waits for a step that is under way.
func (q *QP) borrow() {
	q.task.Borrow()
	q.begin(sched.Own)
	q.m.req.posted = q.sq.tail.Load()
}

// giveBack ends a borrow. It sends the packets and delivers the completions that the
// caller's change produced, and wakes the queue pair, which may now have more to do.
func (q *QP) giveBack() {
	q.conclude()
	q.admit()
	q.task.Wake()
	q.task.Return()
}

// conclude does for a borrower what the end of a step does.
func (q *QP) conclude() {
	m := &q.m
	q.flush()
	if m.state == Err && m.resp.owesACK() {
		q.flow.SendFreely(path.Burst, m.resp.pullACK)
	}
	q.flow.End()
	q.publish()
}

// receiveNow has a borrower handle the packets that have arrived.
func (q *QP) receiveNow() {
	q.inbox = q.slot.Take(q.inbox)
	q.receive()
}

// fail moves to ERR on request, after the packets that have already arrived: the
// peer's last words may come just ahead of the news that it has left.
func (q *QP) fail(cause error) {
	q.receiveNow()
	if q.m.resp.hasReplies() {
		q.flow.SendFreely(path.Burst, q.m.resp.pullReplies)
	}
	q.m.fail(cause)
}
