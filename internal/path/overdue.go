package path

import (
	"cmp"
	"time"
)

// This file tells a peer that has fallen silent from one at the end of a long or slow path.

const (
	overdueTrips = 4

	// A handshake's round trip carries this many bytes, and so shows that the link has some rate.
	handshakeBytes = 640

	// On a slow link a flight takes far longer than the round trip of the short packets before it.
	// This is 128 kbit/s, in bytes a second. A flight asks for an ACK about half way, which leaves
	// time for the headers, probes and hellos that share the link.
	slowRate = 16_000

	// A window that takes longer than this was opened by round trips that were long too.
	longestFlight = time.Second
)

// NoteHandshake takes the round trip of a connection's handshake, which may be far too long.
func (p *Path) NoteHandshake(roundTrip time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.handshake = min(roundTrip, cmp.Or(p.handshake, roundTrip))
}

// Overdue returns the longest that a working path leaves so many bytes in flight without an answer.
// A reliable flow must have joined it.
func (p *Path) Overdue(inFlight int) time.Duration {
	p.mu.Lock()
	defer p.mu.Unlock()
	rate := max(float64(p.cc.Rate())/overdueTrips, slowRate) // probes and other flows take their part
	if p.handshake > 0 {
		rate = max(rate, handshakeBytes/p.handshake.Seconds())
	}
	flight := time.Duration(float64(inFlight) / rate * float64(time.Second))
	return max(overdueTrips*cmp.Or(p.rtt.Smoothed, p.handshake), min(flight, longestFlight))
}
