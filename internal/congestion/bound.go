package congestion

import (
	"math"
	"time"
)

// This file is the answer to loss and to marks. Like inflight_hi in BBR's later versions it is an upper
// bound on the window. It falls and rises as CUBIC's window does (RFC 9438), which lets the two share a queue.

const (
	// A cut leaves this part, as in both of those.
	beta = 0.7

	// Loss without a queue is taken for chance up to mostChance. Bad radio links lose radioLoss, and a READ
	// crosses them twice. It is measured over the last lossMemory packets or the last round, whichever has more.
	radioLoss  = 0.05
	mostChance = 3 * radioLoss
	lossMemory = 64

	// The bound rises in each round by the cube of the time since the cut: by a packet after riseRounds.
	// CUBIC counts seconds instead, which would take thousands of rounds on a short path.
	riseRounds = 12

	// While a queue stands it rises by no more than its own size in so many rounds. A cut and the rise that
	// undoes it then lose under 2% of the packets.
	queuedRiseRounds = 48

	// The least bound is a packet in so many round trips, as in Swift (Kumar et al., SIGCOMM 2020). A switch
	// may not hold a packet for each of 64 senders.
	leastShare = 8

	// A longer silence is no pause of a host. This is the least time-out of Linux's TCP.
	longestPause = 200 * time.Millisecond
)

// A bound is the most that a path may have in flight, as far as congestion has shown.
type bound struct {
	bytes    int
	cutAt    time.Duration // or -1
	settling bool          // all news is still of packets that were sent before that

	lost, total             int     // bytes, in this round
	recentLost, recentTotal float64 // packets, of which the older ones count less

	// A loss is learned of a round after it happened, so these are of the round before.
	queued bool
	peak   int
}

// count takes the fate of the packets that were sent since the last cut.
func (b *bound) count(s *Signals) {
	if s.Delivered > 0 && s.NewestSent >= b.cutAt {
		b.settling, b.total = false, b.total+s.Delivered
	}
	if s.Lost > 0 && s.LostSent >= b.cutAt {
		b.lost, b.total = b.lost+s.Lost, b.total+s.Lost
	}
	b.lost = max(0, b.lost-s.Found)
}

// isHeavy reports whether the loss of so many packets is two standard deviations above mostChance.
func isHeavy(lost, total float64) bool {
	expected := mostChance * total
	return lost > expected+2*math.Sqrt(expected)
}

func (c *Controller) updateBound(r *round, now time.Duration) {
	b := &c.bound
	collapsed := r.rate < c.Rate()/resolution
	if collapsed && !r.idle && r.took > longestPause+mostAge*c.base { // a long queue holds the rest, and may lose none of it
		c.restart(r, now)
	}
	if b.settling {
		return
	}
	lost, total, queued := c.packets(b.lost), c.packets(b.total), c.showsQueue(r)
	overflowed, peak := queued || b.queued, max(r.peak, b.peak)
	b.lost, b.total, b.queued, b.peak = 0, 0, queued, r.peak
	kept := math.Pow(1-1.0/lossMemory, total)
	b.recentLost, b.recentTotal = b.recentLost*kept+lost, b.recentTotal*kept+total
	heavy := isHeavy(b.recentLost, b.recentTotal)
	if b.bytes < minPackets*c.Packet { // many senders may keep a queue so full that none ever sees it empty
		heavy = b.recentLost > radioLoss*b.recentTotal
	}
	// A queue beside a rate that still grows, or that nothing has tried, is jitter.
	if growing := c.phase == startup && (c.step == 0 || r.isLight()); lost == 0 || !heavy && (!overflowed || growing) {
		c.raise(queued || heavy, now)
		return
	}
	floor := 0
	switch {
	case !heavy && r.samples > 0 && !c.showsLongQueue(r): // which may be jitter too
		floor = c.pipe()
	case !heavy: // what has just arrived was not too much
		floor = r.rate.BytesIn(c.base)
	case !overflowed && c.IsPaced(): // a queue too shallow to show has lost a probe, but the pipe fits
		floor = c.pipe() - minPackets*c.Packet
	}
	// A small window is cut by less, since it takes as long as a large one to rise again.
	window, floor := c.packets(min(b.bytes, peak)), min(floor, b.bytes)
	c.cut(peak, 1-(1-beta)*window/(window+minPackets), now)
	b.bytes = max(b.bytes, floor)
	if collapsed && heavy {
		c.restart(r, now)
	}
}

// cut lowers the bound to a part of the most that was in flight.
func (c *Controller) cut(peak int, part float64, now time.Duration) {
	b := &c.bound
	used := min(b.bytes, max(peak, c.pipe(), min(c.Window, minPackets*c.Packet)))
	b.bytes, b.cutAt, b.settling = max(int(part*float64(used)), c.Packet/leastShare), now, true
	b.lost, b.total, b.queued = 0, 0, false
	if c.phase == startup {
		c.endStartup()
	}
}

// raise lifts the bound after a round without congestion, at most by as much as a probe adds.
func (c *Controller) raise(queued bool, now time.Duration) {
	b := &c.bound
	window := c.packets(b.bytes)
	rise := min(math.Pow(float64(now-b.cutAt)/float64(riseRounds*c.smoothed), 3), (probeGain-1)*window)
	switch {
	// A bound that nothing has tried is no safer than before. A short path would overrun it in one burst.
	case queued && !c.bounded, !c.IsPaced() && c.Window < c.leastBurst():
		rise = 0
	case queued:
		rise = min(rise, max(window, minPackets)/queuedRiseRounds)
	}
	b.bytes = min(b.bytes+int(rise*float64(c.Packet)), MaxWindow)
}
