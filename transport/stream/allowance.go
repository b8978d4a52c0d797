package stream

import (
	"time"

	"github.com/goroce/roce/transport/stream/internal/framing"
)

// This file keeps streams within the receiver's limit on unread data.
//
// The windows of all streams add up to far more than a device may hold, and a lane cannot be
// stopped for one stream without stopping the others. So only the first part of each window
// is assured. Beyond that a sender needs an allowance for the trunk, which the receiver
// grants from memory that is free. All here runs with the trunk's lock held.

const (
	// A sender keeps an allowance of up to so many congestion windows, and at least leastWanted.
	wantedWindows = 4
	leastWanted   = 8 << 20

	// A smaller grant would not be worth its records.
	leastGrant = 16 << 10

	// One trunk may be promised this part of the limit.
	grantShare = 4

	askAgainAfter = 20 * time.Millisecond
	returnAfter   = 5 * time.Second // without use
)

type allowance struct {
	granted int // to the peer, and not yet used

	allowed int     // by the peer, and not yet used
	asking  bool    // an answer is awaited, or the time to ask again
	refused bool    // the latter
	used    bool    // since the timer was set
	starved []*Conn // that wait for it
	timer   *time.Timer
}

// permit returns how many of the next n bytes of c may be sent now, and whether they are assured.
func (t *trunk) permit(c *Conn, n int) (_ int, assured bool) {
	if int(c.written-c.credited) > c.peerAssured {
		t.ask()
	}
	assuredRoom := c.assuredRoom()
	switch {
	case n <= assuredRoom:
		return n, true
	case t.allowed > assuredRoom:
		return min(n, t.allowed), false
	case assuredRoom == 0 && !c.starved:
		c.starved, t.starved = true, append(t.starved, c)
	}
	return assuredRoom, true
}

// assuredRoom returns how much more c may post without an allowance.
func (c *Conn) assuredRoom() int {
	return max(0, c.peerAssured-(int(c.written-c.credited)-c.unposted))
}

func (t *trunk) spend(n int) { t.allowed, t.used = t.allowed-n, true }

// ask tops the allowance up once half of it is gone.
func (t *trunk) ask() {
	if wanted := max(wantedWindows*t.window, leastWanted); !t.asking && t.allowed < wanted/2 {
		t.asking = true
		t.send(framing.Record{Kind: framing.Ask, A: uint32(wanted - t.allowed)})
	}
}

func (t *trunk) receiveAsk(wanted uint32) error {
	most := min(t.dev.Unread.Limit/grantShare, framing.MaxWindow) - t.granted
	n := t.dev.Unread.Promise(leastGrant, int(min(int64(wanted), int64(most))))
	t.granted += n
	t.send(framing.Record{Kind: framing.Grant, A: uint32(n)})
	return t.noteRequest()
}

func (t *trunk) receiveGrant(n uint32) error {
	switch {
	case !t.asking || t.refused || int64(n) > int64(framing.MaxWindow-t.allowed):
		return framing.Violation("it granted %d bytes that were not asked for", n)
	case n == 0:
		t.refused = true
		t.timer.Reset(askAgainAfter)
	default:
		t.allowed += int(n)
		t.timer.Reset(returnAfter)
		t.endAsking()
	}
	return nil
}

func (t *trunk) endAsking() {
	t.asking, t.refused = false, false
	for _, c := range t.starved {
		c.starved = false
		t.schedule(c)
	}
	clear(t.starved)
	t.starved = t.starved[:0]
}

// onAllowanceTimer asks again after a refusal, or gives back what has lain unused.
func (t *trunk) onAllowanceTimer() {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case t.refused:
		t.endAsking()
	case !t.used && t.allowed > 0:
		t.send(framing.Record{Kind: framing.Return, A: uint32(t.allowed)})
		t.allowed = 0
	}
	if t.used = false; t.allowed > 0 && t.err == nil {
		t.timer.Reset(returnAfter)
	}
	t.advance()
}

// redeem notes that the peer has used n bytes of its allowance, or has given them back.
func (t *trunk) redeem(n uint32) error {
	if int64(n) > int64(t.granted) {
		return framing.Violation("it used %d bytes of an allowance of %d", n, t.granted)
	}
	t.granted -= int(n)
	t.dev.Unread.Redeem(int(n))
	return nil
}

func (t *trunk) endAllowance() {
	t.dev.Unread.Redeem(t.granted)
	t.granted = 0
	t.timer.Stop()
}
