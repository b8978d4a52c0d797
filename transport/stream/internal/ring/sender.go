package ring

import (
	"cmp"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport/internal/channel"
	"github.com/goroce/roce/transport/internal/pages"
	"github.com/goroce/roce/transport/stream/internal/framing"
	"github.com/goroce/roce/transport/stream/internal/pipe"
)

const (
	// maxFrames may be outstanding. What is written meanwhile joins one later frame.
	maxFrames = 31

	// With busyBytes in flight the path has work enough, and data waits to fill a frame.
	busyBytes = 512 << 10

	// Credit rides on data from a 16th of the window, and travels alone from a 4th.
	rideShare, aloneShare = 16, 4

	// reapDelay is how long an idle stream may keep the page of its last write.
	reapDelay = 100 * time.Millisecond
)

// A sender buffers what is written, and posts it as frames. It takes no more than
// the peer has room for, so delivery never depends on the peer's program reading.
type sender struct {
	pipe.Gate
	ch     *channel.Channel
	ring   mr.Remote
	window int // our own
	frame  int // the length of a full one
	maxSGE int
	owed   atomic.Int64 // credit: bytes that Read has taken, and the peer is yet to hear of

	// needsCredit is set while Write waits for credit. That comes in order with the peer's
	// data, so the receiver must not make the peer wait meanwhile, whatever the device holds.
	needsCredit *atomic.Bool

	mu sync.Mutex
	// Positions in the stream. The queue holds what lies from acked to written.
	credited, acked, posted, written uint64

	queue       pages.Queue
	frames      int  // outstanding
	unsolicited int  // frames since the last solicited one
	starving    bool // Write has found no room
	ending      bool // no more may be written
	endPosted   bool
	flushed     chan struct{} // closed once the end is acknowledged, or never will be
	failure     error
	reaper      *time.Timer
	reaperSet   bool

	sgl  []mr.Span
	done [8]qp.Completion
}

// write waits until all of p is queued.
func (s *sender) write(p []byte) (n int, err error) {
	s.Enter()
	defer s.Leave()
	for {
		if err := s.Err(); err != nil {
			s.needsCredit.Store(false)
			return n, err
		}
		taken, err := s.put(p[n:])
		n += taken
		if err != nil || n == len(p) {
			return n, err
		}
		if taken == 0 {
			s.Sleep()
		}
	}
}

// put queues as much of p as there is room for, up to a frame.
func (s *sender) put(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.reap()
	switch {
	case s.ending:
		return 0, cmp.Or(s.Err(), pipe.ErrWriteClosed) // Close may have just done both
	case s.failure != nil:
		return 0, s.failure
	}
	n := min(len(p), s.frame, s.room())
	if err := s.queue.Append(p[:n]); err != nil {
		return 0, err
	}
	s.written += uint64(n)
	s.setStarving(n == 0 && len(p) > 0)
	s.advance(false)
	return n, nil
}

func (s *sender) setStarving(starving bool) {
	s.starving = starving
	s.needsCredit.Store(starving && s.written == s.credited+s.ring.Length)
}

func (s *sender) room() int {
	return min(int(s.credited+s.ring.Length-s.written), s.window-s.queue.Len())
}

// consumed notes that Read has freed n bytes of our ring.
func (s *sender) consumed(n int) {
	if s.owed.Add(int64(n)) >= int64(s.window/aloneShare) {
		s.poll()
	}
}

// credit notes that the peer has freed n bytes of its ring.
func (s *sender) credit(n uint32) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if used := s.posted - s.credited; uint64(n) > used {
		return framing.Violation("it returned %d bytes of credit, but only %d were in use", n, used)
	}
	s.credited += uint64(n)
	s.feedWriter()
	return nil
}

// end sends the end after what has been written.
func (s *sender) end() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ending {
		return nil
	}
	s.ending = true
	s.Wake()
	s.reap()
	s.advance(false)
	return s.failure
}

func (s *sender) poll() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.reap()
	s.advance(false)
}

func (s *sender) onIdle() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.reaperSet = false
	s.advance(true)
}

// advance posts what it can, and sees to it that the frames will be reaped. While
// nothing hangs on them the next write does that, so a ping-pong wakes nobody.
func (s *sender) advance(watch bool) {
	for {
		for s.failure == nil && s.frames < maxFrames && s.postFrame() {
		}
		if s.frames == 0 || s.failure != nil {
			break
		}
		if !watch && !s.awaitsACK() {
			if !s.reaperSet {
				s.reaperSet = true
				s.reaper.Reset(reapDelay)
			}
			break
		}
		s.ch.SendCQ.Arm()
		if !s.reap() {
			break
		}
	}
	if s.endPosted && s.frames == 0 {
		s.closeFlushed()
	}
}

func (s *sender) awaitsACK() bool {
	return s.starving || s.ending || s.posted < s.written || s.frames == maxFrames || s.queue.Pages() > 1
}

// postFrame posts the next frame, if one is due.
func (s *sender) postFrame() bool {
	offset, waiting, inFlight := s.posted%s.ring.Length, int(s.written-s.posted), int(s.posted-s.acked)
	n := min(waiting, s.frame, int(s.ring.Length-offset))
	if waiting < s.frame && inFlight >= busyBytes && !s.ending {
		n = 0
	}
	s.sgl, n = s.queue.Gather(s.sgl[:0], s.maxSGE, inFlight, n)
	defer clear(s.sgl)
	end, owed := s.ending && !s.endPosted && n == waiting, s.owed.Load()
	if n == 0 && !end && owed < int64(s.window/aloneShare) {
		return false
	}
	wr := qp.SendWR{Op: qp.WriteImm, Flags: qp.Signaled, Remote: s.ring.Slice(offset, uint64(n)), SGL: s.sgl}
	if end || owed >= int64(s.window/rideShare) {
		wr.Imm = uint32(owed)
		s.owed.Add(-owed)
	}
	if end {
		wr.Imm, s.endPosted = wr.Imm|endFlag, true
	}
	s.unsolicited++
	if wr.Imm != 0 || s.unsolicited == solicitEvery {
		wr.Flags, s.unsolicited = wr.Flags|qp.Solicited, 0
	}
	if _, err := s.ch.QP.PostSend(wr); err != nil {
		s.failLocked(err)
		return false
	}
	s.frames++
	s.posted += uint64(n)
	return true
}

// reap frees the frames that have completed, and reports whether there were any.
func (s *sender) reap() (found bool) {
	for s.frames > 0 {
		n, _ := s.ch.SendCQ.Poll(s.done[:]) // a queue ends only after its link
		for i := range s.done[:n] {
			if frame := &s.done[i]; frame.Err == nil { // stop follows a failure
				s.acked += uint64(frame.Len)
				s.queue.Discard(frame.Len)
			}
		}
		s.frames -= n
		found = found || n > 0
		if n < len(s.done) {
			break
		}
	}
	s.feedWriter()
	return found
}

func (s *sender) feedWriter() {
	if s.starving && s.room() > 0 {
		s.setStarving(false)
		s.Wake()
	}
}

// stop frees the queue once the queue pair has flushed its requests.
func (s *sender) stop(cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.reap()
	s.failLocked(cause)
	s.failure, s.frames = cause, 0
	s.queue.Discard(s.queue.Len())
	s.reaper.Stop()
}

func (s *sender) failLocked(err error) {
	if s.failure == nil {
		s.failure = err
		s.Wake()
		s.closeFlushed()
	}
}

func (s *sender) closeFlushed() {
	select {
	case <-s.flushed:
	default:
		close(s.flushed)
	}
}

// undelivered returns how many written bytes the peer is not known to have.
func (s *sender) undelivered() uint64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.written - max(s.acked, s.credited)
}
