package trunk

import (
	"cmp"

	"github.com/goroce/roce/transport/internal/pages"
	"github.com/goroce/roce/transport/stream/internal/framing"
	"github.com/goroce/roce/transport/stream/internal/pipe"
)

const (
	// maxCopy is the most that a Write copies at a time, since it holds the trunk's lock.
	maxCopy = 128 << 10

	// On a long path a default stream may buffer more than its window, for as long as all the
	// trunk's streams together have less than the path carries in so many round trips. On a short
	// path more would only push the data out of the processor's cache before it is sent.
	bufferedTrips = 6
)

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

	onQuick  int         // unacknowledged bytes there
	queue    pages.Queue // and those for the bulk lane
	unposted int         // the end of that, which is in no frame yet

	inLine, starved bool
	sleeping        bool // Write has found no room
	watching        bool // and an acknowledgement would make some
}

func (s *Stream) meet(peer framing.Terms) { s.peerWindow, s.peerAssured = peer.Window, assuredBy(peer) }

func assuredBy(terms framing.Terms) int {
	if terms.Assured {
		return terms.Window
	}
	return min(terms.Window, framing.AssuredBytes)
}

// Write waits until all of p is queued.
func (s *Stream) Write(p []byte) (n int, err error) {
	s.out.Enter()
	defer s.out.Leave()
	for {
		if err := s.out.Err(); err != nil {
			s.trunk.mu.Lock()
			defer s.trunk.mu.Unlock()
			s.setWatching(false)
			return n, err
		}
		taken, err := s.put(p[n:])
		n += taken
		if err != nil || n == len(p) {
			return n, err
		}
		if taken == 0 {
			s.out.Sleep()
		}
	}
}

// put queues as much of p as there is room for.
func (s *Stream) put(p []byte) (n int, err error) {
	t := s.trunk
	t.mu.Lock()
	defer t.mu.Unlock()
	s.setWatching(false)
	if t.reap() && len(t.line)+t.unframed() > 0 {
		t.ring() // others were waiting for that, and the completion will not tell serve
	}
	switch {
	case s.ending:
		return 0, cmp.Or(s.out.Err(), pipe.ErrWriteClosed) // Close may have just done both
	case s.failure != nil || len(p) == 0:
		return 0, s.failure
	}
	switch n = min(len(p), s.credit(), s.space(), maxCopy); {
	case n <= 0:
		s.sleeping = true
		s.setWatching(s.credit() > 0)
		t.advance()
		return 0, nil
	case s.isQuick(len(p)):
		err = s.putQuick(p[:n])
	default:
		err = s.putBulk(p[:n])
	}
	if err != nil {
		return 0, err
	}
	return n, nil
}

// credit returns how much more the peer has room for.
func (s *Stream) credit() int { return s.peerWindow - int(s.written-s.credited) }

// space returns how much more may wait to be acknowledged.
func (s *Stream) space() int {
	space := s.opts.Window - s.onQuick - s.queue.Len()
	if s.opts.Fixed {
		return space
	}
	return max(space, s.trunk.mostBuffered-s.trunk.buffered)
}

// isQuick reports whether the next n bytes belong on the quick lane.
func (s *Stream) isQuick(n int) bool {
	usedBulk := s.quickEnd < s.written
	return (!usedBulk || s.onQuick+s.queue.Len() == 0) &&
		n <= quickBytes-s.onQuick && n <= s.peerAssured-int(s.written-s.credited)
}

func (s *Stream) putQuick(p []byte) error {
	t := s.trunk
	s.creditAlong()
	if err := t.sendData(framing.Record{Kind: framing.Data, Stream: s.id, A: uint32(s.written), B: uint32(len(p))}, p); err != nil {
		return err
	}
	t.expect(s, len(p))
	s.written += uint64(len(p))
	s.quickEnd, s.onQuick = s.written, s.onQuick+len(p)
	t.advanceSoon()
	return nil
}

func (s *Stream) putBulk(p []byte) error {
	t := s.trunk
	if err := s.queue.Append(p); err != nil {
		return err
	}
	s.written += uint64(len(p))
	s.unposted, t.unposted, t.buffered = s.unposted+len(p), t.unposted+len(p), t.buffered+len(p)
	t.lineUp(s)
	t.advance()
	return nil
}

func (s *Stream) receiveCredit(r framing.Record) error {
	if sent := s.written - uint64(s.unposted) - s.credited; uint64(r.A) > sent {
		return framing.Violation("it returned %d bytes of credit, but only %d were in use", r.A, sent)
	}
	if int64(r.B) > int64(framing.MaxWindow-s.peerWindow) {
		return framing.Violation("it widened a window of %d bytes by %d", s.peerWindow, r.B)
	}
	s.credited += uint64(r.A)
	s.peerWindow += int(r.B)
	s.trunk.lineUp(s)
	s.feedWriter()
	return nil
}

// noteReceived takes the peer's word for how much has arrived, since that can come just ahead
// of the acknowledgement.
func (s *Stream) noteReceived(low uint32) { s.known = min(framing.Widen(low, s.credited), s.written) }

// settleQuick takes the acknowledgement of so many bytes, or with 0 of an end.
func (s *Stream) settleQuick(bytes int) {
	if s.onQuick -= bytes; bytes == 0 {
		s.ends--
	}
	s.settle()
}

func (s *Stream) settleBulk(bytes int) {
	s.queue.Discard(bytes)
	s.trunk.buffered -= bytes
	s.trunk.lineUp(s)
	s.settle()
}

func (s *Stream) settle() {
	s.feedWriter()
	if s.isFlushed() {
		s.endFlush()
	}
}

// delivered returns the offset up to which the peer is known to have the stream.
func (s *Stream) delivered() uint64 {
	switch {
	case s.failure != nil:
		return s.known
	case s.onQuick > 0:
		return max(s.known, s.credited, s.quickEnd-uint64(s.onQuick))
	}
	return max(s.known, s.credited, s.written-uint64(s.queue.Len()))
}

// dropUnposted frees the data that will never be sent. What is posted stays until it is acknowledged.
func (s *Stream) dropUnposted() {
	t := s.trunk
	s.queue.Truncate(s.queue.Len() - s.unposted)
	t.unposted, t.buffered, s.unposted = t.unposted-s.unposted, t.buffered-s.unposted, 0
}

func (s *Stream) feedWriter() {
	switch {
	case !s.sleeping:
	case s.failure != nil || min(s.credit(), s.space()) > 0:
		s.sleeping = false
		s.setWatching(false)
		s.out.Wake()
	default:
		s.setWatching(s.credit() > 0)
	}
}

func (s *Stream) setWatching(watching bool) {
	switch {
	case watching && !s.watching:
		s.trunk.watchers++
	case !watching && s.watching:
		s.trunk.watchers--
	}
	s.watching = watching
}
