// Package congestion decides how much a path may have in flight, and how fast to send it. It is pure:
// [Signals] go in, and a window and a pace come out. It has no clock, lock or randomness.
//
// The algorithm is BBR. It estimates the rate of the path's bottleneck and the round trip of the empty
// path, whose product is what the path holds: the pipe. It paces at that rate, and now and then tries a
// higher one (bbr.go). Where a queue overflows all the same, the window gets a bound (bound.go). The
// results follow from those two (window.go). docs/internals/congestion.md describes it whole, and names each
// departure from the sources.
package congestion

import "time"

// A Rate is a number of bytes per second.
type Rate float64

// RateOf returns the rate of so many bytes in d.
func RateOf(bytes int, d time.Duration) Rate {
	return Rate(float64(bytes) / max(d, time.Microsecond).Seconds())
}

// BytesIn returns how much passes in d, up to [MaxWindow].
func (r Rate) BytesIn(d time.Duration) int { return int(min(float64(r)*d.Seconds(), MaxWindow)) }

// TimeFor returns how long so many bytes take to pass.
func (r Rate) TimeFor(bytes int) time.Duration {
	return time.Duration(float64(bytes) / max(float64(r), 1) * float64(time.Second))
}

// Signals are what the network has told a path's senders since the last update.
type Signals struct {
	Delivered  int           // bytes that are known to have arrived
	NewestSent time.Duration // when the latest of those were sent
	Lost       int           // bytes that are known not to have
	LostSent   time.Duration // when the latest of those were sent
	Found      int           // bytes that were thought lost, and have arrived after all

	Sample time.Duration // a round trip, if Timed is set
	Timed  bool
	Marked bool // a router has told of congestion
}

// A Controller is the congestion control of one path, which it sees as one flow. It is not safe for
// concurrent use.
type Controller struct {
	// The caller may change these between updates.
	Packet    int           // the size of the largest packet
	Room      int           // what the receiver can take in one burst
	HostPause time.Duration // takes the place of hostPause in the window, if it is longer

	// These are the results.
	Window  int  // the most to have in flight; less than a packet means one, at the pace
	Pace    Rate // 0 if the acknowledgements are to space the packets
	Quantum int  // the most to send at one time, and so between two acknowledgements
	Burst   int  // the most to send at one time after falling behind the pace

	rounds roundTimer
	model
	bound bound

	smoothed     time.Duration // the round trip, with its queues
	bounded      bool          // the bound holds the window below what the model asks for
	lossy        int           // for how many more rounds the latest loss is remembered
	hurriedUntil time.Duration
}

// New returns the controller of a path of which nothing is known.
func New(room int, now time.Duration) *Controller {
	c := &Controller{Room: room, Window: min(initialWindow, room), bound: bound{bytes: MaxWindow, cutAt: -1}}
	c.Quantum, c.probedAt = c.Window/2, now
	c.rounds.began, c.rounds.sentFrom, c.rounds.idleAt = now, now, now
	return c
}

// NoteIdle tells that the senders have had less to send than they were allowed.
func (c *Controller) NoteIdle(now time.Duration) { c.rounds.idleAt = now }

// Hurry tells of a short message beside bulk. It waits in every queue that the bulk makes, so for a
// while the window leaves out what only keeps the hosts busy.
func (c *Controller) Hurry(now time.Duration) { c.hurriedUntil = now + hurryMemory }

// Update takes signals, with what is in flight after them and the smoothed round trip.
func (c *Controller) Update(s *Signals, inFlight int, smoothed, now time.Duration) {
	c.smoothed = max(smoothed, time.Microsecond)
	if s.Timed {
		c.noteSample(s.Sample)
	}
	if c.timed { // before that, probes may have been sent too early
		c.bound.count(s)
	}
	if s.Lost > 0 {
		c.lossy = mostAge
	}
	r, ended := c.rounds.add(s, inFlight, c.least, now)
	// Startup doubles its excess with each round, so it cannot wait for the end of one.
	overshot := c.phase == startup && !ended && s.Lost > 0 && isHeavy(c.packets(c.bound.lost)-1, c.packets(c.bound.total))
	if overshot || s.Marked && !c.bound.settling {
		c.cut(max(r.peak, c.rounds.current.peak), beta, now)
	}
	if ended {
		c.lossy = max(0, c.lossy-1)
		c.updateModel(&r, now)
		c.updateBound(&r, now)
	}
	c.setWindow(s.Delivered, inFlight, now)
	c.setPace()
	c.setBursts()
}

func (c *Controller) packets(bytes int) float64 { return float64(bytes) / float64(c.Packet) }
