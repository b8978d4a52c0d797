package qp

import (
	"fmt"
	"slices"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/internal/sched"
	"github.com/goroce/roce/internal/verbs"
	"github.com/goroce/roce/packet"
)

// This file is what happens in one step of a queue pair. Package sched decides who runs
// it and when. Everything here runs with the task's step lock held.

// bulkBytes is the most that a step in a round takes in or sends. More is worth waking
// the queue pair's own goroutine for, which can run on another processor.
const bulkBytes = 2 * path.ShortBytes

// stepper is a QP as the scheduler sees it.
type stepper QP

// Step implements [sched.Stepper].
func (s *stepper) Step(role sched.Role) sched.Outcome {
	q := (*QP)(s)
	q.begin(role)
	woke := false
	if role != sched.Poster {
		q.inbox = q.slot.Take(q.inbox)
		if !q.mayReceive(role) {
			return sched.Outcome{Declined: true, Deadline: sched.Never}
		}
		q.receive()
		if q.flow.TooLarge() {
			q.m.giveUpOnMTU()
		}
		q.m.expire()
		q.suspectRestart()
		if q.m.state != Err { // news of a failure waits until the last ACK or NAK has left
			woke = q.publish() // before sending, so that the application works meanwhile
		}
	}
	outcome := q.send(role)
	outcome.Woke = q.publish() || woke
	outcome.Deadline = q.m.deadline()
	return outcome
}

// begin brings the machine up to date with what has happened outside it.
func (q *QP) begin(role sched.Role) {
	m := &q.m
	// An unreliable request completes at once, and so must not be left in the outbox.
	m.req.departed(q.flow.Begin(role == sched.InRound && m.typ == RC))
	m.now = q.eng.Clock.Now()
	if !m.selective && m.typ == RC && m.state >= RTR && m.state != Err {
		m.selective = q.member.Load().Learn()
	}
	q.followCancellation()
	if q.rings == nil && (q.cfg.SendCQ.overflowed.Load() || q.cfg.RecvCQ.overflowed.Load()) {
		m.failWith(EventQPFatal, fmt.Errorf("its %w", ErrOverflow))
	}
}

// followCancellation moves the machine to ERR if a cancelled call has made getters show
// that. It can happen at any time, and the step must then do no more than ERR allows.
func (q *QP) followCancellation() {
	if cause := q.shown.takeEarlyFailure(); cause != nil {
		q.m.fail(cause)
	}
}

// mayReceive reports whether a step in this role may handle the packets in q.inbox.
func (q *QP) mayReceive(role sched.Role) bool {
	if role == sched.Own {
		return true
	}
	if len(q.inbox) > 0 && q.m.resp.early.len()+q.m.req.early.len() > 0 {
		return false // one packet may set free any number of others
	}
	bytes := 0
	for _, b := range q.inbox {
		bytes += len(b.Buf)
	}
	return (role == sched.Sole || bytes <= bulkBytes) && !slices.ContainsFunc(q.inbox, asksToPersist)
}

// asksToPersist reports whether b has a FLUSH that may wait for a disk.
func asksToPersist(b *link.Batch) bool {
	if size := packet.RCFlush.Len(0); b.Size() != size && len(b.Buf)%b.Size() != size {
		return false // a FLUSH of any other length is refused
	}
	for _, datagram := range b.All() {
		if packet.Opcode(datagram[0]) != packet.RCFlush {
			continue
		}
		var p packet.Packet
		if engine.Decode(&p, datagram) == "" && p.FETH.Placement&packet.PlacementPersistent != 0 {
			return true
		}
	}
	return false
}

// receive hands the machine the packets in q.inbox.
func (q *QP) receive() {
	// These two loads order what posters did to memory before what the packets do to it.
	q.rq.posts.Load()
	q.sq.tail.Load()
	for _, b := range q.inbox {
		q.receiveBatch(b)
	}
	q.m.storeBatches()
	q.inbox = q.slot.Free(q.inbox)
}

func (q *QP) receiveBatch(b *link.Batch) {
	m := &q.m
	m.arrival = b
	fromPeer := q.hears(b)
	var p packet.Packet
	for _, datagram := range b.All() {
		q.followCancellation()
		if !m.accept(&p, datagram, fromPeer) {
			continue
		}
		q.receivePacket(&p, datagram)
		if m.resp.hasGap() {
			q.receiveKept()
		}
	}
	if fromPeer && m.typ == RC && m.state >= RTR && m.state != Err {
		q.flow.NoteArrival(b)
		if b.TrafficClass&link.ECNMask == link.ECNCongestion {
			m.noteCongestion(p.Opcode.Operation())
		}
	}
	m.arrival = nil // an idle queue pair pins no buffer
	q.shown.packetsReceived.Add(uint64(b.Len()))
	q.shown.bytesReceived.Add(uint64(len(b.Buf)))
}

func (q *QP) receivePacket(p *packet.Packet, datagram []byte) {
	if q.m.resp.mustReplyBefore(p) {
		q.flow.SendFreely(q.eng.MaxInFlight+path.Burst, q.m.resp.pullReplies)
	}
	q.m.dispatch(p, datagram)
}

// receiveKept hands the machine the requests that came early, as far as they are now in order.
func (q *QP) receiveKept() {
	var p packet.Packet
	for datagram := q.m.resp.nextEarly(); datagram != nil; datagram = q.m.resp.nextEarly() {
		engine.Decode(&p, datagram) // which succeeded when it arrived
		q.followCancellation()
		q.receivePacket(&p, datagram)
		q.m.recycle(datagram)
	}
}

// send has the path pull the requests, then the replies, and last the ACK, which is
// the shortest and so can end a batch of either.
func (q *QP) send(role sched.Role) (outcome sched.Outcome) {
	m := &q.m
	if tail := q.sq.tail.Load(); tail != m.req.posted {
		m.req.posted = tail
		q.ack.notePost(m.now)
	}
	q.followCancellation()
	if q.flow.IsSpread() && m.seemsUnheard() {
		q.flow.Unspread()
	}
	q.sendRequests(role, &outcome)
	q.sendReplies(role, &outcome)
	if m.state >= SQE {
		q.flush()
	}
	if m.resp.owesACK() && !q.holdACK() {
		q.flow.SendFreely(path.Burst, m.resp.pullACK)
	}
	held, sent := q.flow.End()
	q.member.Load().Negotiate()
	if m.state == Err {
		q.flow.SendHeld() // the application may exit as soon as it hears of the failure
	}
	if held != nil {
		outcome.Held = held
	}
	outcome.Sent, outcome.Delayed = sent, sent && m.req.unhurried || m.resp.ackDue() != 0
	return outcome
}

func (q *QP) sendRequests(role sched.Role, outcome *sched.Outcome) {
	r := &q.m.req
	r.waiting, r.declined = verbs.MayWait, false
	if role == sched.Poster {
		r.waiting = verbs.NoWait
	}
	if r.high == 0 && r.head < r.posted {
		q.member.Load().BeginSending()
	}
	switch {
	case r.state != RTS && r.state != SQD, r.isIdle() && q.flow.IsIdle():
	case (role == sched.InRound || role == sched.Poster) && r.want() > bulkBytes:
		r.declined = true
	case r.typ == RC:
		outcome.More = q.flow.SendRequests(r, r.now)
		r.timing = q.flow.Timing()
	default:
		outcome.More = q.flow.SendFreely(path.Burst, r.Pull)
	}
	outcome.Declined = r.declined
	q.shown.setFlight(r)
}

// flush ends the requests of a queue pair that has failed, and gives its part of the
// window to the others.
func (q *QP) flush() {
	q.m.flush()
	if q.m.state == Err {
		q.flow.LeaveWindow(&q.m.req)
		q.leavePeer()
	}
}

func (q *QP) sendReplies(role sched.Role, outcome *sched.Outcome) {
	switch r := &q.m.resp; {
	case !r.hasReplies():
	case role == sched.Poster || role == sched.InRound && r.replies.unsent() > bulkBytes:
		outcome.Declined = true
	default:
		q.flow.SendFreely(path.Burst, r.pullReplies)
		outcome.More = outcome.More || r.hasReplies()
	}
}

// publish makes the step's results visible, and reports whether there were any. Free
// places in the send queue come first, so that whoever sees a completion can post again.
func (q *QP) publish() bool {
	m, r := &q.m, &q.m.results
	if n := q.sq.retire(m.req.head); n > 0 && q.rings != nil {
		q.rings.Retire(n)
	}
	if q.awaited != nil {
		q.notify()
	}
	if !r.any {
		return false
	}
	q.shown.setFlight(&m.req)
	for _, e := range r.events {
		e.QP = q
		q.emit(e)
	}
	if m.state == Err {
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
	return true
}

func (q *QP) pushCompletions() {
	if q.rings != nil {
		q.m.results.sends.handTo(q.rings, false)
		q.m.results.receives.handTo(q.rings, true)
		return
	}
	q.m.results.sends.pushTo(q.cfg.SendCQ)
	q.m.results.receives.pushTo(q.cfg.RecvCQ)
}
