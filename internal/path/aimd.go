package path

import "time"

const (
	initialWindow = 128 << 10

	// minPackets leaves enough behind a lost packet to draw a NAK.
	minPackets = 3

	// After a loss, a window grows by a packet in a round trip of shortTrip, and by
	// more in a shorter one. That cannot hide much of a queue, so its losses are
	// likely random.
	shortTrip = 150 * time.Microsecond

	// waryRounds is for how many round trips a loss is remembered.
	waryRounds = 128
)

// An aimd is a [Controller] that increases additively and decreases multiplicatively.
// Its window doubles each round trip up to a threshold, then changes once in each.
//
// A full queue drops the packets of slow senders at least as often as those of
// fast ones, so losses alone would never even them out. For a while after a loss,
// therefore, a window that is standing in a queue leaks a fixed part of itself,
// which all senders' windows make up for at the same size.
type aimd struct {
	window, threshold int
	ceiling           int
	credit            int // acknowledged in this round trip
	wary              int // round trips left of waryRounds
}

func newAIMD(ceiling int) *aimd {
	return &aimd{window: min(initialWindow, ceiling), threshold: ceiling, ceiling: ceiling}
}

func (c *aimd) Window() int { return c.window }

func (c *aimd) Update(s Signals) {
	packet := Weight(s.MTU)
	c.grow(s.Delivered, packet, s.RTT)
	switch {
	case s.Lost:
		c.wary = waryRounds
		c.shrink(minPackets * packet)
	case s.Marked: // marks reach all senders alike, and need no room for NAKs
		c.wary = 0
		c.shrink(2 * packet)
	}
}

func (c *aimd) grow(delivered, packet int, rtt RTT) {
	if c.window < c.threshold {
		c.window = min(c.window+delivered, c.threshold)
		return
	}
	c.credit += delivered
	if c.window == c.ceiling {
		c.credit = 0
	}
	if c.credit >= c.window {
		c.credit -= c.window
		c.wary = max(0, c.wary-1)
		c.window = min(c.window+c.change(packet, rtt), c.ceiling)
		c.threshold = min(c.threshold, c.window)
	}
}

// change returns what to add to the window for one round trip.
func (c *aimd) change(packet int, rtt RTT) int {
	if c.wary == 0 {
		return packet/4 + c.window/128
	}
	trip := min(max(rtt.Smoothed, shortTrip/3), shortTrip*3/2)
	change := int(time.Duration(packet) * shortTrip / trip)
	queued := rtt.Smoothed > rtt.Least+rtt.Least/8
	if queued || c.window < 2*initialWindow { // a latecomer has never seen the queue empty
		change -= c.window / 14
	}
	// A loss wastes a whole window, since the responder discards what follows it.
	// Growing by a small part keeps several round trips between two losses.
	return min(change, c.window/12)
}

func (c *aimd) shrink(least int) {
	if c.window < c.threshold {
		c.window /= 2 // it has doubled since the packet in question was sent
	} else {
		c.window -= c.window / 4
	}
	c.window = min(max(c.window, least), c.ceiling)
	c.threshold, c.credit = c.window, 0
}
