package stream

import (
	"slices"

	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/transport/stream/internal/framing"
)

// This file is the sending half of the bulk lane. Each stream keeps its own data, and they
// take turns at posting a frame of it. All here runs with the trunk's lock held.

const (
	// With busyBytes of a stream in flight the path has work enough, and more waits to fill a frame.
	busyBytes = 512 << 10

	// What is posted can no longer be overtaken. So where streams share the lane, they post
	// only so many congestion windows, and at least leastPosted. That still covers the time
	// in which a loss is repaired.
	postedWindows = 2
	leastPosted   = 256 << 10

	// A turn is this part of what may be posted.
	turnShare = 4
)

// A bulkSender has the streams that have data for the bulk lane.
type bulkSender struct {
	turns       []*Conn // in their order
	peerIsReady bool    // its end of the lane is connected
	window      int     // the path's, when last looked at

	buffered     int // the bytes in the queues of all streams
	mostBuffered int // unless their own windows allow more

	headers [sendDepth][framing.RecordLen]byte // of the frames that are outstanding
}

// schedule gives c a turn, if it has a use for one.
func (t *trunk) schedule(c *Conn) {
	if !c.scheduled && c.unposted > 0 {
		c.scheduled, t.turns = true, append(t.turns, c)
	}
}

// frameBulk gives streams their turns for as long as the lane has room.
func (t *trunk) frameBulk() {
	if len(t.turns) == 0 || !t.peerIsReady {
		return
	}
	view := t.path.View()
	t.window, t.mostBuffered = view.Window, int(min(bufferedTrips*view.Rate*view.LeastRTT.Seconds(), 3*path.MaxWindow))
	room, turn := framing.MaxWindow, framing.MaxFrame-framing.RecordLen
	if len(t.streams) > 1 {
		room = max(postedWindows*t.window, leastPosted)
		turn = min(turn, room/turnShare)
	}
	served := 0
	for ; served < len(t.turns) && t.bulk.outstanding() < maxFrames && t.bulk.unacked() < room; served++ {
		c := t.turns[served]
		if c.scheduled = false; t.takeTurn(c, turn) {
			t.schedule(c)
		}
	}
	t.turns = slices.Delete(t.turns, 0, served)
}

// takeTurn makes a frame of up to n bytes of c, and reports whether it could. If not, an
// acknowledgement, credit or allowance will schedule c again.
func (t *trunk) takeTurn(c *Conn, n int) bool {
	inFlight := c.queue.Len() - c.unposted
	if c.unposted == 0 || c.unposted < n && inFlight >= busyBytes && !c.writeClosed {
		return false
	}
	n, assured := t.permit(c, min(n, c.unposted))
	if n == 0 {
		return false
	}
	l, header := &t.bulk, &t.headers[t.bulk.frames%sendDepth]
	from := len(l.sgl)
	l.sgl, n = c.queue.Gather(append(l.sgl, mr.Bytes(header[:])), l.MaxSGE-1, inFlight, n)
	framing.Record{
		Kind: framing.Data, Flags: framing.FlagIf(!assured, framing.Allowed), Stream: c.id,
		A: uint32(c.written - uint64(c.unposted)), B: uint32(n),
	}.Put(header)
	l.addFrame(from, framing.RecordLen+n)
	l.receipts = append(l.receipts, receipt{l.framed, c, n})
	if !assured {
		t.spend(n)
	}
	c.unposted -= n
	return true
}
