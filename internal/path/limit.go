package path

import (
	"math"
	"time"
)

// This file is the limit that congestion puts on BBR's window, which the draft calls
// inflight_longterm. BBR alone cannot share a path that holds only a few packets for each
// sender. So on a crowded path the limit behaves like the window of Swift (Kumar et al.,
// SIGCOMM 2020): it rises by addition, falls by multiplication, and may be less than one
// packet, which means one packet in several round trips.

const (
	// Congestion leaves a path this part of the window that it was using. The first time in
	// a while, it leaves keptOfDelivered of what the last round delivered, if that is more.
	keptOfWindow    = 0.7
	keptOfDelivered = 0.85

	// A window of up to tinyPackets keeps more. Its sender has stood still for several round
	// trips to find the loss, and deep cuts would leave its share to luck.
	tinyPackets = 2
	keptOfTiny  = 0.92

	// The limit never falls below one packet in so many round trips.
	leastShare = 8

	// A path whose first window vanished starts again with one packet in so many.
	swampedShare = 4

	// A limit of n packets rises by growth times the root of n in each round trip. That is
	// slow, so that many senders with one packet each lose few of them.
	growth = 0.025

	// A limit of less than a packet rises at this part of that rate, since its cuts are small too.
	fractionGrowth = 0.3

	// The rise grows with the square of the time since the last cut, as in CUBIC (RFC 9438), and
	// has doubled after boldRounds. So a sender that was cut more often than its share catches up.
	boldRounds = 24

	// Under go-back-N any loss beside a queue lowers the limit, so it must rise faster, or
	// chance alone would hold it to a few packets.
	goBackGrowth = 4 * growth

	// After congestion a path counts as crowded until no queue has stood on it for
	// emptyRounds, but for at most crowdedRounds.
	emptyRounds   = 16
	crowdedRounds = 512

	// For so many rounds after congestion, a path that has emptied wins back its window
	// without waiting for the next probe to be due.
	regainRounds = 64

	// With up to hastyPackets in flight, chance or disorder can look like congestion. If that has
	// ended startup, it is resumed, but only a few times in case the path really is so small.
	hastyPackets   = 32
	maxResumptions = 3
)

// A limit is the most that a path may have in flight, as far as congestion has shown.
type limit struct {
	bytes    int
	cutAt    time.Duration
	settling bool // all news is still of packets that were sent before cutAt
	calm     int  // rounds since cutAt

	hasty bool // the cut ended startup on little evidence
}

// noLimit is that of a path which has never been congested.
var noLimit = limit{bytes: MaxWindow, calm: crowdedRounds}

// isCrowded reports whether other senders probably hold much of the path. Every loss then
// counts, and probes leave the limit alone, or whoever was lucky would take the others' share.
func (b *bbr) isCrowded() bool {
	return b.limit.calm < crowdedRounds && min(b.limit.calm, b.queue.absent) < emptyRounds
}

// isRegaining reports whether the limit holds back a path whose congestion has passed.
func (b *bbr) isRegaining() bool {
	return b.limit.calm < regainRounds && !b.isCrowded() && !b.queue.waited && b.limit.bytes < b.ampleWindow()
}

// ampleWindow returns a window with which the pace alone decides the rate.
func (b *bbr) ampleWindow() int { return b.pipe()*3/2 + 2*b.packet }

// noteCongestion takes the signals that do not wait for the end of a round.
func (b *bbr) noteCongestion(s *signals, swamped bool) {
	if s.Delivered > 0 && s.NewestSent >= b.limit.cutAt {
		b.limit.settling = false
	}
	if b.isPaced() { // on a shorter path, a silence is mostly a wait for a processor
		s.Lost += s.Probed
	}
	if b.limit.hasty && !s.Marked && b.wasNotCongested(s) {
		b.resumeStartup(s.Now)
	}
	switch {
	case swamped:
		b.cutLimit(b.packet/swampedShare, s.Now)
	case b.limit.settling:
	case s.Marked:
		b.backOff(s, 0)
	case b.timed: // until then probes are sent blind, and say nothing of loss
		b.losses.add(s)
	}
	if s.Marked { // which, unlike loss, is never chance
		b.limit.hasty = false
	}
}

// updateLimit takes a round.
func (b *bbr) updateLimit(r round, s *signals) {
	b.limit.calm = min(b.limit.calm+1, crowdedRounds)

	// A packet may wait behind the rest of its quantum, and BBR leaves as much again undrained.
	ownQueue := b.rate().timeFor(2 * max(0, b.quantum-b.packet))
	b.queue.observe(r, b.leastRTT, b.slack+ownQueue)
	queued := b.queue.standing && b.hasPressed(r)

	// Going back empties the queue, so the round trip does not show that startup has filled it.
	overflowed := !b.filled && b.losses.rewound && r.peak > b.ampleWindow()

	switch congested := b.losses.judge(queued, b.isCrowded(), b.packet) || overflowed; {
	case b.limit.settling:
	case congested && b.isCrowded():
		b.backOff(s, 0)
	case congested:
		b.backOff(s, r.delivered)
	case b.window+b.packet >= b.limit.bytes:
		b.raiseLimit()
	}
}

// raiseLimit follows a round in which the limit was used without harm.
func (b *bbr) raiseLimit() {
	packets := float64(b.limit.bytes) / float64(b.packet)
	rise := growth
	if b.goesBack {
		rise = goBackGrowth
	}
	if packets < 1 {
		rise *= fractionGrowth / packets // the round has lasted several round trips
	}
	calm := float64(b.limit.calm) / boldRounds
	rise *= 1 + calm*calm
	b.limit.bytes += max(1, int(rise*math.Sqrt(packets)*float64(b.packet)))
}

// liftLimit makes room for a probe with some gain.
func (b *bbr) liftLimit(gain float64) {
	if !b.isCrowded() {
		needed := float64(min(b.window, b.ampleWindow())) * gain
		b.limit.bytes = max(b.limit.bytes, int(min(needed, MaxWindow)))
	}
}

// wasNotCongested reports whether lost packets have turned up, or the path has stayed empty since
// the cut. A sender whose full packets have all waited in a queue cannot tell.
func (b *bbr) wasNotCongested(s *signals) bool {
	return (s.Found > 0 || !b.isCrowded()) && b.timedFull && b.minRTT <= 2*s.RTT.Least
}

// resumeStartup takes back a hasty cut, after which the probes would climb for a hundred rounds.
func (b *bbr) resumeStartup(now time.Duration) {
	b.limit, b.losses, b.filled = noLimit, lossJudge{}, false
	b.resumptions++
	b.enter(startingUp, now)
}

// backOff answers congestion.
func (b *bbr) backOff(s *signals, delivered int) {
	inUse := min(b.window, max(b.rate().bytesIn(s.RTT.Smoothed), s.InFlight, b.packet))
	kept := keptOfWindow
	if inUse <= tinyPackets*b.packet {
		kept = keptOfTiny
	}
	b.cutLimit(int(max(float64(inUse)*kept, float64(min(delivered, inUse))*keptOfDelivered)), s.Now)
}

// cutLimit lowers the limit, once for all the packets that are in flight together.
func (b *bbr) cutLimit(to int, now time.Duration) {
	hasty := (!b.filled || b.limit.hasty) && b.window <= hastyPackets*b.packet && b.resumptions < maxResumptions
	b.limit = limit{bytes: max(to, b.packet/leastShare), cutAt: now, settling: true, hasty: hasty}
	if b.phase == startingUp || b.phase == probingRate {
		b.filled = true
		b.enter(draining, now)
	}
}

// limitedPace returns the rate at which one limit is sent in a round trip. BBR remembers its
// rate for a long time, so this is what slows the packets down after congestion. It is also
// what makes a window of less than a packet work.
func (b *bbr) limitedPace(smoothed time.Duration) Rate {
	const headroom = 1.1 // so that the limit and the pace do not hold each other down
	trip := b.minRTT
	if b.isCrowded() {
		trip = min(b.lastRTT, 2*smoothed)
	}
	return rateOf(b.limit.bytes, trip) * headroom
}
