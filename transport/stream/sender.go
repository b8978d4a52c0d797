package stream

import (
	"cmp"
	"fmt"
	"io"
	"syscall"
	"time"

	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/transport/internal/conn"
	"github.com/goroce/roce/transport/stream/internal/framing"
)

const (
	// maxCopy is the most that a Write copies at a time, since it holds the trunk's lock. It makes
	// a frame that one step can send.
	maxCopy = path.Burst - framing.RecordLen

	// On a long path a default stream may buffer more than its window, for as long as all the
	// trunk's streams together have less than the path carries in so many round trips. On a short
	// path more would only push the data out of the processor's cache before it is sent.
	bufferedTrips = 8
)

var errWriteClosed error = errnoError{fmt.Errorf("after CloseWrite: %w", io.ErrClosedPipe), syscall.EPIPE}

// A sender is the half of a stream that Write uses. It takes no more than the peer has room
// for, so delivery does not depend on the peer's program reading.
//
// A stream moves to the bulk lane when it has much to send, and returns to the quick one only
// when all is acknowledged. So the peer never has more than one run of data ahead of its turn.
type sender struct {
	// Offsets in the stream.
	written  uint64
	credited uint64 // the peer has read this much
	known    uint64 // it has said that it has this much; final once the stream has stopped
	quickEnd uint64 // of the latest data on the quick lane

	peerWindow, peerAssured int

	onQuick  int        // unacknowledged bytes there
	queue    conn.Pages // and those for the bulk lane
	unposted int        // the end of that, which is in no frame yet

	scheduled, starved bool
	sleeping           bool // Write has found no room
}

func (c *Conn) setPeerTerms(peer framing.Terms) {
	c.peerWindow, c.peerAssured = peer.Window, assuredBy(peer)
}

func assuredBy(terms framing.Terms) int {
	if terms.Assured {
		return terms.Window
	}
	return min(terms.Window, framing.AssuredBytes)
}

// Write copies p and returns without waiting for it to be acknowledged. It waits
// only while the peer has no room.
func (c *Conn) Write(p []byte) (n int, err error) {
	c.out.enter()
	defer c.out.leave()
	for {
		if err := c.out.err(); err != nil {
			return n, c.wrap("write", err)
		}
		taken, err := c.put(p[n:])
		n += taken
		if err != nil || n == len(p) {
			return n, c.wrap("write", err)
		}
		if taken == 0 {
			c.out.sleep(c.trunk.quick.Task())
		}
	}
}

// put queues as much of p as there is room for.
func (c *Conn) put(p []byte) (n int, err error) {
	t := c.trunk
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case c.writeClosed:
		return 0, cmp.Or(c.out.err(), errWriteClosed) // Close may have just done both
	case c.failure != nil || len(p) == 0:
		return 0, c.failure
	}
	switch n = min(len(p), c.credit(), c.space(), maxCopy); {
	case n <= 0:
		if c.sleeping = true; c.credit() > 0 {
			t.urgent = t.queueEnd()
		}
		t.advance()
		return 0, nil
	case c.isQuick(len(p)):
		err = c.putQuick(p[:n])
	default:
		err = c.putBulk(p[:n])
	}
	if err != nil {
		return 0, err
	}
	return n, nil
}

// credit returns how much more the peer has room for.
func (c *Conn) credit() int { return c.peerWindow - int(c.written-c.credited) }

// space returns how much more may wait to be acknowledged.
func (c *Conn) space() int {
	space := c.cfg.window() - c.onQuick - c.queue.Len()
	if c.cfg.isFixed() {
		return space
	}
	return max(space, c.trunk.mostBuffered-c.trunk.buffered)
}

// isQuick reports whether the next n bytes belong on the quick lane.
func (c *Conn) isQuick(n int) bool {
	usedBulk := c.quickEnd < c.written
	return (!usedBulk || c.onQuick+c.queue.Len() == 0) &&
		n <= quickBytes-c.onQuick && n <= c.peerAssured-int(c.written-c.credited)
}

func (c *Conn) putQuick(p []byte) error {
	t := c.trunk
	if c.creditAlong(); c.quickEnd == c.written { // or else this is likely the head of more bulk
		t.path.NoteShortMessage()
	}
	if err := t.sendData(framing.Record{Kind: framing.Data, Stream: c.id, A: uint32(c.written), B: uint32(len(p))}, p); err != nil {
		return err
	}
	t.expect(c, len(p))
	c.written += uint64(len(p))
	c.quickEnd, c.onQuick = c.written, c.onQuick+len(p)
	t.advanceSoon()
	return nil
}

func (c *Conn) putBulk(p []byte) error {
	t := c.trunk
	defer t.advance()
	t.copying.Store(true)
	defer t.copying.Store(false)
	if err := c.queue.Append(p); err != nil {
		return err
	}
	c.written += uint64(len(p))
	c.unposted, t.buffered = c.unposted+len(p), t.buffered+len(p)
	t.schedule(c)
	return nil
}

func (c *Conn) receiveCredit(r framing.Record) error {
	if sent := c.written - uint64(c.unposted) - c.credited; uint64(r.A) > sent {
		return framing.Violation("it returned %d bytes of credit, but only %d were in use", r.A, sent)
	}
	if int64(r.B) > int64(framing.MaxWindow-c.peerWindow) {
		return framing.Violation("it widened a window of %d bytes by %d", c.peerWindow, r.B)
	}
	c.credited += uint64(r.A)
	c.peerWindow += int(r.B)
	c.trunk.schedule(c)
	c.feedWriter()
	return nil
}

// noteReceived takes the peer's word for how much has arrived, since that can come just ahead
// of the acknowledgement.
func (c *Conn) noteReceived(low uint32) { c.known = min(framing.Widen(low, c.credited), c.written) }

// settleQuick takes the acknowledgement of so many bytes, or with 0 of an end.
func (c *Conn) settleQuick(bytes int) {
	if c.onQuick -= bytes; bytes == 0 {
		c.ends--
	}
	c.settle()
}

func (c *Conn) settleBulk(bytes int) {
	c.queue.Discard(bytes)
	c.trunk.buffered -= bytes
	c.trunk.schedule(c)
	c.settle()
}

func (c *Conn) settle() {
	if c.feedWriter(); !c.closing {
		return
	}
	if c.settledAt = time.Now(); c.isFlushed() {
		c.endFlush()
	}
}

// delivered returns the offset up to which the peer is known to have the stream.
func (c *Conn) delivered() uint64 {
	switch {
	case c.failure != nil:
		return c.known
	case c.onQuick > 0:
		return max(c.known, c.credited, c.quickEnd-uint64(c.onQuick))
	}
	return max(c.known, c.credited, c.written-uint64(c.queue.Len()))
}

// dropUnposted frees the data that will never be sent. What is posted stays until it is acknowledged.
func (c *Conn) dropUnposted() {
	c.queue.Truncate(c.queue.Len() - c.unposted)
	c.trunk.buffered, c.unposted = c.trunk.buffered-c.unposted, 0
}

func (c *Conn) feedWriter() {
	if c.sleeping && (c.failure != nil || min(c.credit(), c.space()) > 0) {
		c.sleeping = false
		c.out.wake()
	}
}
