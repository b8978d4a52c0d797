package qp

import (
	"time"

	"github.com/goroce/roce/internal/engine"
)

const (
	// minProbe keeps a peer that is merely being scheduled from drawing probes.
	minProbe = time.Millisecond

	// firstProbe stands in until a round trip has been measured.
	firstProbe = 4 * time.Millisecond

	// minStall is how long a silent peer's queue pair may keep its part of a budget
	// that other queue pairs share.
	minStall = 50 * time.Millisecond
)

// recovery is the requester's state for repairing loss. Retries go back to the
// oldest packet not acknowledged. Before the time-out that spends one, probes
// resend just that packet, whose answer tells where the responder stands.
type recovery struct {
	retriesLeft, rnrLeft int

	since     time.Duration // when the current wait for progress began
	probeFrom time.Duration
	probes    int  // since the last progress
	probing   bool // a probe is unanswered
	repairing bool // more signs of the same gap are to be ignored
	rnrUntil  time.Duration

	rtt       rtt
	ambiguous seq // earlier packets may have been sent twice, so cannot be timed
}

func (r *recovery) refill(s *settings) { r.retriesLeft, r.rnrLeft = s.retries, s.rnrRetries }

func (r *recovery) waitFrom(now time.Duration) { r.since, r.probeFrom = now, now }

// progressed is called when unacked has moved.
func (m *machine) progressed() {
	r := &m.req
	r.refill(&m.set)
	r.waitFrom(m.now)
	if r.rtt.timing && r.unacked > r.rtt.packet {
		r.rtt.finish(m.now)
	} else if r.probing {
		r.rtt.doubt++
	}
	r.probes, r.probing, r.repairing, r.rnrUntil = 0, false, false, 0
}

// deadlines returns when a retry, a probe, and giving back the budget are due.
func (m *machine) deadlines() (timeout, probe, stall time.Duration) {
	r := &m.req
	timeout, probe, stall = never, never, never
	if r.unacked == r.next {
		return timeout, probe, stall
	}
	interval := r.rtt.probeInterval()
	if r.inFlight > r.forgiven {
		stall = r.since + max(minStall, 4*interval)
	}
	if m.set.timeout > 0 {
		timeout = r.since + min(m.set.timeout, never/2)
		probe = r.probeFrom + interval<<min(r.probes, 20)
	}
	return timeout, probe, stall
}

// deadline returns when the machine next needs a step.
func (m *machine) deadline() time.Duration {
	if m.now < m.req.rnrUntil {
		return m.req.rnrUntil
	}
	timeout, probe, stall := m.deadlines()
	return min(timeout, probe, stall)
}

// expire acts on the deadlines that have passed.
func (m *machine) expire() {
	r := &m.req
	timeout, probe, stall := m.deadlines()
	if m.now >= stall {
		r.forgiven = r.inFlight
	}
	switch {
	case m.now >= timeout:
		m.port.Count(func(c *engine.Counters) { c.Timeouts++ })
		r.share.TimedOut()
		if m.spendRetry() {
			r.window.collapse()
			r.repairing = false
			m.rewind()
			m.testSmallPacket()
		}
	case m.now >= probe:
		r.probes++
		m.probe()
		m.retire()
	}
}

// probe resends the oldest packet, and asks for an answer.
func (m *machine) probe() {
	r := &m.req
	w, end := m.sq.at(r.head), r.unacked+1
	if w.class == classFetch {
		end = r.pieceEnd(r.unacked)
	}
	r.probeFrom, r.probing = m.now, true
	r.rtt.timing, r.ambiguous = false, r.high
	if w.err == nil && m.putRequest(w, r.unacked, end, true) {
		m.port.Count(func(c *engine.Counters) { c.Probes++; c.Retransmitted++ })
	}
}

// repair answers a sign from the peer that packet unacked, or its response, was
// lost. One gap is repaired once.
func (m *machine) repair() {
	if !m.req.repairing && m.spendRetry() {
		m.lost()
		// What follows a gap is discarded, so an answer will be to the second copy.
		m.req.ambiguous, m.req.rtt.doubt = m.req.unacked, 0
	}
}

func (m *machine) lost() {
	m.req.window.lose()
	m.req.repairing = true
	m.rewind()
}

// spendRetry takes one from the budget, or fails the queue pair.
func (m *machine) spendRetry() bool {
	if m.req.retriesLeft == 0 {
		m.failHead(&Error{Status: RetryExceeded, Cause: m.explainSilence()})
		return false
	}
	m.req.retriesLeft--
	return true
}

// rewind has everything from unacked sent again.
func (m *machine) rewind() {
	r := &m.req
	r.cursor, r.next, r.inFlight, r.forgiven = r.head, r.unacked, 0, 0
	r.probing, r.rtt.timing, r.ambiguous = false, false, r.high
}

// receiverNotReady waits out an RNR NAK for packet unacked.
func (m *machine) receiverNotReady(delay time.Duration) {
	r := &m.req
	if m.now < r.rnrUntil {
		return
	}
	m.port.Count(func(c *engine.Counters) { c.RNRWaits++ })
	switch r.rnrLeft {
	case 0:
		m.failHead(failure(RNRRetryExceeded, "no receive was posted at the peer: it sent %d RNR NAKs in a row for PSN %v",
			m.set.rnrRetries+1, m.psnOf(r.unacked)))
		return
	case RNRForever:
	default:
		r.rnrLeft--
	}
	// The peer is alive, so the retries start over. rxe follows this NAK with a
	// sequence NAK, which repairing keeps from counting.
	r.retriesLeft, r.probes, r.repairing, r.rnrUntil = m.set.retries, 0, true, m.now+delay
	r.window.pause()
	m.rewind()
}

// An rtt estimates the round-trip time from one packet at a time (RFC 6298).
type rtt struct {
	smoothed, variation time.Duration
	least               time.Duration
	measured            bool

	// doubt counts the probes since the last sample that may have been too early.
	// A probe spoils the sample, so on a path that is slower than the estimate
	// there would never be one unless the probes backed off (Karn's algorithm).
	doubt int

	timing bool
	packet seq
	sentAt time.Duration
}

func (t *rtt) start(s seq, now time.Duration) { t.timing, t.packet, t.sentAt = true, s, now }

func (t *rtt) finish(now time.Duration) {
	sample := now - t.sentAt
	if t.timing, t.doubt = false, 0; !t.measured {
		t.smoothed, t.variation, t.least, t.measured = sample, sample/2, sample, true
		return
	}
	t.least = min(t.least, sample)
	t.variation += ((t.smoothed - sample).Abs() - t.variation) / 4
	t.smoothed += (sample - t.smoothed) / 8
}

// queued reports whether packets are waiting somewhere on the way.
func (t *rtt) queued() bool { return t.smoothed > t.least+t.least/8 }

func (t *rtt) probeInterval() time.Duration {
	interval := firstProbe
	if t.measured {
		interval = max(minProbe, t.smoothed+max(t.smoothed, 4*t.variation))
	}
	return interval << min(t.doubt, 10)
}
