package stream

import (
	"errors"
	"io"
	"sync"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport/internal/pages"
)

// A receiver is the ring that the peer writes to, as an [mr.Store]. The peer must
// fill it in order, so only the unread bytes need memory, and they can be read as
// soon as they are placed: the engine wakes Read itself.
type receiver struct {
	gate
	window  int
	account engine.Account

	mu       sync.Mutex
	unread   pages.Queue
	placed   uint64 // bytes so far
	framed   uint64 // those of them whose frames have completed
	ended    bool   // the peer has sent its last data
	starving bool   // Read has found nothing
	failure  error
}

func (r *receiver) init(cfg Config) {
	r.gate.init()
	r.window, r.account.Configured, r.unread.Account = cfg.window(), cfg.Window != 0, &r.account
}

// UnreadAccount implements [engine.AccountHolder].
func (r *receiver) UnreadAccount() *engine.Account { return &r.account }

// WriteAt takes one packet's data, within a step of the queue pair.
func (r *receiver) WriteAt(p []byte, offset int64) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch next := r.placed % uint64(r.window); {
	case r.ended:
		r.failLocked(violation("it sent data after its end"))
	case uint64(offset) != next:
		r.failLocked(violation("it wrote at offset %d of the ring instead of %d", offset, next))
	case len(p) > r.window-r.unread.Len():
		r.failLocked(violation("it wrote beyond its credit"))
	}
	if r.failure != nil {
		return 0, r.failure
	}
	if err := r.unread.Append(p); err != nil {
		return 0, err
	}
	r.placed += uint64(len(p))
	if r.starving {
		r.starving = false
		r.wake()
	}
	return len(p), nil
}

func (*receiver) ReadAt([]byte, int64) (int, error) { return 0, errors.ErrUnsupported }

// complete checks a frame whose data has been placed, and notes an end.
func (r *receiver) complete(frame *qp.Completion) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.framed += uint64(frame.Len)
	switch {
	case r.failure != nil: // an end that follows a violation must not pass for EOF
		return r.failure
	case frame.Op != qp.CompletedRecvWriteImm:
		return violation("it sent a message")
	case frame.Imm&endFlag == 0:
		return nil
	case r.ended:
		return violation("it ended twice")
	case r.placed != r.framed:
		return violation("it wrote %d bytes outside its frames or after its end", r.placed-r.framed)
	}
	r.ended = true
	r.wake()
	return nil
}

// fail has Read return err once the ring is empty, unless the data was complete.
// It returns the first error that it was given.
func (r *receiver) fail(err error) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.failLocked(err)
	return r.failure
}

func (r *receiver) failLocked(err error) {
	if r.failure == nil {
		r.failure = err
		r.wake()
	}
}

// read waits for data, and moves some into p.
func (r *receiver) read(p []byte) (int, error) {
	r.enter()
	defer r.leave()
	for {
		if err := r.err(); err != nil || len(p) == 0 {
			return 0, err
		}
		if n, err := r.take(p); n > 0 || err != nil {
			return n, err
		}
		r.sleep()
	}
}

func (r *receiver) take(p []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case r.unread.Len() > 0:
		return r.unread.Take(p)
	case r.closed.Load(): // the data may have been discarded, so this is no EOF
		return 0, r.err()
	case r.ended:
		return 0, io.EOF
	}
	r.starving = true
	return 0, r.failure
}

// discard frees the unread data of a closed stream.
func (r *receiver) discard() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.unread.Discard(r.unread.Len())
}
