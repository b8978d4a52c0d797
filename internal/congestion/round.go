package congestion

import "time"

// A round is what was measured in one round trip. It ends when a packet is delivered that was sent
// after it began, so it sees the fate of what the round before it sent.
type round struct {
	delivered int
	peak      int // the most that was in flight
	took      time.Duration
	rate      Rate
	idle      bool // the senders ran out of data, so the path may be faster than rate

	samples    int // of the round trip
	least, sum time.Duration
}

func (r *round) mean() time.Duration { return r.sum / time.Duration(r.samples) }

// isLight reports whether the senders had too little in flight to make a queue or to find the path's rate.
func (r *round) isLight() bool { return r.idle && r.peak < initialWindow }

// A roundTimer divides time into rounds and measures them.
type roundTimer struct {
	current  round
	began    time.Duration
	sentFrom time.Duration // when the packet was sent that ended the last round
	idleAt   time.Duration // when the senders last had room and nothing to put in it
}

// add takes signals, and returns the round that they end, if any.
func (t *roundTimer) add(s *Signals, inFlight int, leastRTT, now time.Duration) (ended round, ok bool) {
	r := &t.current
	if s.Timed {
		if r.samples == 0 || s.Sample < r.least {
			r.least = s.Sample
		}
		r.samples, r.sum = r.samples+1, r.sum+s.Sample
	}
	r.delivered, r.peak = r.delivered+s.Delivered, max(r.peak, inFlight+s.Delivered)
	if s.Delivered == 0 || s.NewestSent < t.began {
		return round{}, false
	}
	// Acknowledgements can be squeezed together on their way, but data cannot have been delivered
	// faster than it was sent.
	r.took = now - t.began
	r.rate = RateOf(r.delivered, max(r.took, s.NewestSent-t.sentFrom, leastRTT))
	r.idle = t.idleAt >= t.sentFrom
	ended, *r = *r, round{}
	t.began, t.sentFrom = now, s.NewestSent
	return ended, true
}
