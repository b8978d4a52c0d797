package protocol

import (
	"time"

	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/internal/selective"
	"github.com/goroce/roce/internal/verbs"
	"github.com/goroce/roce/packet"
)

// This file is when an ACK is asked for, and when it is sent.
//
// An ACK is delayed so that it can share a send with the application's reply, as in TCP. That saves
// each end a trip through the kernel. How long it may wait depends on what the requester expects.
const (
	// A request that asks for an ACK expects one at once. So that ACK waits only for replyTime, and
	// only if the application has answered the last message so soon.
	replyTime = 20 * time.Microsecond
	// With [Settings].DelayedACK, up to maxUnasked short messages do not ask. Their ACK waits for ackDelay.
	maxUnasked = 3
	ackDelay   = 2 * time.Millisecond
	// The requester allows twice that, since timers are coarse.
	ackAllowance = 2 * ackDelay
)

// unasked is what the requester has sent since it last asked for an ACK.
type unasked struct {
	weight, messages int

	delayed  bool // the latest packet has left it to the peer when to acknowledge
	lastAsks bool // the latest packet asks, and has yet to leave
}

// plus returns u after one more packet.
func (u unasked) plus(weight int, endsMessage bool) unasked {
	if u.weight, u.lastAsks = u.weight+weight, false; endsMessage {
		u.messages++
	}
	return u
}

// asked notes that packet s will be answered, and so can be timed.
func (r *Requester) asked(s Seq) {
	r.unasked = unasked{lastAsks: s+1 == r.flight.next}
	r.flight.at(s).timed = true
}

// askForACK ends a turn by marking its last packet, since nothing may follow for a while.
func (r *Requester) askForACK(t *turn) {
	switch f := &r.flight; {
	case r.unasked.weight == 0:
	case r.canWaitForACK(t):
		r.unasked = unasked{delayed: true}
	case f.next > f.unacked && t.AskForACK():
		r.asked(f.next - 1)
	default:
		r.askAgain(t)
	}
}

// askAgain is for a last packet that left when the next one was begun, whose data then could not be
// read. The latest packet that can still be read goes again, and asks.
func (r *Requester) askAgain(t *turn) {
	for i := min(r.cursor+1, r.started); i > r.head; i-- {
		w := r.host.Request(i - 1)
		last := min(w.end, r.flight.next) - 1
		if w.Err != nil || last < w.first {
			continue
		}
		if w.Kind == ReadOrAtomic || r.put(t, w, last, last+1, true) {
			break
		}
		if w.Err == nil {
			return // the next turn will ask
		}
	}
	r.unasked.weight, r.unasked.messages = 0, 0
}

// canWaitForACK reports whether nothing hangs on the ACK for what has just been sent. The poster says
// that something does by making the last request Solicited.
func (r *Requester) canWaitForACK(t *turn) bool {
	return r.DelayedACK && r.probe.measured && r.Timeout > 8*ackAllowance &&
		r.cursor == r.posted && r.posted > r.head && r.posted-r.head <= maxUnasked &&
		r.flight.weight <= min(r.window(t)/2, path.ShortBytes) && !r.host.Request(r.posted-1).Solicited
}

// AwaitsDelayedACK reports whether an ACK is being delayed by agreement, at either end.
func (m *Machine) AwaitsDelayedACK() bool {
	a := &m.Responder.ack
	return m.Requester.unasked.delayed && m.Requester.flight.weight > 0 || a.owed && !a.asked
}

// A pendingACK is the acknowledgement to send once the replies before it are out.
type pendingACK struct {
	owed     bool
	asked    bool // the requester is waiting for it
	syndrome packet.Syndrome
	psn      packet.PSN
	due      time.Duration

	askedAt  time.Duration // when the latest ACK was asked for
	pingPong bool          // the application has been replying within replyTime
}

func (a *pendingACK) notePost(now time.Duration) { a.pingPong = now-a.askedAt < replyTime }

// deadline leaves out an ACK that is due, which can only be waiting for the replies before it.
func (a *pendingACK) deadline(now time.Duration) time.Duration {
	if a.owed && a.due > now {
		return a.due
	}
	return Never
}

// delay has the packets up to psn acknowledged, no later than those before them were to be.
func (a *pendingACK) delay(psn packet.PSN, asked bool, now time.Duration) {
	if !a.owed {
		a.owed, a.asked, a.due = true, false, now+ackDelay
	}
	if asked && !a.asked {
		a.asked, a.askedAt, a.due = true, now, min(a.due, now+replyTime)
		if !a.pingPong {
			a.due = now
		}
	}
	a.syndrome, a.psn = packet.ACK, psn
}

// owe has an ACK or a NAK sent without delay, in the place of any that is owed.
func (r *Responder) owe(syndrome packet.Syndrome, psn packet.PSN) {
	a := &r.ack
	a.owed, a.asked, a.syndrome, a.psn, a.due = true, true, syndrome, psn, r.now
	if !syndrome.IsACK() {
		r.forgetEarly() // the requester will send it all again, or fail
	}
}

// ACKIsDue reports whether to call PullACK. An ACK does not wait if it has company, which is other
// packets that are about to leave. One that was asked for also does not wait unless the caller is
// precise: able to keep to a deadline of some microseconds.
func (r *Responder) ACKIsDue(company, precise bool) bool {
	a := &r.ack
	switch {
	case !a.owed || r.replies.pending.Len() > 0:
		return false
	case r.now >= a.due:
		a.pingPong = a.pingPong && !a.asked
		return true
	}
	return company || r.stopped || a.asked && !precise
}

// PullACK adds the acknowledgement that is owed to a turn.
func (r *Responder) PullACK(granted *path.Turn) {
	var ranges []byte
	if r.gap.kept != nil {
		ranges = r.recovery.keptRanges(r)
	}
	if ranges != nil {
		r.ack.syndrome, r.ack.psn = packet.ACK, r.psn.Add(-1) // which the ranges count from
	}
	r.ack.owed = false
	r.putACK(&turn{Turn: granted}, r.ack.syndrome, r.ack.psn, ranges)
}

func (r *Responder) putACK(t *turn, syndrome packet.Syndrome, psn packet.PSN, ranges []byte) {
	p := t.compose(r.PeerQPN, packet.RCAcknowledge, psn)
	p.AETH.Syndrome, p.AETH.MSN = syndrome, r.msn
	switch copy(t.add(len(ranges)).First(), ranges); {
	case ranges != nil:
		selective.Extended.Set(t.Last())
	case syndrome.IsRNR():
		r.host.Count(verbs.RNRNAKsSent, 1)
	case !syndrome.IsACK():
		r.host.Count(verbs.NAKsSent, 1)
	}
}
