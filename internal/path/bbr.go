package path

import "time"

// This file is BBR (draft-ietf-ccwg-bbr). It estimates the rate of the path's bottleneck
// and the round trip of the empty path, whose product is what the path holds: the pipe.
// It paces at that rate, and now and then tries a higher one. docs/congestion.md names
// each departure from the draft.

// MaxWindow is the most that a path ever has in flight.
const MaxWindow = 64 << 20

const (
	// initialWindow is about TCP's (RFC 6928).
	initialWindow = 16 << 10

	// minPackets leaves enough behind a lost packet to show that it is missing.
	minPackets = 4

	// Every window has sparePackets beyond its two pipes. Without such a constant part, the
	// sender that has measured the longest round trip would slowly take a shared queue for itself.
	sparePackets = 2

	// In startup the window doubles with each round, and the pace only has to keep up.
	startupGain = 1.5

	// The other gains multiply the estimated rate.
	probeGain  = 1.25
	drainGain  = 0.75
	cruiseGain = 0.99

	// A probe that finds room is followed at once by a bolder one, up to this gain.
	maxProbeGain = 2

	// Startup ends after flatRounds in which the rate has not grown by probeGain.
	flatRounds = 3

	// A probe is due after as many rounds as Reno would need to fill the path again, but
	// at most maxCruiseRounds, or after maxCruise.
	maxCruiseRounds = 63
	maxCruise       = 2 * time.Second

	// The round trip of the empty path is measured anew once it is rttLifetime old. The
	// window is then small for rttProbeTime, so that other senders see the queue empty too.
	rttLifetime  = 5 * time.Second
	rttProbeTime = 200 * time.Millisecond
)

type phase uint8

const (
	startingUp phase = iota // growing fast, until the pipe is full
	draining                // emptying the queue that startup or a probe has made
	cruising
	probingRate
	probingRTT
)

// A bbr is the congestion control of one path. It sees the path as one flow, however many
// queue pairs use it.
type bbr struct {
	host

	// These are its results.
	window  int
	pace    Rate // 0 if packets need not be paced
	quantum int  // the most to send at one time when they are

	// The model of the path. Each pair has the best of this cycle of phases, and of the last.
	rates     [2]Rate
	bunches   [2]int
	minRTT    time.Duration
	minRTTAt  time.Duration // when it was last seen
	timed     bool          // minRTT is set
	timedFull bool          // by a packet with a whole MTU of payload
	leastRTT  time.Duration // the least that minRTT has ever been, since a queue can outlast it
	lastRTT   time.Duration

	phase      phase
	phaseBegan time.Duration
	rounds     int     // that have ended in this phase
	rateToBeat Rate    // in startup, or by the latest probe
	gain       float64 // of the latest probe
	filled     bool    // startup is over

	resumptions int // of startup

	timer  roundTimer
	limit  limit
	losses lossJudge
	queue  queueWatch
}

// host is what the two ends add to a path.
type host struct {
	packet int           // the weight of the largest packet
	room   int           // what the receiver can take in one burst
	slack  time.Duration // how late this end's timers may be

	goesBack bool // the peer is not known to speak selective repeat
}

func newBBR(h host, now time.Duration) *bbr {
	b := &bbr{host: h, window: min(initialWindow, h.room), limit: noLimit}
	b.timer.began, b.timer.sentFrom, b.timer.limitedAt = now, now, now
	return b
}

func (b *bbr) rate() Rate { return max(b.rates[0], b.rates[1]) }

// pipe returns how much the path holds without a queue.
func (b *bbr) pipe() int { return b.rate().bytesIn(max(b.minRTT, instant)) }

// isPaced reports whether the path is long enough for a timer to spread a window over it.
func (b *bbr) isPaced() bool { return b.minRTT > b.slack/2 }

// update takes what has happened since the last call.
func (b *bbr) update(s *signals) {
	swamped := !b.timed && 2*s.Vanished > b.window
	if s.Timed {
		b.updateMinRTT(s)
	}
	b.noteCongestion(s, swamped)
	if r, ok := b.timer.measure(s, b.rate()); ok {
		b.updateModel(r)
		b.updateLimit(r, s)
		b.endRound(r, s.Now)
	}
	if b.phase == draining && b.rounds > 0 && !b.hasQueued(s.InFlight) {
		b.phase = cruising // whose time counts from the probe
	}
	b.setWindow(s.Delivered)
	b.setPace(s)
}

// updateMinRTT takes a sample. On a slow link a long packet takes longer than a short one
// even without a queue, so a short one counts only until a long one has been timed.
func (b *bbr) updateMinRTT(s *signals) {
	b.lastRTT = s.Sample
	switch {
	case !b.timed, s.TimedFull && !b.timedFull:
		b.minRTT, b.leastRTT, b.timed, b.timedFull = s.Sample, s.Sample, true, s.TimedFull
	case s.Sample > b.minRTT+b.minRTT/8: // a sample a little above the least is jitter
		return
	case s.TimedFull == b.timedFull:
		b.minRTT, b.leastRTT = min(b.minRTT, s.Sample), min(b.leastRTT, s.Sample)
	}
	// A queue that is always full has a steady round trip too, and only its losses betray it.
	if b.minRTTAt == 0 || !b.losses.isHigh(b.packet) {
		b.minRTTAt = s.Now
	}
}

func (b *bbr) updateModel(r round) {
	if !r.limited || r.rate > b.rate() {
		b.rates[0] = max(b.rates[0], r.rate)
	}
	if b.phase == cruising { // while the rate grows, all acknowledgements seem early
		b.bunches[0] = max(b.bunches[0], r.bunched)
	}
}

// showsQueue reports whether even the fastest packet of a round has waited in a queue.
func (b *bbr) showsQueue(r round) bool { return r.timed && r.leastRTT > b.minRTT+b.minRTT/4 }

// hasQueued reports whether so much in flight is more than the pipe holds.
func (b *bbr) hasQueued(inFlight int) bool { return inFlight > b.pipe()+b.quantum }

// hasPressed reports whether the senders gave the path all that it would take in a round.
// They also run out of data when heavy loss holds up their completions, and a standing queue
// with more than enough in flight tells that from a lack of work.
func (b *bbr) hasPressed(r round) bool {
	return !r.limited || b.isPaced() && b.queue.standing && r.peak > b.ampleWindow()
}

func (b *bbr) enter(p phase, now time.Duration) { b.phase, b.phaseBegan, b.rounds = p, now, 0 }

// endRound moves on to the next phase, if it is time.
func (b *bbr) endRound(r round, now time.Duration) {
	b.rounds++
	switch {
	case b.phase == probingRTT:
		b.probeRTT(r, now)
	case b.timed && now-b.minRTTAt > rttLifetime && !r.limited:
		b.enter(probingRTT, now)
	case b.phase == startingUp:
		b.checkFilled(r, now)
	case b.phase == probingRate:
		b.enter(draining, now) // in whose first round the probe's result comes
	case b.phase == draining && b.rounds == 1 && b.probeHasPaid() && !b.showsQueue(r):
		b.beginProbe(min(2*b.gain-1, maxProbeGain), now)
	case b.isProbeDue(now):
		b.beginProbe(probeGain, now)
	}
}

func (b *bbr) isProbeDue(now time.Duration) bool {
	return b.rounds > min(b.pipe()/b.packet+1, maxCruiseRounds) ||
		b.rounds > 1 && now-b.phaseBegan > maxCruise ||
		b.rounds > 2 && b.isRegaining()
}

// probeHasPaid reports whether the latest probe has found half the room that it looked for.
func (b *bbr) probeHasPaid() bool {
	return b.gain > 0 && !b.limit.settling && b.rate() > b.rateToBeat*Rate(1+b.gain)/2
}

// checkFilled ends startup when more in flight no longer brings a higher rate.
func (b *bbr) checkFilled(r round, now time.Duration) {
	switch {
	case !b.timed: // the window has had no pipe to grow by
		b.rounds = 0
	case b.rate() >= b.rateToBeat*probeGain:
		b.rateToBeat, b.rounds = b.rate(), 0
	case !b.hasPressed(r):
		b.rounds--
	case b.rounds >= flatRounds:
		b.filled = true
		b.enter(draining, now)
	}
}

// beginProbe begins a cycle of phases, and forgets the one before the last.
func (b *bbr) beginProbe(gain float64, now time.Duration) {
	if b.rates[0] > 0 {
		b.rates = [2]Rate{0, b.rates[0]}
		b.bunches = [2]int{0, b.bunches[0]}
	}
	b.liftLimit(gain)
	b.gain = gain
	b.rateToBeat = b.rate()
	b.enter(probingRate, now)
}

// probeRTT takes a round that ran with a small window. The first still saw the old queue.
func (b *bbr) probeRTT(r round, now time.Duration) {
	if r.timed && (b.rounds == 2 || r.leastRTT < b.minRTT) {
		b.minRTT = r.leastRTT
	}
	if b.rounds < 2 || b.isPaced() && now-b.phaseBegan < min(rttProbeTime, 3*b.minRTT) {
		return
	}
	b.minRTTAt = now
	if b.filled {
		b.enter(cruising, now)
	} else {
		b.enter(startingUp, now)
	}
}

func (b *bbr) setWindow(delivered int) {
	pipe, rate := b.pipe(), b.rate()
	// Beside the pipe, the window must last while acknowledgements are held up.
	target := 2*pipe + rate.bytesIn(b.slack) + max(b.bunches[0], b.bunches[1]) + sparePackets*b.packet
	switch b.phase {
	case startingUp:
		target = max(target+pipe+pipe/2, b.window)
	case probingRTT:
		target = pipe / 2
	}
	// Only what is on the wire for longer than a pause of the receiver cannot pile up
	// in its socket.
	ceiling := min(b.room+2*rate.bytesIn(max(0, b.minRTT-b.slack)), MaxWindow)
	least := minPackets * b.packet
	if b.phase == probingRTT {
		least = b.packet
	}
	b.window = min(max(min(b.window+delivered, target), least), b.limit.bytes, ceiling)
}

func (b *bbr) setPace(s *signals) {
	rate := b.rate()
	switch {
	case !b.isPaced():
		b.pace = 0
	case b.phase == startingUp || rate == 0:
		b.pace = startupGain * rateOf(b.window, s.RTT.Smoothed)
	case b.phase == probingRate:
		b.pace = rate * Rate(b.gain)
	case b.phase == draining && b.hasQueued(s.InFlight):
		b.pace = rate * drainGain
	default:
		b.pace = rate * cruiseGain
	}
	if b.pace > 0 {
		// An estimate from a bad moment must not stop the packets that would correct it.
		least := rateOf(min(b.limit.bytes, minPackets*b.packet), s.RTT.Smoothed)
		b.pace = min(max(b.pace, least), b.limitedPace(s.RTT.Smoothed))
	}
	b.quantum = max(1, min(rate.bytesIn(min(b.minRTT/8, time.Millisecond)), maxQuantum)/b.packet) * b.packet
}
