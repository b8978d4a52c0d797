package path

import "time"

const (
	// minProbeTimeout keeps a peer that is merely waiting for a processor from seeming silent.
	minProbeTimeout = time.Millisecond

	// firstProbeTimeout stands in until a round trip has been measured. A handshake's can raise it, but not
	// beyond mostFirstProbeTimeout, since that includes the time that the peer took to accept.
	firstProbeTimeout     = 4 * time.Millisecond
	mostFirstProbeTimeout = 250 * time.Millisecond
)

// An RTT estimates the round-trip time, as in section 2 of RFC 6298.
type RTT struct {
	Smoothed, Variation time.Duration
	measured            bool
}

func (r *RTT) add(sample time.Duration) {
	if !r.measured {
		*r = RTT{Smoothed: sample, Variation: sample / 2, measured: true}
		return
	}
	r.Variation += ((r.Smoothed - sample).Abs() - r.Variation) / 4
	r.Smoothed += (sample - r.Smoothed) / 8
}

// probeTimeout returns after how long an answer is overdue: about two round trips.
func (r *RTT) probeTimeout() time.Duration {
	if !r.measured {
		return firstProbeTimeout
	}
	return max(minProbeTimeout, r.Smoothed+max(r.Smoothed, 4*r.Variation))
}

// disorderLifetime is how long a path remembers how late a packet has been.
const disorderLifetime = 10 * time.Second

// disorder estimates how much later than its successors a packet may still arrive. It is
// the reordering window of RFC 8985.
type disorder struct {
	late   time.Duration
	seenAt time.Duration
}

// add takes the lateness of a packet, or zero if none was late.
func (d *disorder) add(late, now time.Duration, rtt *RTT) {
	if now-d.seenAt > disorderLifetime {
		d.late = 0
	} else if late <= d.late/2 {
		return
	}
	// Waiting for longer than two round trips costs more than a needless copy.
	d.late, d.seenAt = min(max(d.late, late), 2*rtt.Smoothed), now
}

// window returns how long to wait for a packet that has been overtaken. On a path too short
// for timers any wait is a long one, so there is none until packets have come late.
func (d *disorder) window(leastRTT time.Duration, timersServe bool) time.Duration {
	if timersServe {
		return max(d.late+d.late/4, leastRTT/4)
	}
	return d.late + d.late/4
}
