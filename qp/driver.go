package qp

import (
	"fmt"
	"math"
	"runtime"
	"time"

	"github.com/goroce/roce/internal/link"
)

// never is the deadline of something that is not due.
const never = time.Duration(math.MaxInt64)

// run is the queue pair's goroutine.
func (q *QP) run() {
	defer close(q.stopped)
	for more := false; ; {
		if more {
			runtime.Gosched() // a long transfer takes turns with everything else
		} else {
			q.port.Sleep()
		}
		q.mu.Lock()
		if q.ended != nil {
			break
		}
		more = q.timed((*QP).step)
		q.mu.Unlock()
	}
	if q.timer != nil {
		q.timer.Stop()
	}
	q.mu.Unlock()
}

func (q *QP) wake() { q.port.Wake() }

// timed takes a step, or its sending half, at the present time.
func (q *QP) timed(step func(*QP) bool) (more bool) {
	q.m.now = q.host.Now()
	more = step(q)
	q.setTimer(q.m.deadline())
	return more
}

// standIn takes a step in the goroutine's place, unless one is under way or may
// wait for a disk. Waking a goroutine also wakes a thread, which costs more than
// most steps do. Without the lock it touches nothing, since q may be half built.
func (q *QP) standIn(step func(*QP) bool) (outcome link.Outcome, taken bool) {
	if !q.mu.TryLock() {
		return outcome, false
	}
	defer q.mu.Unlock()
	if q.ended != nil || q.m.persists {
		return outcome, false
	}
	q.published = false
	more := q.timed(step)
	return link.Outcome{More: more, Woke: q.published}, true
}

// kick has new requests sent. One that is alone has nothing to share a batch with,
// so its poster sends it.
func (q *QP) kick(alone bool) {
	if alone && q.host.Batched {
		if outcome, taken := q.standIn((*QP).send); taken && !outcome.More {
			return
		}
	}
	q.wake()
}

// step hands the machine the packets and the posts that have arrived, and passes
// on what comes of them. It reports whether there is more to send.
func (q *QP) step() (more bool) {
	if q.cfg.SendCQ.overflowed.Load() || q.cfg.RecvCQ.overflowed.Load() {
		q.m.failWith(EventQPFatal, fmt.Errorf("its %w", ErrOverflow))
	}
	q.readInbox()
	q.m.expire()
	q.publish() // before sending, so that the application works meanwhile
	return q.send()
}

func (q *QP) send() (more bool) {
	m := &q.m
	if tail := q.sq.tail.Load(); tail != m.req.posted {
		m.req.posted = tail
		q.ack.notePost(m.now)
	}
	more = m.transmit()
	if m.owesACK() && !q.holdACK() {
		m.acknowledge()
	}
	m.out.Flush()
	q.publish()
	return more
}

func (q *QP) readInbox() {
	q.inbox = q.port.Take(q.inbox)
	q.rq.posts.Load() // these two loads order the posters' accesses before the packets'
	q.sq.tail.Load()
	for _, b := range q.inbox {
		q.m.receive(b)
	}
	q.inbox = q.port.Free(q.inbox)
}

// fail moves to ERR on request, after the packets that have already arrived: the
// peer's last words may come just ahead of the news that it has left.
func (q *QP) fail(cause error) {
	q.readInbox()
	q.m.sendReplies(burst)
	q.m.fail(cause)
}

// lock borrows the machine from the goroutine.
func (q *QP) lock() {
	q.mu.Lock()
	q.m.now, q.m.req.posted = q.host.Now(), q.sq.tail.Load()
}

// unlock passes on what came of the loan, and has the goroutine look again.
func (q *QP) unlock() {
	q.m.out.Flush()
	q.publish()
	q.admit()
	q.wake()
	q.mu.Unlock()
}

// publish makes the machine's results visible: free slots first, so that whoever
// sees a completion can post again.
func (q *QP) publish() {
	m, r := &q.m, &q.m.results
	q.sq.retire(m.req.head)
	if !r.any {
		return
	}
	q.published = true
	if m.state.get() == Err && !q.announced {
		q.announced = true
		close(q.failed)
	}
	for _, e := range r.events {
		e.QP = q
		q.emit(e)
	}
	r.sends.pushTo(q.cfg.SendCQ)
	r.receives.pushTo(q.cfg.RecvCQ)
	for _, c := range r.calls {
		c.done <- struct{}{}
	}
	r.events, r.calls, r.any = nil, r.calls[:0], false
}

// setTimer has the goroutine woken by the deadline. Deadlines move on with every
// acknowledgement, so the timer is left to fire early rather than follow them.
func (q *QP) setTimer(deadline time.Duration) {
	now := q.m.now
	switch {
	case deadline == never || q.timerAt > now && q.timerAt <= deadline:
	case deadline <= now:
		q.wake() // under synctest, timers that are born due can crash the race detector
	case q.timer == nil:
		q.timer, q.timerAt = time.AfterFunc(deadline-now, q.wake), deadline
	default:
		q.timer.Reset(deadline - now)
		q.timerAt = deadline
	}
}

// replyTime is how soon an application that answers messages is expected to.
const replyTime = 20 * time.Microsecond

// An ackHold decides whether an ACK should wait to ride with the application's
// reply, which saves each end a trip through the kernel. It waits only if the
// last message was answered promptly.
type ackHold struct {
	owedAt   time.Duration
	holding  bool
	replying bool
}

func (h *ackHold) notePost(now time.Duration) { h.replying = now-h.owedAt < replyTime }

func (q *QP) holdACK() bool {
	h, m := &q.ack, &q.m
	if !h.holding {
		h.owedAt = m.now
	}
	left := h.owedAt + replyTime - m.now
	if left <= 0 {
		h.replying = false
	}
	was := h.holding
	h.holding = h.replying && m.canDelayACK() && q.port.WakeAfterPoll(m.set.source, left)
	if was && !h.holding {
		q.port.CancelWake()
	}
	return h.holding
}
