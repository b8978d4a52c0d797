package qp

import (
	"time"

	"github.com/goroce/roce/internal/path"
)

// This file is the delayed acknowledgement of a trunk's quick lane, whose two ends have agreed on
// it. A short message there does not ask for an ACK, and gets one with the next message the other
// way, as in TCP. That halves the packets of requests and replies.

const (
	// ackDelay is how long the responder waits for such a message.
	ackDelay = 2 * time.Millisecond

	// The requester allows twice that, since timers are coarse.
	ackAllowance = 2 * ackDelay

	maxUnhurried = 3 // messages
)

// canWaitForACK reports whether nothing hangs on the ACK for what has just been sent. The poster
// says that something does by making the last request Solicited.
func (r *requester) canWaitForACK(t *turn) bool {
	return r.leisurely && r.measured && r.resent == 0 && r.set.timeout > 8*ackAllowance &&
		r.cursor == r.posted && r.posted > r.head && r.posted-r.head <= maxUnhurried &&
		r.inFlight <= min(r.window(t)/2, path.ShortBytes) && r.sq.at(r.posted-1).flags&Solicited == 0
}

// allowance returns how much longer than a round trip the next ACK may take.
func (r *requester) allowance() time.Duration {
	if r.unhurried {
		return ackAllowance
	}
	return 0
}

// ackDue returns until when the ACK that is owed can wait for company, or 0 if it cannot.
func (r *responder) ackDue() time.Duration {
	if r.owed.any && r.owed.due > r.now && r.canDelayACK() {
		return r.owed.due
	}
	return 0
}
