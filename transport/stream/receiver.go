package stream

import (
	"io"
	"sync/atomic"
	"time"

	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/transport/stream/internal/framing"
)

const (
	// Credit travels alone from a 4th of the window, and rides with data from a 4th of that.
	aloneShare, rideShare = 4, 4

	// A default window grows to what is read in so many round trips: one for the data's way,
	// and the rest for growth and for the time in which a loss is repaired.
	windowTrips = 8
)

// A receiver is the flow control of the half of a stream that Read uses.
type receiver struct {
	owed atomic.Int64 // bytes that Read has taken, and the peer is yet to hear of

	window   int    // 0 until the stream is configured
	reported uint64 // how much the peer has been told was read

	// The start of the time over which the rate of reading is being taken.
	since         time.Time
	reportedSince uint64
}

func (c *Conn) configure(cfg Config) {
	c.cfg, c.window = cfg, cfg.window()
	c.in.account.Open(&c.trunk.dev.Unread, cfg.isFixed())
}

func (c *Conn) terms() framing.Terms {
	return framing.Terms{Window: c.cfg.window(), Assured: c.trunk.dev.Unread.Exempts(c.cfg.isFixed())}
}

// admit checks a record of data against the stream's credit, and returns its offset.
func (c *Conn) admit(r framing.Record) (offset uint64, err error) {
	offset = framing.Widen(r.A, c.reported)
	switch unread := offset + uint64(r.B) - c.reported; {
	case unread > uint64(c.window):
		return 0, framing.Violation("it wrote beyond its credit")
	case unread > uint64(assuredBy(c.terms())) && r.Flags&framing.Allowed == 0:
		return 0, framing.Violation("it wrote beyond the assured part of its credit")
	}
	return offset, nil
}

// Read reads what has arrived, and waits if there is nothing. After all the data it
// returns [io.EOF] if the peer closed its side, or else why the connection ended.
func (c *Conn) Read(p []byte) (int, error) {
	n, err := c.in.read(p, c.trunk.quick.Task())
	if n > 0 && c.owed.Add(int64(n)) >= c.mostOwed() {
		t := c.trunk
		t.mu.Lock()
		defer t.mu.Unlock()
		c.sendCredit()
		t.advanceSoon()
	}
	if err == io.EOF { //nolint:errorlint // only the stream's own end is one
		return n, err
	}
	return n, c.wrap("read", err)
}

// mostOwed is never more than the assured part of the window, or a sender without an
// allowance would wait for ever.
func (c *Conn) mostOwed() int64 { return int64(min(c.cfg.window()/aloneShare, framing.AssuredBytes)) }

// creditAlong adds credit to a write, which spares it a send of its own later.
func (c *Conn) creditAlong() {
	if c.owed.Load() >= c.mostOwed()/rideShare {
		c.sendCredit()
	}
}

func (c *Conn) sendCredit() {
	if owed := c.owed.Swap(0); owed > 0 && c.failure == nil {
		c.reported += uint64(owed)
		c.trunk.send(framing.Record{Kind: framing.Credit, Stream: c.id, A: uint32(owed), B: uint32(c.grow())})
	}
}

// grow fits a default window to the path, as TCP's dynamic right-sizing does, and returns by
// how much it has grown. It never shrinks, since only the data that waits takes memory.
func (c *Conn) grow() int {
	trip, elapsed := c.trunk.path.View().LeastRTT, time.Since(c.since)
	if c.cfg.isFixed() || elapsed < trip || trip == 0 {
		return 0
	}
	perTrip := float64(c.reported-c.reportedSince) * float64(trip) / float64(elapsed)
	growth := max(0, int(min(windowTrips*perTrip, path.MaxWindow))-c.window)
	c.window, c.since, c.reportedSince = c.window+growth, time.Now(), c.reported
	return growth
}
