package qp

import (
	"time"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/internal/sched"
)

const (
	// cautiousPackets leaves enough behind a lost packet to draw a NAK.
	cautiousPackets = 3

	// Probes back off only as far as maxProbeGap, unless the path is slower still, so that
	// a connection resumes within half a second of an outage's end.
	maxProbeGap = 300 * time.Millisecond
)

// recovery is the requester's state for repairing loss. Retries go back to the
// oldest packet not acknowledged. Before the time-out that spends one, probes
// resend just that packet, whose answer tells where the responder stands.
type recovery struct {
	retriesLeft, rnrLeft int
	resent               uint64 // packets of this turn that were not new

	since     time.Duration // when the current wait for progress began
	leaving   bool          // since is a guess, until the packet that began the wait has left
	repairing bool          // more signs of the same gap are to be ignored
	rnrUntil  time.Duration

	// After an RNR NAK or a time-out, a full window would probably be wasted, at the
	// expense of the other queue pairs. So this one keeps under caution, which grows
	// with each ACK until it no longer matters and becomes 0.
	caution int

	patience     time.Duration // the path's: how long an answer may take before a probe
	probeFrom    time.Duration // the last probe, or since
	probes       int           // since the last progress
	probeDue     bool          // the next turn is to send one
	probing      bool          // one is unanswered
	smallTestDue bool          // see [requester.planSmallTest]

	// One packet at a time is timed, for the path's estimate of the round trip.
	timing    bool
	timed     seq
	timedFrom time.Duration
	lastRTT   time.Duration // which is above the path's if this queue pair's peer is slow
	ambiguous seq           // earlier packets may have been sent twice, so cannot be timed

	// doubt counts the probes since the last sample that may have been too early. A probe
	// spoils the sample, so on a path that is slower than the estimate there would never
	// be one unless the probes backed off (Karn's algorithm, section 3 of RFC 6298).
	doubt int
}

func (r *requester) refillRetries() { r.retriesLeft, r.rnrLeft = r.set.retries, r.set.rnrRetries }

func (r *requester) waitFrom(now time.Duration) { r.since, r.probeFrom = now, now }

// departed is told when the packets of the last step left. That can be long after the
// step began, if it waited for the application's memory.
func (r *requester) departed(at time.Duration) {
	if r.leaving {
		r.waitFrom(max(r.since, at))
		r.leaving = false
	}
}

// progressed is called when unacked has moved past packets of some weight.
func (r *requester) progressed(weight int) {
	r.refillRetries()
	r.waitFrom(r.now)
	if r.timing && r.unacked > r.timed {
		r.news.Timed, r.news.TimedFrom, r.news.RTT = true, r.timedFrom, max(0, r.arrival.Arrived-r.timedFrom)
		r.timing, r.doubt, r.lastRTT = false, 0, r.news.RTT
	} else if r.probing {
		r.doubt++
	}
	r.probes, r.probeDue, r.probing, r.smallTestDue = 0, false, false, false
	r.repairing, r.rnrUntil = false, 0
	if r.caution > 0 {
		r.caution += weight
	}
	if r.caution >= r.slot.Engine.MaxInFlight {
		r.caution = 0
	}
}

// deadlines returns when a retry and a probe are due.
func (r *requester) deadlines() (timeout, probe time.Duration) {
	if r.unacked == r.next || r.set.timeout == 0 {
		return sched.Never, sched.Never
	}
	timeout = r.since + min(r.set.timeout, sched.Never/2)
	patience := min(max(r.patience, r.lastRTT+r.lastRTT/2)<<min(r.doubt, 10), time.Hour)
	probe = r.probeFrom + min(patience<<min(r.probes, 20), max(patience, maxProbeGap))
	return timeout, probe
}

// deadline returns when the requester next needs a step.
func (r *requester) deadline() time.Duration {
	if r.now < r.rnrUntil {
		return r.rnrUntil
	}
	timeout, probe := r.deadlines()
	return min(timeout, probe)
}

// expire acts on the deadlines that have passed.
func (r *requester) expire() {
	switch timeout, probe := r.deadlines(); {
	case r.now >= timeout:
		r.timeOut()
	case r.now >= probe:
		r.probes++
		r.probeFrom, r.probeDue = r.now, true
	}
}

func (r *requester) timeOut() {
	r.slot.Count(func(c *engine.Counters) { c.Timeouts++ })
	r.news.TimedOut = true
	if r.spendRetry() {
		r.repairing = false
		r.beCautious()
		r.rewind()
		r.planSmallTest()
	}
}

// sendProbes begins a turn with the packets that ask where the peer stands. They do not
// count in the window.
func (r *requester) sendProbes(t *turn) {
	if r.smallTestDue {
		r.sendSmallTest(t)
	}
	if !r.probeDue {
		return
	}
	w, end := r.sq.at(r.head), r.unacked+1
	if w.class == classFetch {
		end = r.pieceEnd(r.unacked)
	}
	if r.putRequest(t, w, r.unacked, end, true) {
		r.probing, r.timing, r.ambiguous = true, false, r.high
		r.slot.Count(func(c *engine.Counters) { c.Probes++; c.Retransmitted++ })
	}
	r.probeDue = r.declined
}

// repairGap answers a sign from the peer that packet unacked, or its response, was
// lost. One gap is repaired once.
func (r *requester) repairGap() {
	// A resend that still waits for the path's window has been paid for already.
	paid := r.next == r.unacked
	if !r.repairing && (paid || r.spendRetry()) {
		r.resendAfterLoss()
		// What follows a gap is discarded, so an answer will be to the second copy.
		r.ambiguous, r.doubt = r.unacked, 0
	}
}

func (r *requester) resendAfterLoss() {
	r.news.Lost, r.repairing = true, true
	r.rewind()
}

// spendRetry takes one from the budget, or fails the queue pair.
func (r *requester) spendRetry() bool {
	if r.retriesLeft == 0 {
		r.failHead(&Error{Status: RetryExceeded, Cause: r.explainSilence()})
		return false
	}
	r.retriesLeft--
	return true
}

// rewind has everything from unacked sent again.
func (r *requester) rewind() {
	r.cursor, r.next, r.inFlight = r.head, r.unacked, 0
	r.probeDue, r.probing, r.timing, r.ambiguous = false, false, false, r.high
}

func (r *requester) beCautious() { r.caution = cautiousPackets * path.Weight(r.set.mtu) }

// receiverNotReady waits out an RNR NAK for packet unacked. Meanwhile the queue pair
// holds none of the path's window.
func (r *requester) receiverNotReady(delay time.Duration) {
	if r.now < r.rnrUntil {
		return
	}
	r.slot.Count(func(c *engine.Counters) { c.RNRWaits++ })
	switch r.rnrLeft {
	case 0:
		r.failHead(failure(RNRRetryExceeded, "no receive was posted at the peer: it sent %d RNR NAKs in a row for PSN %v",
			r.set.rnrRetries+1, r.psnOf(r.unacked)))
		return
	case RNRForever:
	default:
		r.rnrLeft--
	}
	// The peer is alive, so the retries start over. rxe follows this NAK with a
	// sequence NAK, which repairing keeps from counting.
	r.retriesLeft, r.probes, r.repairing, r.rnrUntil = r.set.retries, 0, true, r.now+delay
	r.beCautious()
	r.rewind()
}
