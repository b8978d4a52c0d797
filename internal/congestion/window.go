package congestion

import (
	"math"
	"time"
)

// This file turns the model and the bound into a window, a pace and the sizes of bursts.

const (
	// MaxWindow is the most that a path ever has in flight.
	MaxWindow = 64 << 20

	// TimerSlack is how late a timer of Go's runtime may be. An idle process sleeps for whole
	// milliseconds, and then has to wake.
	TimerSlack = 1500 * time.Microsecond

	// MaxQuantum is the most that a paced path sends at one time while it keeps up. That fits the
	// shallowest queues that switches have.
	MaxQuantum = 16 << 10

	// ShallowQueue is the most that it sends at one time after a loss: what fits 64 KiB with its headers.
	ShallowQueue = 56 << 10

	// initialWindow is about TCP's (RFC 6928).
	initialWindow = 16 << 10

	// minPackets leaves enough behind a lost packet to show that it is missing (BBR's MinPipeCwnd).
	minPackets = 4

	// hostPause is how long either end may be busy with something else, such as a large send. The window
	// covers that, as BBR's covers the aggregation of acknowledgements.
	hostPause = 250 * time.Microsecond

	// hurryMemory spans the gap between short messages that come a hundred times a second.
	hurryMemory = 10 * time.Millisecond

	// The window is one pipe more for a pipe of evenPipe. The excess grows more slowly than the pipe, with
	// the power spareGrowth, so a sender with a small share gains on one with a large share. With BBR's
	// two pipes, senders that share a queue keep whatever split they began with.
	evenPipe    = 256 << 10
	spareGrowth = 0.75

	// In startup the window doubles with each round. The pace is so many windows in a round trip, which
	// keeps up with that and makes smaller bursts than BBR's gain.
	startupGain = 1.5
	// That gain is the limit once packets are being lost, since each of those makes room in the window.
	mostStartupGain = 2.77

	// A bound also limits the pace, to so many bounds in the round trip of the empty path.
	boundGain = 1.1
)

// IsPaced reports whether the path is long enough for timers to spread a window over it.
func (c *Controller) IsPaced() bool { return c.base > TimerSlack/2 }

func (c *Controller) setWindow(delivered, inFlight int, now time.Duration) {
	target := c.target(now)
	// Only what is on the wire for longer than a pause of the receiver cannot pile up in its socket.
	ceiling := min(c.Room+windowGain*c.Rate().BytesIn(max(0, c.base-TimerSlack)), MaxWindow)
	c.Window = min(c.Window+delivered, target, c.bound.bytes, ceiling)
	if c.bounded = c.bound.bytes < target; c.bounded && !c.IsPaced() {
		// Nothing else would spread the burst that follows a pause or a repair (as in RFC 6937).
		c.Window = min(c.Window, inFlight+delivered+max(delivered, c.leastBurst(), 2*c.Packet))
	}
}

// leastBurst is the room that a bounded short path always has, once its window has opened.
func (c *Controller) leastBurst() int { return 2 * c.bound.bytes / resolution }

// target returns the window that the model asks for.
func (c *Controller) target(now time.Duration) int {
	pipe := c.pipe()
	if c.phase == probeRTT {
		return min(max(pipe/2, c.Packet), c.bound.bytes/2)
	}
	target := withSpare(pipe + c.Rate().BytesIn(max(hostPause, c.HostPause)))
	if now < c.hurriedUntil {
		target = min(withSpare(pipe), windowGain*pipe)
	}
	switch target = max(target, minPackets*c.Packet); {
	case c.phase != startup:
		return target
	case c.bound.queued:
		return max(target, c.Window)
	}
	return max(2*target, c.Window) // the estimate is a round old, and so half of what is needed
}

func withSpare(pipe int) int {
	return pipe + int(evenPipe*math.Pow(float64(pipe)/evenPipe, spareGrowth))
}

func (c *Controller) setPace() {
	switch {
	case c.Window < c.Packet:
		c.Pace = RateOf(c.Window, c.smoothed)
	case !c.IsPaced():
		c.Pace = 0
	case c.phase == startup:
		c.Pace = startupGain * RateOf(c.Window, c.smoothed)
		if c.lossy > 0 {
			c.Pace = min(c.Pace, max(mostStartupGain*c.Rate(), RateOf(initialWindow, c.smoothed)))
		}
	default: // an estimate from a bad moment must not hold back the packets that would correct it
		c.Pace = max(c.Rate()*c.pacingGain(), RateOf(minPackets*c.Packet, c.smoothed))
		c.Pace = min(c.Pace, boundGain*RateOf(c.bound.bytes, c.base))
	}
}

func (c *Controller) setBursts() {
	switch {
	case c.Pace > 0:
		c.Quantum = min(c.pipe()/resolution, MaxQuantum)
	case c.bounded:
		c.Quantum = c.Window / resolution
	default: // large sends cost less, and one half is acknowledged while the other is on its way
		c.Quantum = c.Window / 2
	}
	c.Quantum = max(1, c.Quantum/c.Packet) * c.Packet
	if c.Burst = MaxWindow; c.lossy > 0 {
		c.Burst = ShallowQueue
	}
}
