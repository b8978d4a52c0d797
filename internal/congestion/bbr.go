package congestion

import "time"

// This file is BBR's model of the path and its phases, as in the first version
// (draft-cardwell-iccrg-bbr-congestion-control-00). The constants are its, unless they have a reason.

const (
	// No probe is faster than so many times the rate, since the window has no room for more.
	windowGain = 2

	// Startup ends after flatRounds in which the rate has not grown by probeGain.
	flatRounds = 3

	// A cycle has one round at probeGain times the rate, one at as much less, and the rest at cruiseGain,
	// which is Linux's margin for draining what errors leave in the queue.
	probeGain  = 1.25
	cruiseGain = 0.99

	// Each probe may overflow a shallow queue, so they are as rare as in BBR's later versions. While the path
	// is shared a round counts as sharedWeight rounds, which gives the first version's cycle of eight.
	cycleRounds  = 32
	sharedWeight = 4

	// The round trip is measured anew after lifetime, which is the later versions' ProbeRTTInterval. A short
	// path does that after mostAge rounds, and a long one not before a cycle has passed.
	lifetime = 5 * time.Second
	mostAge  = 256

	// Others may keep the queue full, so the wait for it to drain ends after so many rounds.
	mostDrainRounds = 5

	// A path's resolution is this part of its round trip. No burst lasts longer, and so a longer wait
	// is a queue. That shows one of a fifth of the pipe with room to spare.
	resolution = 16
)

type phase uint8

const (
	startup   phase = iota // doubling, until the pipe is full
	probeRate              // going through the cycle
	probeRTT               // draining the queue, to see the path without it
)

// A model is what is known of the path, and where its probing stands. All of it expires.
type model struct {
	rates   [2]Rate // the highest of these cycleRounds, and of those before
	rated   int     // rounds in the first of those
	ratedAt time.Duration

	timed    bool          // there has been a sample of the round trip
	least    time.Duration // the shortest round trip of a packet
	base     time.Duration // the shortest mean of a round, which includes the path's jitter
	nextBase time.Duration // the same since probedAt
	latest   time.Duration // the mean of the latest round
	probedAt time.Duration // when base was last measured anew, or fell
	measured bool          // it has been measured anew since it last fell
	sure     bool          // and the measurement after that has agreed

	phase      phase
	step       int  // rounds that have ended in this phase or cycle
	gain       Rate // of this cycle's probe
	rateToBeat Rate
	filled     bool // startup is over
}

// Rate returns the estimate of the bottleneck's rate.
func (m *model) Rate() Rate { return max(m.rates[0], m.rates[1]) }

// LeastRTT returns the shortest round trip of late, or 0 if none has been measured.
func (m *model) LeastRTT() time.Duration { return m.least }

func (m *model) pipe() int { return m.Rate().BytesIn(m.base) }

func (m *model) noteSample(sample time.Duration) {
	if !m.timed {
		m.least, m.base, m.nextBase, m.timed = sample, sample, sample, true
		m.rates, m.rateToBeat = [2]Rate{}, 0 // the rounds so far may have been far shorter than a round trip
	}
	m.least = min(m.least, sample)
}

// showsQueue reports whether even the fastest packet of a round has waited in a queue, or most in a long one.
func (m *model) showsQueue(r *round) bool {
	return r.samples > 0 && (r.least-m.base > m.base/resolution || m.showsLongQueue(r))
}

// A long queue is one that a probe of the rate would not make. The round must have samples.
func (m *model) showsLongQueue(r *round) bool { return float64(r.mean()) > probeGain*float64(m.base) }

func (c *Controller) updateModel(r *round, now time.Duration) {
	weight := 1
	if c.bounded || c.showsQueue(r) {
		weight = sharedWeight
	}
	c.noteRate(r, weight, now)
	if c.step++; c.phase == probeRate && c.step > 2 {
		c.step += weight - 1
	}
	fell, dipped := c.noteRoundTrip(r, now)
	queued := c.showsQueue(r)
	// A dip may be another sender's probe. The queue empties only if all of them probe together.
	life := c.baseLifetime(dipped && r.mean() > windowGain*(c.base+hostPause))
	due := r.samples > 0 && (now-c.probedAt > life || dipped && queued && now-c.probedAt > life/2)
	switch {
	case c.phase == probeRTT:
		// Its first round still saw the old queue.
		if c.step > 1 && r.samples > 0 && (!queued && !fell || c.step >= mostDrainRounds) {
			c.remeasure(r, now)
			c.leaveProbeRTT(weight)
		}
	case due && r.idle && (!queued || r.peak <= c.Window/2): // there is nothing of ours to drain
		c.remeasure(r, now)
	case due:
		c.enter(probeRTT)
	case c.phase == startup:
		c.checkFilled(r)
	case c.step == 2 && c.Rate() > c.rateToBeat*(1+probeGain)/2 && !queued:
		c.beginCycle(min(2*c.Rate()/c.rateToBeat-1, windowGain)) // to look for twice the room that the probe has found
	case c.step >= cycleRounds:
		c.beginCycle(probeGain)
	}
}

// noteRate takes a round's rate. One in which the path was not pressed says only that it is no slower.
func (m *model) noteRate(r *round, weight int, now time.Duration) {
	if (r.idle || m.phase == probeRTT) && r.rate < m.Rate() {
		return
	}
	m.rated += weight
	if m.rated > cycleRounds || now-m.ratedAt > max(lifetime, cycleRounds*m.base) {
		m.rates, m.rated, m.ratedAt = [2]Rate{0, m.rates[0]}, 1, now
	}
	m.rates[0] = max(m.rates[0], r.rate)
}

// noteRoundTrip takes a round's samples. It reports whether they were clearly below the base, and
// below those of the round before.
func (m *model) noteRoundTrip(r *round, now time.Duration) (fell, dipped bool) {
	if r.samples == 0 {
		return false, false
	}
	mean := r.mean()
	fell, dipped = mean < m.base-m.base/resolution, mean < m.latest-m.latest/resolution
	m.base, m.nextBase, m.latest = min(m.base, mean), min(m.nextBase, mean), mean
	if fell { // senders that see the same fall then probe together
		m.probedAt, m.measured, m.sure = now, false, false
	}
	return fell, dipped
}

// baseLifetime is short while the base is in doubt, and when others seem to be probing behind a queue that is
// longer than one fast sender makes. They would take that queue for the path, and then take the larger share.
func (c *Controller) baseLifetime(othersProbe bool) time.Duration {
	if !c.sure || othersProbe {
		return cycleRounds * c.smoothed
	}
	return max(cycleRounds*c.smoothed, min(lifetime, mostAge*c.smoothed))
}

// remeasure takes r for the empty path. One measurement that others' traffic has spoilt does not raise the
// base, but two in a row do.
func (c *Controller) remeasure(r *round, now time.Duration) {
	c.sure, c.measured = c.measured && (!c.showsQueue(r) || r.mean()-c.base < hostPause), true
	// On a far longer path the window has been too small to find the rate, so startup is due again, and the
	// bound keeps the pace that it allowed. Cycles would take too long for that, unless the path is still short.
	if c.nextBase > windowGain*c.base+TimerSlack {
		c.filled, c.rateToBeat = false, 0
		c.bound.bytes = RateOf(c.bound.bytes, c.base).BytesIn(c.nextBase)
	}
	c.base, c.nextBase, c.probedAt = c.nextBase, r.mean(), now
	c.least = min(r.least, c.base)
}

func (m *model) enter(p phase) { m.phase, m.step = p, 0 }

func (c *Controller) leaveProbeRTT(weight int) {
	if !c.filled {
		c.enter(startup)
		return
	}
	c.beginCycle(probeGain)
	c.step = cycleRounds - weight - 1 // two rounds, in which the pipe fills again
	// A small pipe has a window of many pipes, which two doublings would not restore. The pace prevents a burst.
	if c.IsPaced() {
		c.Window = max(c.Window, evenPipe)
	}
}

func (m *model) beginCycle(gain Rate) {
	m.gain, m.rateToBeat = gain, m.Rate()
	m.enter(probeRate)
}

// checkFilled ends startup when more in flight no longer brings a higher rate.
func (m *model) checkFilled(r *round) {
	switch {
	case m.Rate() >= m.rateToBeat*probeGain || !m.timed:
		m.rateToBeat, m.step = m.Rate(), 0
	case r.isLight() || r.idle && !m.showsQueue(r):
		m.step--
	case m.step >= flatRounds:
		m.endStartup()
	}
}

// restart forgets a rate that the path no longer has, as TCP does after a time-out. Cuts would need many
// rounds to get there, and those are long, since nearly all that is sent waits or is lost.
func (c *Controller) restart(r *round, now time.Duration) {
	c.rates, c.rated, c.ratedAt = [2]Rate{r.rate}, 1, now
	c.filled, c.rateToBeat, c.Window = false, 0, min(c.Window, initialWindow)
	c.enter(startup)
}

// endStartup drains the queue that startup has made. Senders that began together have yet to see the
// path without one.
func (m *model) endStartup() {
	m.filled = true
	m.enter(probeRTT)
}

func (m *model) pacingGain() Rate {
	switch {
	case m.phase == probeRate && m.step == 0:
		return m.gain
	case m.phase == probeRate && m.step == 1:
		return 2 - probeGain
	}
	return cruiseGain
}
