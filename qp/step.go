package qp

import (
	"cmp"
	"fmt"
	"time"

	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/internal/peer"
	"github.com/goroce/roce/internal/sched"
	"github.com/goroce/roce/internal/verbs"
)

// This file is what happens in one step of a queue pair: it feeds the protocol, and has the path pull
// the protocol's packets. Package sched decides who runs a step and when. Everything here runs with
// the step lock held.

// stepper is a QP as the scheduler sees it: a [sched.Stepper].
type stepper QP

func (s *stepper) Begin(now time.Duration) {
	q := (*QP)(s)
	q.now = now
	q.m.SetTime(now)
	q.m.Post(q.sq.tail.Load())
	if q.cfg.Type == RC && q.isConnected() {
		q.useExtensions(q.member.Load().Learn())
	}
	if q.rings == nil && (q.cfg.SendCQ.overflowed.Load() || q.cfg.RecvCQ.overflowed.Load()) {
		q.failWith(EventQPFatal, fmt.Errorf("its %w", ErrOverflow))
	}
}

func (q *QP) useExtensions(peer *peer.Info) {
	if peer.SelectiveRepeat {
		q.m.UseSelectiveRepeat()
	}
	if peer.Packing && !q.m.Packs() {
		q.flow.Pack(q.m.UsePacking())
	}
}

// isConnected reports whether the queue pair takes packets. A cancelled call can end that at any time.
func (q *QP) isConnected() bool {
	state := q.State()
	return state >= RTR && state != Err
}

func (s *stepper) Arrived() (bytes int, slow bool) {
	s.inbox = s.slot.Take(s.inbox)
	for _, b := range s.inbox {
		bytes, slow = bytes+len(b.Buf), slow || (*QP)(s).asksToPersist(b)
	}
	return bytes, slow || bytes > 0 && s.m.KeepsPackets() // one packet may set free any number of others
}

func (s *stepper) Receive() {
	q := (*QP)(s)
	position := q.m.Position()
	if q.receive(); q.flow.TooLarge() {
		q.failForMTU()
	}
	if q.State() == Err {
		return // news of a failure waits until the last ACK or NAK has left
	}
	if movedAt := q.set.movedAt; movedAt != nil {
		if q.m.Position() != position {
			movedAt.Store(int64(q.now))
		}
		q.m.Requester.MovedAt = time.Duration(movedAt.Load())
	}
	q.m.Expire()
	q.suspectRestart()
	q.followRNR()
	if q.State() != Err {
		q.publish() // before sending, so that the application works meanwhile
	}
}

func (s *stepper) Unsent(most int) int {
	return max(s.m.Requester.Want(), s.m.Responder.Unsent(most))
}

// Send has the path pull the replies, then the requests, and last the ACK, which is the shortest and
// so can end a batch of either.
func (s *stepper) Send(mode sched.Mode) (outcome sched.Outcome) {
	q, m := (*QP)(s), &s.m
	// An unreliable request completes at once, and so must not be left in the outbox.
	q.flow.Begin(mode.Share && q.cfg.Type == RC)
	q.waiting, q.declined = verbs.MayWait, false
	if mode.NoWait {
		q.waiting = verbs.NoWait
	}
	q.checkSourcePort()
	if m.Responder.HasReplies() && q.State() != Err {
		if q.declined = mode.NoWait; !q.declined {
			outcome.More = q.sendReplies(path.Burst)
		}
	}
	outcome.More = q.sendRequests() || outcome.More
	if q.flow.Pulled() {
		m.Sent(q.eng.Clock.Now())
	}
	q.flush()
	if m.Responder.ACKIsDue(q.flow.Pulled(), mode.Precise) {
		q.flow.SendFreely(path.Burst, m.Responder.PullACK)
	}
	outcome.Held, outcome.Sent = q.flow.End()
	q.member.Load().Negotiate()
	if q.flushed {
		q.flow.SendHeld() // the application may exit as soon as it hears of the failure
	}
	q.publish()
	outcome.Declined, outcome.Delayed, outcome.Deadline = q.declined, m.AwaitsDelayedACK(), m.Deadline()
	return outcome
}

// sendReplies sends about so many bytes of replies, and reports whether any are left.
func (q *QP) sendReplies(budget int) (more bool) {
	q.flow.SendReplies(budget, q.m.Responder.PullReplies, q.now)
	q.batches.ahead.drop()
	return q.m.Responder.HasReplies()
}

func (q *QP) sendRequests() (more bool) {
	r, state := &q.m.Requester, q.State()
	if state != RTS && state != SQD || r.IsIdle() && q.flow.IsIdle() && !q.draining {
		return false
	}
	if _, sent := r.Span(); sent == 0 && !r.IsIdle() {
		q.member.Load().BeginSending()
	}
	if q.cfg.Type == RC {
		more = q.flow.SendRequests(r, q.now)
		r.Timing = q.flow.Timing()
	} else {
		more = q.flow.SendFreely(path.Burst, r.Pull)
	}
	q.batches.ahead.drop()
	if q.draining && r.IsDrained() && q.State() < SQE {
		q.draining = false
		q.raise(EventSQDrained, nil)
	}
	return more
}

// checkSourcePort leaves a source port that a firewall seems to block.
func (q *QP) checkSourcePort() {
	const wait = 200 * time.Millisecond
	// With a short time-out, the retries could run out first.
	if q.flow.IsSpread() && q.m.SeemsUnheard(min(wait, cmp.Or(2*q.set.Timeout, wait))) {
		q.flow.Unspread()
	}
}
