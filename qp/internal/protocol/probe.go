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
	// Without a sample, the wait for the first probe grows up to maxBackoff.
	maxBackoff = time.Second
	// The gaps between the first probes grow with the wait. So by chance, few first answers follow
	// a probe within this part of the whole wait.
	promptShare = 16
	// An echo counts as at most so many probe time-outs late, since the network may have made that copy.
	mostOverdue = 8
)

// probe decides when the requester probes.
type probe struct {
	from  time.Duration // the last probe, or the start of the wait for progress
	count int           // since the last progress
	due   bool          // the next turn is to send one

	open   bool // one is unanswered, and these describe it
	sentAt time.Duration
	weight int
	lone   bool   // too little was in flight for anything else to show a loss
	after  serial // the latest transmission before it

	lossyUntil time.Duration
	movedAt    time.Duration // the latest progress, or 0
	echoes     Seq           // packets that were sent or asked for twice, and so may be answered twice
	echoed     Seq           // stale responses, apart from those while the peer was not ready

	beganAt   time.Duration // when this queue pair sent its first packet
	answered  bool          // it has had a response since
	measured  bool          // it has timed a packet
	ambiguous Seq           // earlier packets may have been sent twice, so cannot be timed

	// backoff is how long this queue pair waits at least, whatever the path's estimate. It covers the
	// latest sample, since the peer may be slower with this queue pair than with others. And a probe
	// spoils the sample, so on a path that is slower than the estimate there would never be one unless
	// the wait grew (Karn's algorithm, section 3 of RFC 6298).
	backoff time.Duration
	doubted time.Duration // what it would be, had the latest probe not seemed to repair a loss
}

// overdue returns how long to wait for an answer before the first probe.
func (p *probe) overdue(path path.Timing) time.Duration {
	return min(max(path.ProbeTimeout, p.backoff), time.Hour)
}

func (p *probe) backOff(path path.Timing) {
	p.backoff = max(p.backoff, min(2*p.overdue(path), maxBackoff))
}

// wait returns how long to wait for the next probe, which is for a PSN.
func (p *probe) wait(psn packet.PSN, path path.Timing) time.Duration {
	first := p.overdue(path)
	longest := max(path.ProbeTimeout, maxProbeGap)
	if p.count == 0 { // once a backoff has passed in silence, loss is likelier than delay
		longest = max(longest, first)
	}
	// The gap doubles only with every second probe, since whatever took a packet is likely to take
	// the first few probes too.
	wait := min(first<<min(p.count/2, 10), longest)
	if p.measured {
		return wait
	}
	// Senders that have begun together and swamped a queue must not probe together, and swamp it again.
	const mixer = 0x9E3779B1 // the golden ratio, which spreads consecutive numbers evenly
	return wait + wait/1024*time.Duration(uint32(psn.Add(p.count))*mixer>>24)
}

// end takes progress, and returns the weight of the packets that probes have repaired.
func (p *probe) end(now, since time.Duration, path path.Timing) (repaired int) {
	switch took := now - p.sentAt; {
	case !p.open:
	case p.measured && took >= path.LeastRTT && took <= path.ProbeTimeout: // which is hardly an answer to the original
		p.doubted, p.backoff = min(2*p.overdue(path), maxBackoff), p.backoff/2
		if p.lone {
			repaired = min(p.count, 2) * p.weight
		}
	case p.measured:
		p.backOff(path)
	case took >= (now-since)/promptShare:
		p.backoff = (now - since) * 3 / 2
	default: // the earlier probes were probably lost, but the path may be slow
		p.backoff, p.doubted = min((now-since)/4, maxProbeGap), (now-since)*3/2
	}
	p.count, p.due, p.open, p.movedAt = 0, false, false, now
	return repaired
}

// noteCopies takes the news that n packets before high were sent or asked for again.
func (p *probe) noteCopies(n, high Seq) {
	p.echoes, p.ambiguous = min(p.echoes+n, selective.MaxSpan), max(p.ambiguous, high)
}

// canTime reports whether an answer that came at some time is sure to be to the transmission sent of
// packet s. The first answer after a probe may be to that, whichever packets it covers.
func (p *probe) canTime(sent *sentPacket, s Seq, at, leastRTT time.Duration) bool {
	return (sent.timed || sent.response && !sent.again && !p.measured) && s >= p.ambiguous && !p.open &&
		(!sent.second && !sent.again || p.measured && at-sent.sentAt >= leastRTT)
}

// timePacket takes the response in hand as the answer to p.
func (r *Requester) timePacket(p *sentPacket) {
	news := &r.flight.news
	news.Timed, news.TimedFrom, news.Sample, news.Resent = true, p.sentAt, max(0, r.arrived-p.sentAt), p.again || p.second
	r.probe.measured, r.probe.backoff, r.probe.doubted = true, news.Sample*3/2, 0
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
	if p.echoes--; !p.measured { // a probe was needless, so one that is open was too early to tell anything
		p.open = false
	}
	// The copy left before the progress that has made its answer stale, so its round trip was longer than this.
	// The path must hear of that, or each of its queue pairs would probe too early, and spoil its samples.
	if took := r.arrived - p.movedAt; p.movedAt > 0 && took > r.Timing.ProbeTimeout {
		r.flight.news.Overdue = min(took, mostOverdue*r.Timing.ProbeTimeout)
	}
	p.backoff = max(p.backoff, p.doubted) // a probe has drawn a second answer, so the first was merely slow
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
	// So is a long silence, or else the link has slowed down and every copy waits in its queue.
	copies := 1
	if r.now < p.lossyUntil {
		copies = max(1, min(f.weight/int(w.weight)/4, maxProbeCopies)>>(p.count/2))
	}
	for ; copies > 0 && r.put(t, w, f.unacked, end, true); copies-- {
		p.open, p.sentAt, p.weight, p.after = true, r.now, int(w.weight), f.serial
		p.lone, f.at(f.unacked).probed = f.weight <= 2*int(w.weight), true
		p.noteCopies(end-f.unacked, end)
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
