package path

import "time"

const (
	// minPatience keeps a peer that is merely waiting for a processor from seeming silent.
	minPatience = time.Millisecond

	// firstPatience stands in until a round trip has been measured.
	firstPatience = 4 * time.Millisecond
)

// An RTT estimates the round-trip time, as in section 2 of RFC 6298.
type RTT struct {
	Smoothed, Variation time.Duration
	Least               time.Duration
	measured            bool
}

func (r *RTT) add(sample time.Duration) {
	if !r.measured {
		*r = RTT{Smoothed: sample, Variation: sample / 2, Least: sample, measured: true}
		return
	}
	r.Least = min(r.Least, sample)
	r.Variation += ((r.Smoothed - sample).Abs() - r.Variation) / 4
	r.Smoothed += (sample - r.Smoothed) / 8
}

// patience returns after how long an answer is overdue: about two round trips.
func (r *RTT) patience() time.Duration {
	if !r.measured {
		return firstPatience
	}
	return max(minPatience, r.Smoothed+max(r.Smoothed, 4*r.Variation))
}
