package stream

import (
	"io"
	"net"
	"sync"
	"sync/atomic"

	"github.com/goroce/roce/internal/sched"
	"github.com/goroce/roce/internal/verbs"
	"github.com/goroce/roce/transport/internal/conn"
	"github.com/goroce/roce/transport/stream/internal/framing"
)

var errAfterEnd = framing.Violation("it sent data after its end")

// A reassembler puts what arrives for a stream in order, and holds it until Read takes it. It has a
// lock of its own, so that no copy holds up the trunk. It is safe for concurrent use.
type reassembler struct {
	gate
	account conn.Account
	woken   *atomic.Int32 // the trunk's

	mu      sync.Mutex
	placed  uint64 // bytes so far, without a gap
	unread  conn.Unread
	early   conn.Pages // one run of data may come ahead of its turn
	earlyAt uint64
	ended   bool
	final   uint64 // the length of the stream, once it has ended
	failure error
	called  bool // the Read that has lent its buffer has been woken for data
}

// put takes the data at an offset, and reports whether the stream is then complete. If more
// follows at once, a waiting Read is left asleep until that has come or its buffer is full.
func (r *reassembler) put(offset uint64, p verbs.Payloads, more bool) (complete bool, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	end := offset + uint64(p.Len())
	switch hasEarly := r.early.Len() > 0; {
	case r.failure != nil || r.closed.Load():
		return false, nil
	case r.ended && end > r.final:
		return false, errAfterEnd
	case offset == r.placed && (!hasEarly || end <= r.earlyAt):
		r.unread.Put(p)
		if r.placed = end; hasEarly && end == r.earlyAt {
			r.placeEarly()
		}
	case offset > r.placed && !hasEarly, hasEarly && offset == r.earlyEnd():
		r.earlyAt = offset - uint64(r.early.Len())
		r.early.Put(p)
	default:
		return false, framing.Violation("it sent data out of order")
	}
	if lent, full := r.unread.Lent(); lent && !r.called && r.unread.Len() > 0 && (full || !more) {
		r.called = true
		r.woken.Add(1)
		r.wake()
	}
	return r.isComplete(), nil
}

func (r *reassembler) earlyEnd() uint64 { return r.earlyAt + uint64(r.early.Len()) }

func (r *reassembler) placeEarly() {
	for part := range r.early.Slices(0, r.early.Len()) {
		r.unread.Put(verbs.Payload(part))
	}
	r.placed = r.earlyEnd()
	r.early.Truncate(0)
}

// end notes the length of the stream, and reports whether all of it has come.
func (r *reassembler) end(final uint64) (complete bool, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case r.failure != nil: // an end that follows a violation must not pass for EOF
		return false, nil
	case r.ended && final != r.final:
		return false, framing.Violation("it ended twice")
	case final < r.placed, r.early.Len() > 0 && final < r.earlyEnd():
		return false, errAfterEnd
	}
	r.ended, r.final = true, final
	r.wake()
	return r.isComplete(), nil
}

func (r *reassembler) isComplete() bool { return r.ended && r.placed == r.final }

// fail has Read return err after what has arrived, unless the stream was complete.
func (r *reassembler) fail(err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.failure = err
	r.wake()
}

// received returns the low bits of how many bytes have arrived without a gap.
func (r *reassembler) received() uint32 {
	r.mu.Lock()
	defer r.mu.Unlock()
	return uint32(r.placed)
}

// read waits for data, and moves some into p. Nothing touches p once it has returned.
func (r *reassembler) read(p []byte, lanes *sched.Task) (int, error) {
	r.enter()
	defer r.leave()
	for {
		if err := r.err(); err != nil || len(p) == 0 {
			return 0, err
		}
		if n, err := r.takeOrLend(p); n > 0 || err != nil {
			return n, err
		}
		r.sleep(lanes)
		if n := r.takeBack(); n > 0 {
			return n, nil
		}
	}
}

// takeOrLend moves unread data into p. If there is none yet, it leaves p to be filled.
func (r *reassembler) takeOrLend(p []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case r.unread.Len() > 0:
		return r.unread.Take(p)
	case r.closed.Load(): // the data may have been discarded, so this is no EOF
		return 0, net.ErrClosed
	case r.isComplete():
		return 0, io.EOF
	case r.failure == nil:
		r.unread.Lend(p)
	}
	return 0, r.failure
}

// takeBack ends the loan of a buffer, and returns how much of it was filled.
func (r *reassembler) takeBack() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.called {
		r.called = false
		r.woken.Add(-1)
	}
	return len(r.unread.Return())
}

// discard ends reading, and frees the unread data.
func (r *reassembler) discard() {
	r.close()
	r.mu.Lock()
	defer r.mu.Unlock()
	r.unread.Discard()
	r.early.Truncate(0)
}
