package qp

import (
	"time"

	"github.com/goroce/roce/internal/cm"
	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/internal/sched"
	"github.com/goroce/roce/internal/selective"
	"github.com/goroce/roce/internal/verbs"
)

const (
	// cautiousPackets leaves enough behind a lost packet to draw a NAK.
	cautiousPackets = 3

	// Probes back off only as far as maxProbeGap, unless the path is slower still, so that
	// a connection resumes within half a second of an outage's end.
	maxProbeGap = 300 * time.Millisecond

	// A queue pair that has lost packets within lossMemory probes with up to maxProbeCopies.
	lossMemory     = time.Second
	maxProbeCopies = 16

	// maxDoubt lets patience grow from a millisecond to a second without a measurement.
	maxDoubt = 10

	// The gaps between the first probes grow with the wait. So by chance, few first answers follow
	// a probe within this part of the whole wait.
	promptShare = 16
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
	starved   starvation

	// After an RNR NAK or a time-out, a full window would probably be wasted, at the
	// expense of the other queue pairs. So this one keeps under caution, which grows
	// with each ACK until it no longer matters and becomes 0.
	caution int

	timing       path.Timing
	probeFrom    time.Duration // the last probe, or since
	probes       int           // since the last progress
	probeDue     bool          // the next turn is to send one
	probing      bool          // one is unanswered
	probedAt     time.Duration // when that was sent
	probeWeight  int
	lossyUntil   time.Duration
	probeSerial  serial // the latest transmission before that
	smallTestDue bool   // see [requester.planSmallTest]
	echoes       seq    // packets that were sent or asked for twice, and so may be answered twice
	echoed       seq    // stale responses, apart from those while the peer was not ready

	beganAt     time.Duration // when this queue pair sent its first packet
	answered    bool          // it has had a response since
	firstWait   time.Duration // how long that took
	firstFlight seq           // the end of what it had sent by then
	measured    bool          // it has timed a packet
	lastRTT     time.Duration // which is above the path's if this queue pair's peer is slow
	ambiguous   seq           // earlier packets may have been sent twice, so cannot be timed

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

// noteFirstAnswer guesses the round trip. On a long path the first packet is repeated before
// it is answered, so that it gives no sample, and without a guess the next ones would fare
// the same. The guess is the time since the first packet, unless the answer has come so soon
// after a probe that the earlier copies were probably lost. If they were not, their answers
// follow, and [requester.noteEcho] corrects the guess.
func (r *requester) noteFirstAnswer() {
	r.answered, r.firstWait, r.firstFlight = true, r.now-r.beganAt, r.high
	r.lastRTT = r.firstWait
	if sinceProbe := r.now - r.probedAt; r.probing && sinceProbe < r.firstWait/promptShare {
		r.lastRTT = sinceProbe
	}
}

// progressed is called when unacked has moved.
func (r *requester) progressed() {
	r.refillRetries()
	r.waitFrom(r.now)
	if r.probing {
		r.weighProbe()
		r.news.Probed += min(r.probes, 2) * r.probeWeight
	}
	r.probes, r.probeDue, r.probing, r.smallTestDue = 0, false, false, false
	r.repairing, r.rnrUntil = false, 0
	r.endStarvation()
}

// weighProbe takes progress that follows a probe. If the probe has waited for long, and the
// answer comes a round trip after it, that is hardly a late answer to the original.
func (r *requester) weighProbe() {
	took := r.now - r.probedAt
	switch timely := took >= r.timing.LeastRTT && took <= r.timing.Patience; {
	case !r.measured && r.unacked <= r.firstFlight: // whose probes are expected to be early
	case r.measured && timely && r.doubt > 0:
		r.doubt--
	default:
		r.doubt = min(r.doubt+1, maxDoubt)
	}
}

// relaxCaution is called when a packet of some weight has arrived.
func (r *requester) relaxCaution(weight int) {
	if r.caution > 0 {
		r.caution += weight
	}
	if r.caution >= r.slot.Engine.MaxInFlight {
		r.caution = 0
	}
}

// noteEcho takes a stale response. While the copies that we sent or asked for fill a slow
// path, the response that we wait for is behind them, and trying again would only add more.
func (r *requester) noteEcho() {
	if r.rnrUntil == 0 {
		r.echoed++
	}
	if r.echoes == 0 {
		return
	}
	r.echoes--
	if !r.measured && r.lastRTT < r.firstWait {
		// A probe that the wrong guess has set off was too early to tell anything.
		r.lastRTT, r.probing = r.firstWait, false
	}
	r.probeFrom = r.now
	if r.set.given&fieldTimeout == 0 {
		r.since = r.now
	}
}

// deadlines returns when a retry and a probe are due.
func (r *requester) deadlines() (timeout, probe time.Duration) {
	if r.unacked == r.next || r.set.timeout == 0 {
		return sched.Never, sched.Never
	}
	own := r.lastRTT + r.lastRTT/2
	if !r.measured && r.unacked < r.firstFlight {
		own /= 8 // those packets have had a whole round trip already
	}
	measured := min(max(r.timing.Patience, own), time.Hour)
	patience := min(measured<<r.doubt, time.Hour)
	gap := func(doublings int) time.Duration {
		return min(patience<<min(doublings, 10), max(patience, maxProbeGap))
	}
	// The gap doubles only with every second probe, since whatever took a packet is likely to take
	// the first few probes too. A path that was never timed may be slow, and must not fill with them.
	if r.measured {
		probe = r.probeFrom + r.allowance() + gap(r.probes/2)
	} else {
		probe = r.probeFrom + r.scatter(gap(max(r.probes/2, r.probes-3)))
	}
	switch timeout = r.set.timeout; {
	case r.set.given&fieldTimeout != 0:
	case r.measured:
		timeout = max(timeout, 2*measured)
	default:
		timeout = max(timeout, 2*patience)
	}
	return r.since + min(timeout, sched.Never/2), probe
}

// scatter lengthens the wait for a probe by up to a quarter. Senders that have begun
// together and swamped a queue would otherwise probe together, and swamp it again each time.
func (r *requester) scatter(wait time.Duration) time.Duration {
	const mixer = 0x9E3779B1 // the golden ratio, which spreads consecutive numbers evenly
	draw := uint32(r.psnOf(r.unacked+seq(r.probes))) * mixer >> 24
	return wait + wait/1024*time.Duration(draw)
}

// deadline returns when the requester next needs a step.
func (r *requester) deadline() time.Duration {
	if r.now < r.rnrUntil {
		return r.rnrUntil
	}
	timeout, probe := r.deadlines()
	return min(timeout, probe, r.verdictDue())
}

// expire acts on the deadlines that have passed.
func (r *requester) expire() {
	if r.unacked == r.next {
		return
	}
	r.findLost()
	switch timeout, probe := r.deadlines(); {
	case r.now >= timeout:
		r.timeOut()
	case r.now >= probe:
		r.probes++
		r.probeFrom, r.probeDue = r.now, true
	}
}

func (r *requester) timeOut() {
	r.slot.Count(verbs.Timeouts, 1)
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
	if w.class == classFetch && !r.selective {
		end = r.pieceEnd(r.unacked)
	}
	for range r.probeCopies(w) {
		if !r.putRequest(t, w, r.unacked, end, true) {
			break
		}
		r.probing, r.probeSerial, r.ambiguous = true, r.serial, r.high
		r.probedAt, r.probeWeight = r.now, int(w.weight)
		r.echoes = min(r.echoes+end-r.unacked, selective.MaxSpan)
		r.slot.Count(verbs.Probes, 1)
		r.slot.Count(verbs.Retransmitted, 1)
	}
	r.probeDue = r.declined
}

// probeCopies returns how often to send a probe, which is a packet of w. A burst of loss that
// has silenced a whole window is likely to take the next few packets too, and trying them one
// at a time would leave a fast path idle for hundreds of round trips. On a path that loses
// nothing, a silence is more likely a peer that has paused, whose socket is full enough.
func (r *requester) probeCopies(w *sendWQE) int {
	if r.now >= r.lossyUntil {
		return 1
	}
	return max(1, min(r.inFlight/int(w.weight)/4, maxProbeCopies))
}

// probeAnswered is called when the peer has shown that it has nothing between the probe
// and the gap that follows, though the probe was sent after all of that.
func (r *requester) probeAnswered() {
	switch {
	case r.unacked == r.next:
	case r.probeSerial.before(r.at(r.unacked).serial): // the oldest packet has been sent since the probe
	case !r.repeatsSelectively():
		if !r.measured {
			r.news.Vanished = r.inFlight
			// An earlier probe may have drawn this answer. So the sample may be too short, as
			// that of a short packet is, and the first proper one replaces it.
			r.timePacket(r.probedAt, false)
		}
		r.resendAfterLoss()
	case r.newest.before(r.probeSerial + 1):
		r.newest = r.probeSerial + 1
		r.unparkUpToGap()
	}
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
	r.news.Lost += path.Weight(r.set.mtu) // of the rest, nothing is known
	r.news.Rewound, r.repairing = true, true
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
	r.echoes = min(r.echoes+r.next-r.unacked, selective.MaxSpan)
	r.cursor, r.next = r.head, r.unacked
	r.probeDue, r.probing, r.ambiguous = false, false, r.high
	r.clearFlight()
}

func (r *requester) beCautious() { r.caution = cautiousPackets * path.Weight(r.set.mtu) }

// receiverNotReady waits out an RNR NAK for packet unacked. Meanwhile the queue pair
// holds none of the path's window.
func (r *requester) receiverNotReady(delay time.Duration) {
	if r.isClosedToo(delay) {
		r.fail(cm.ErrClosedByPeer)
		return
	}
	if r.now < r.rnrUntil {
		return
	}
	r.slot.Count(verbs.RNRWaits, 1)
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
	r.retriesLeft, r.probes, r.repairing, r.rnrUntil = r.set.retries, 0, true, r.now+r.pauseFor(delay)
	r.beCautious()
	r.rewind()
}
