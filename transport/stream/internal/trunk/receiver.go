package trunk

import (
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
	windowTrips = 6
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

func (s *Stream) configure(opts Options) {
	s.opts, s.window, s.in.Account.Configured = opts, opts.Window, opts.Fixed
	s.in.Account.Open(s.trunk.eng)
}

func (s *Stream) terms() framing.Terms {
	return framing.Terms{Window: s.opts.Window, Assured: s.opts.Fixed && !s.trunk.eng.UnreadLimitIsSet}
}

// admit checks a record of data against the stream's credit, and returns its offset.
func (s *Stream) admit(r framing.Record) (offset uint64, err error) {
	offset = framing.Widen(r.A, s.reported)
	switch unread := offset + uint64(r.B) - s.reported; {
	case unread > uint64(s.window):
		return 0, framing.Violation("it wrote beyond its credit")
	case unread > uint64(assuredBy(s.terms())) && r.Flags&framing.Allowed == 0:
		return 0, framing.Violation("it wrote beyond the assured part of its credit")
	}
	return offset, nil
}

func (s *Stream) Read(p []byte) (int, error) {
	n, err := s.in.Read(p)
	if n > 0 && s.owed.Add(int64(n)) >= s.mostOwed() {
		t := s.trunk
		t.mu.Lock()
		defer t.mu.Unlock()
		s.sendCredit()
		t.advanceSoon()
	}
	return n, err
}

// mostOwed is never more than the assured part of the window, or a sender without an
// allowance would wait for ever.
func (s *Stream) mostOwed() int64 { return int64(min(s.opts.Window/aloneShare, framing.AssuredBytes)) }

// creditAlong adds credit to a write, which spares it a send of its own later.
func (s *Stream) creditAlong() {
	if s.owed.Load() >= s.mostOwed()/rideShare {
		s.sendCredit()
	}
}

func (s *Stream) sendCredit() {
	if owed := s.owed.Swap(0); owed > 0 && s.failure == nil {
		s.reported += uint64(owed)
		s.trunk.send(framing.Record{Kind: framing.Credit, Stream: s.id, A: uint32(owed), B: uint32(s.grow())})
	}
}

// grow fits a default window to the path, as TCP's dynamic right-sizing does, and returns by
// how much it has grown. It never shrinks, since only the data that waits takes memory.
func (s *Stream) grow() int {
	trip, elapsed := s.trunk.view().LeastRTT, time.Since(s.since)
	if s.opts.Fixed || elapsed < trip || trip == 0 {
		return 0
	}
	perTrip := float64(s.reported-s.reportedSince) * float64(trip) / float64(elapsed)
	growth := max(0, int(min(windowTrips*perTrip, path.MaxWindow))-s.window)
	s.window, s.since, s.reportedSince = s.window+growth, time.Now(), s.reported
	return growth
}
