package trunk

import (
	"slices"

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

// bulkLine is the streams that have data for the bulk lane.
type bulkLine struct {
	line        []*Stream // in the order of their turns
	peerIsReady bool      // its end of the lane is connected
	window      int       // the path's, when last looked at

	buffered     int // the bytes in the queues of all streams
	mostBuffered int // unless their own windows allow more
	unposted     int // the part of those that is in no frame yet

	headers [sendDepth][framing.RecordLen]byte // of the frames that are outstanding
	turns   uint
}

// lineUp gives s a turn, if it has a use for one.
func (t *Trunk) lineUp(s *Stream) {
	if !s.inLine && s.unposted > 0 {
		s.inLine, t.line = true, append(t.line, s)
	}
}

// frameBulk serves the line for as long as the lane has room.
func (t *Trunk) frameBulk() {
	if len(t.line) == 0 || !t.peerIsReady {
		return
	}
	view := t.view()
	t.window, t.mostBuffered = view.Window, int(min(bufferedTrips*view.Rate*view.LeastRTT.Seconds(), 3*float64(view.Window)))
	room, turn := framing.MaxWindow, framing.FullFrame(t.mtu)-framing.RecordLen
	if len(t.streams) > 1 {
		room = max(postedWindows*t.window, leastPosted)
		turn = min(turn, room/turnShare)
	}
	served := 0
	for ; served < len(t.line) && t.bulk.frames < maxFrames && t.bulk.unacked() < room; served++ {
		s := t.line[served]
		if s.inLine = false; t.takeTurn(s, turn) {
			t.lineUp(s)
		}
	}
	t.line = slices.Delete(t.line, 0, served)
}

// takeTurn makes a frame of up to n bytes of s, and reports whether it could. If not, an
// acknowledgement, credit or allowance will put s in line again.
func (t *Trunk) takeTurn(s *Stream, n int) bool {
	inFlight := s.queue.Len() - s.unposted
	if s.unposted == 0 || s.unposted < n && inFlight >= busyBytes && !s.ending {
		return false
	}
	n, assured := t.permit(s, min(n, s.unposted))
	if n == 0 {
		return false
	}
	l, header := &t.bulk, &t.headers[t.turns%sendDepth]
	t.turns++
	from := len(l.sgl)
	l.sgl, n = s.queue.Gather(append(l.sgl, mr.Bytes(header[:])), l.maxSGE-1, inFlight, n)
	framing.Record{
		Kind: framing.Data, Flags: framing.FlagIf(!assured, framing.Allowed), Stream: s.id,
		A: uint32(s.written - uint64(s.unposted)), B: uint32(n),
	}.Put(header)
	l.addFrame(from, framing.RecordLen+n)
	l.receipts = append(l.receipts, receipt{l.framed, s, n})
	if !assured {
		t.spend(n)
	}
	s.unposted, t.unposted = s.unposted-n, t.unposted-n
	return true
}
