package protocol

import (
	"time"

	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/internal/selective"
	"github.com/goroce/roce/internal/verbs"
	"github.com/goroce/roce/packet"
)

// This file is the requester's probes, which are like the tail loss probes of RFC 8985. They spend no
// retry, and do not count in the window.

const (
	// Probes back off only as far as maxProbeGap, unless the path is slower still, so that a
	// connection resumes within half a second of an outage's end.
	maxProbeGap = 300 * time.Millisecond
	// A queue pair that has lost packets within lossMemory probes with up to maxProbeCopies.
	lossMemory     = time.Second
	maxProbeCopies = 16
	// maxBackoff lets the wait grow from a millisecond to a second without a measurement.
	maxBackoff = 10
	// The gaps between the first probes grow with the wait. So by chance, few first answers follow
	// a probe within this part of the whole wait.
	promptShare = 16
)

// probe decides when the requester probes.
type probe struct {
	from  time.Duration // the last probe, or the start of the wait for progress
	count int           // since the last progress
	due   bool          // the next turn is to send one

	open   bool // one is unanswered, and these describe it
	sentAt time.Duration
	weight int
	after  serial // the latest transmission before it

	lossyUntil time.Duration
	echoes     Seq // packets that were sent or asked for twice, and so may be answered twice
	echoed     Seq // stale responses, apart from those while the peer was not ready

	beganAt     time.Duration // when this queue pair sent its first packet
	answered    bool          // it has had a response since
	firstWait   time.Duration // how long that took
	firstFlight Seq           // the end of what it had sent by then
	measured    bool          // it has timed a packet
	lastRTT     time.Duration // which is above the path's if this queue pair's peer is slow
	ambiguous   Seq           // earlier packets may have been sent twice, so cannot be timed
	// backoff counts the probes since the last sample that may have been too early. A probe spoils
	// the sample, so on a path that is slower than the estimate there would never be one unless the
	// probes backed off (Karn's algorithm, section 3 of RFC 6298).
	backoff int
}

// wait returns how long to wait for the next probe, and after how long an answer is overdue.
func (p *probe) wait(unacked Seq, psn packet.PSN, path path.Timing) (wait, overdue time.Duration) {
	own := p.lastRTT + p.lastRTT/2
	if !p.measured && unacked < p.firstFlight {
		own /= 8 // those packets have had a whole round trip already
	}
	overdue = min(max(path.ProbeTimeout, own), time.Hour)
	first := min(overdue<<p.backoff, time.Hour)
	gap := func(doublings int) time.Duration { return min(first<<min(doublings, 10), max(first, maxProbeGap)) }
	// The gap doubles only with every second probe, since whatever took a packet is likely to take
	// the first few probes too. A path that was never timed may be slow, and must not fill with them.
	if p.measured {
		return gap(p.count / 2), overdue
	}
	// Senders that have begun together and swamped a queue must not probe together, and swamp it again.
	const mixer = 0x9E3779B1 // the golden ratio, which spreads consecutive numbers evenly
	wait = gap(max(p.count/2, p.count-3))
	return wait + wait/1024*time.Duration(uint32(psn.Add(p.count))*mixer>>24), first
}

// noteAnswer takes a response, and reports whether it is the first. That gives a guess of the round
// trip. On a long path the first packet is repeated before it is answered, so that it gives no
// sample, and without a guess the next ones would fare the same. The guess is the time since the
// first packet, unless the answer has come so soon after a probe that the earlier copies were
// probably lost. If they were not, their answers follow, and noteEcho corrects the guess.
func (p *probe) noteAnswer(now time.Duration, high Seq) (first bool) {
	if p.answered {
		return false
	}
	p.answered, p.firstWait, p.firstFlight = true, now-p.beganAt, high
	p.lastRTT = p.firstWait
	if sinceProbe := now - p.sentAt; p.open && sinceProbe < p.firstWait/promptShare {
		p.lastRTT = sinceProbe
	}
	return true
}

// noteCopies takes the news that n packets before high were sent or asked for again.
func (p *probe) noteCopies(n, high Seq) {
	p.echoes, p.ambiguous = min(p.echoes+n, selective.MaxSpan), high
}

// canTime reports whether an answer that came at some time is sure to be to the transmission sent of
// packet s.
func (p *probe) canTime(sent *sentPacket, s Seq, at, leastRTT time.Duration) bool {
	return (sent.timed || sent.response && !sent.again && !p.measured) && s >= p.ambiguous &&
		(!sent.second || p.measured && at-sent.sentAt >= leastRTT)
}

// end takes progress, and returns the weight of the packets that probes have repaired. If a probe has
// waited for long, and the answer comes a round trip after it, that is hardly a late answer to the
// original.
func (p *probe) end(now time.Duration, unacked Seq, path path.Timing) (repaired int) {
	if p.open {
		took := now - p.sentAt
		switch timely := took >= path.LeastRTT && took <= path.ProbeTimeout; {
		case !p.measured && unacked <= p.firstFlight: // whose probes are expected to be early
		case p.measured && timely && p.backoff > 0:
			p.backoff--
		default:
			p.backoff = min(p.backoff+1, maxBackoff)
		}
		repaired = min(p.count, 2) * p.weight
	}
	p.count, p.due, p.open = 0, false, false
	return repaired
}

// timePacket takes the response in hand as the answer to a packet that left at sentAt.
func (r *Requester) timePacket(sentAt time.Duration, full bool) {
	news := &r.flight.news
	news.Timed, news.TimedFull, news.TimedFrom, news.Sample = true, full, sentAt, max(0, r.arrived-sentAt)
	r.probe.measured, r.probe.backoff, r.probe.lastRTT = true, 0, news.Sample
}

// noteEcho takes a stale response. While the copies that we sent or asked for fill a slow path, the
// response that we wait for is behind them, and trying again would only add more.
func (r *Requester) noteEcho() {
	p := &r.probe
	if r.rnr.until == 0 {
		p.echoed++
	}
	if p.echoes == 0 {
		return
	}
	p.echoes--
	if !p.measured && p.lastRTT < p.firstWait {
		// A probe that the wrong guess has set off was too early to tell anything.
		p.lastRTT, p.open = p.firstWait, false
	}
	if p.from = r.now; !r.FixedTimeout {
		r.retry.since = r.now
	}
}

// sendProbes begins a turn with the packets that ask where the peer stands.
func (r *Requester) sendProbes(t *turn) {
	if r.evidence.testDue {
		r.sendSizeTest(t)
	}
	p, f := &r.probe, &r.flight
	if !p.due {
		return
	}
	w, end := r.host.Request(r.head), f.unacked+1
	if w.Kind == ReadOrAtomic {
		end = r.recovery.rereadEnd(r, f.unacked, 1)
	}
	// A burst of loss that has silenced a whole window is likely to take the next few packets too,
	// and trying them one at a time would leave a fast path idle for hundreds of round trips. On a path
	// that loses nothing, a silence is more likely a peer that has paused, whose socket is full enough.
	copies := 1
	if r.now < p.lossyUntil {
		copies = max(1, min(f.weight/int(w.weight)/4, maxProbeCopies))
	}
	for ; copies > 0 && r.put(t, w, f.unacked, end, true); copies-- {
		p.open, p.sentAt, p.weight, p.after = true, r.now, int(w.weight), f.serial
		p.noteCopies(end-f.unacked, f.high)
		r.host.Count(verbs.Probes, 1)
		r.host.Count(verbs.Retransmitted, 1)
	}
	p.due = copies > 0 && w.Err == nil
}

// probeAnswered takes a response to the packet that was probed for.
func (r *Requester) probeAnswered(response packet.Opcode) {
	// The answer says nothing of a packet that has been sent since the probe.
	if f := &r.flight; f.unacked < f.next && !r.probe.after.before(f.at(f.unacked).serial) {
		r.recovery.probeAnswered(r, response)
	}
}
