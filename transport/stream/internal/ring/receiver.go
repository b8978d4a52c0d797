package ring

import (
	"errors"
	"sync"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport/stream/internal/framing"
	"github.com/goroce/roce/transport/stream/internal/pipe"
)

// A receiver is the ring that the peer writes to, as an mr.Store. The peer must
// fill it in order, so only the unread bytes need memory, and they can be read as
// soon as they are placed: the engine wakes Read itself.
type receiver struct {
	pipe.Inbox
	window int

	mu     sync.Mutex
	placed uint64 // bytes so far
	framed uint64 // those of them whose frames have completed
	ended  bool   // the peer has sent its last data
}

// UnreadAccount implements [engine.AccountHolder].
func (r *receiver) UnreadAccount() *engine.Account { return &r.Account }

// WriteAt takes one packet's data, within a step of the queue pair.
func (r *receiver) WriteAt(p []byte, offset int64) (_ int, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	_, unread := r.Progress()
	switch next := r.placed % uint64(r.window); {
	case r.ended:
		err = framing.Violation("%v", pipe.ErrAfterEnd)
	case uint64(offset) != next:
		err = framing.Violation("it wrote at offset %d of the ring instead of %d", offset, next)
	case len(p) > r.window-unread:
		err = framing.Violation("it wrote beyond its credit")
	}
	if err = r.Fail(err); err != nil {
		return 0, err
	}
	_, err = r.Put(r.placed, p, false)
	r.placed += uint64(len(p))
	return len(p), err
}

func (*receiver) ReadAt([]byte, int64) (int, error) { return 0, errors.ErrUnsupported }

// complete checks a frame whose data has been placed, and notes an end.
func (r *receiver) complete(frame *qp.Completion) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.framed += uint64(frame.Len)
	switch {
	case frame.Op != qp.CompletedRecvWriteImm:
		return framing.Violation("it sent a message")
	case frame.Imm&endFlag == 0:
		return nil
	case r.ended:
		return framing.Violation("%v", pipe.ErrSecondEnd)
	case r.placed != r.framed:
		return framing.Violation("it wrote %d bytes outside its frames or after its end", r.placed-r.framed)
	}
	r.ended = true
	_, err := r.End(r.placed)
	return err
}
