package protocol

import (
	"time"

	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/internal/verbs"
)

// This file is what the requester does about silence. After about two round trips it probes: it
// sends the oldest packet again, whose answer tells where the responder stands (probe.go). After
// the time-out it spends a retry, and sends everything again. When the retries have run out, it fails.

// restartPackets is the window after a time-out or an RNR NAK. It leaves enough behind a lost
// packet to draw a NAK.
const restartPackets = 3

// retry is the requester's time-out, and its count of retries.
type retry struct {
	spent     int           // since the last progress
	excused   int           // those that were not counted
	since     time.Duration // when the current wait for progress began
	leaving   bool          // since is a guess, until the packet that began the wait has left
	repairing bool          // more signs of the same gap are to be ignored
}

func (r *Requester) restartTimers() { r.retry.since, r.probe.from = r.now, r.now }

// sent is [Machine.Sent].
func (r *Requester) sent(now time.Duration) {
	if r.retry.leaving {
		r.retry.since, r.probe.from, r.retry.leaving = now, now, false
	}
	if f := &r.flight; r.unasked.lastAsks && f.next > f.unacked {
		f.at(f.next - 1).sentAt = now
	}
	r.unasked.lastAsks = false
}

// progressed is called when the oldest packet has been acknowledged.
func (r *Requester) progressed() {
	if repaired := r.probe.end(r.now, r.retry.since, r.Timing); repaired > 0 {
		r.flight.noteLoss(repaired, r.retry.since)
	}
	r.retry, r.rnr, r.evidence.testDue = retry{}, rnrWait{}, false
	r.restartTimers()
}

// deadlines returns when a retry and a probe are due.
func (r *Requester) deadlines() (timeout, probe time.Duration) {
	f := &r.flight
	if f.unacked == f.next || r.Timeout == 0 {
		return Never, Never
	}
	wait := r.probe.wait(r.psnOf(f.unacked), r.Timing)
	if r.unasked.delayed {
		wait += ackAllowance
	}
	if timeout = r.Timeout; !r.FixedTimeout {
		timeout = max(timeout, 2*r.probe.overdue(r.Timing))
	}
	return r.retry.since + min(timeout, Never/2), r.probe.from + wait
}

// oldestSuspect is the flight's. On a path that has never been timed the reordering window is
// generous, since a packet that is sent again gives no sample.
func (r *Requester) oldestSuspect() (Seq, time.Duration) {
	if r.Timing.LeastRTT == 0 && !r.probe.measured {
		return r.flight.oldestSuspect(r.probe.backoff)
	}
	return r.flight.oldestSuspect(r.recovery.reorderingWindow(r.Timing))
}

func (r *Requester) deadline() time.Duration {
	if r.rnr.holds(r.now) {
		return r.rnr.until
	}
	timeout, probe := r.deadlines()
	_, loss := r.oldestSuspect()
	return min(timeout, probe, loss)
}

func (r *Requester) expire() {
	f := &r.flight
	if f.unacked == f.next {
		return
	}
	f.findOvertaken(r.now)
	for s, due := r.oldestSuspect(); r.now >= due; s, due = r.oldestSuspect() {
		f.suspects.Drop(1)
		r.recovery.lose(r, s)
	}
	switch timeout, probe := r.deadlines(); {
	case r.now >= timeout:
		r.timeOut()
	case r.now >= probe:
		r.probe.count++
		r.probe.from, r.probe.due = r.now, true
	}
}

// Silence returns how long the requester has waited for progress, if it is about to probe for at
// least the second time; otherwise 0.
func (r *Requester) Silence() time.Duration {
	if r.probe.due && r.probe.count > 1 {
		return r.now - r.retry.since
	}
	return 0
}

func (r *Requester) timeOut() {
	r.host.Count(verbs.Timeouts, 1)
	r.flight.news.TimedOut = true
	// A fixed time-out may be shorter than the wait for the first probe, which would then never end.
	r.probe.count = max(r.probe.count, 1)
	if r.spendRetry() {
		// Before the last retry, a short packet tells a dead peer from a path that loses large ones.
		r.evidence.testDue = r.retry.spent == r.Retries && r.stuckSize() > max(r.evidence.largest, surelyFits)
		r.retry.repairing = r.evidence.testDue // the answer may be a NAK
		r.restart()
	}
}

// excusesPerRetry is how many time-outs go uncounted for each retry, while other packets get through.
// After a link has slowed down, its queue can hold a packet or its answer for many seconds.
const excusesPerRetry = 3

// spendRetry takes one from the budget, or fails the queue pair.
func (r *Requester) spendRetry() bool {
	if r.MovedAt > max(0, r.now-r.Timeout/2) && r.retry.excused < excusesPerRetry*r.Retries {
		r.retry.excused++
		return true
	}
	if r.retry.spent >= r.Retries {
		r.Fail(&Error{RetryExceeded, r.explainSilence()})
		return false
	}
	r.retry.spent++
	return true
}

// rewind has everything from the oldest packet sent again.
func (r *Requester) rewind() {
	f := &r.flight
	r.probe.noteCopies(f.next-f.unacked, f.high)
	r.cursor, f.next = r.head, f.unacked
	r.probe.due, r.probe.open = false, false
	r.clearFlight()
}

// restart is rewind, from a small window.
func (r *Requester) restart() {
	r.flight.limit = restartPackets * path.Weight(r.MTU)
	r.rewind()
}
