package pipe

import (
	"errors"
	"io"
	"sync"
	"sync/atomic"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/memfault"
	"github.com/goroce/roce/transport/internal/pages"
)

// The ways in which data or an end cannot follow what came before.
var (
	ErrAfterEnd   = errors.New("it sent data after its end")
	ErrOutOfOrder = errors.New("it sent data out of order")
	ErrSecondEnd  = errors.New("it ended twice")
)

// An Inbox holds what has arrived until Read takes it. While a Read waits, data goes straight
// into its buffer instead. It is safe for concurrent use.
type Inbox struct {
	Gate
	Account engine.Account

	// Woken counts the calls of Read that have been given data and have not run yet.
	Woken *atomic.Int32

	mu     sync.Mutex
	placed uint64 // bytes so far, without a gap
	unread pages.Queue

	// One run of data may come ahead of its turn.
	early   pages.Queue
	earlyAt uint64

	ended   bool
	final   uint64 // the length of the stream, once it has ended
	failure error

	waiting []byte // the buffer of the Read that is asleep, if any
	filled  int    // of that buffer
	called  bool   // that Read has been woken for data
}

// Init must come before any other call.
func (in *Inbox) Init() {
	in.Gate.Init()
	in.unread.Account, in.early.Account = &in.Account, &in.Account
}

// Put takes the data at an offset, and reports whether the stream is then complete. If more
// follows at once, a waiting Read is left asleep until that has come or its buffer is full.
func (in *Inbox) Put(offset uint64, p []byte, more bool) (complete bool, err error) {
	in.mu.Lock()
	defer in.mu.Unlock()
	end := offset + uint64(len(p))
	switch hasEarly := in.early.Len() > 0; {
	case in.failure != nil || in.IsClosed():
		return false, nil
	case in.ended && end > in.final:
		return false, ErrAfterEnd
	case offset == in.placed && (!hasEarly || end <= in.earlyAt):
		in.place(p)
		in.takeEarly()
	case offset > in.placed && !hasEarly:
		in.earlyAt = offset
		_ = in.early.Append(p) // only the application's memory can fault
	case hasEarly && offset == in.earlyAt+uint64(in.early.Len()):
		_ = in.early.Append(p)
	default:
		return false, ErrOutOfOrder
	}
	if in.unread.Len() > 0 || in.filled > 0 && (!more || in.filled == len(in.waiting)) {
		in.callReader()
	}
	return in.isComplete(), nil
}

func (in *Inbox) place(p []byte) {
	in.placed += uint64(len(p))
	if in.waiting != nil && in.unread.Len() == 0 {
		n, _ := memfault.Copy(in.waiting[in.filled:], p) // Read will meet a fault again, and report it
		in.filled, p = in.filled+n, p[n:]
	}
	if len(p) > 0 {
		_ = in.unread.Append(p)
	}
}

func (in *Inbox) takeEarly() {
	if in.early.Len() > 0 && in.placed == in.earlyAt {
		for part := range in.early.Slices(0, in.early.Len()) {
			in.place(part)
		}
		in.early.Discard(in.early.Len())
	}
}

func (in *Inbox) callReader() {
	if in.waiting == nil || in.called {
		return
	}
	in.called = true
	in.Woken.Add(1)
	in.Wake()
}

// End notes the length of the stream, and reports whether all of it has come.
func (in *Inbox) End(final uint64) (complete bool, err error) {
	in.mu.Lock()
	defer in.mu.Unlock()
	switch {
	case in.failure != nil: // an end that follows a violation must not pass for EOF
		return false, nil
	case in.ended && final != in.final:
		return false, ErrSecondEnd
	case final < in.placed, in.early.Len() > 0 && final < in.earlyAt+uint64(in.early.Len()):
		return false, ErrAfterEnd
	}
	in.ended, in.final = true, final
	in.Wake()
	return in.isComplete(), nil
}

func (in *Inbox) isComplete() bool { return in.ended && in.placed == in.final }

// Fail has Read return err after what has arrived, unless the stream was complete. It
// returns the first error that it was given.
func (in *Inbox) Fail(err error) error {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.failure == nil && err != nil {
		in.failure = err
		in.Wake()
	}
	return in.failure
}

// Progress returns how many bytes have arrived without a gap, and how many of those wait.
func (in *Inbox) Progress() (placed uint64, unread int) {
	in.mu.Lock()
	defer in.mu.Unlock()
	return in.placed, in.unread.Len()
}

// Read waits for data, and moves some into p. Nothing touches p once it has returned.
func (in *Inbox) Read(p []byte) (int, error) {
	in.Enter()
	defer in.Leave()
	for {
		if err := in.Err(); err != nil || len(p) == 0 {
			return 0, err
		}
		if n, err := in.takeOrLend(p); n > 0 || err != nil {
			return n, err
		}
		in.Sleep()
		if n := in.takeBack(); n > 0 {
			return n, nil
		}
	}
}

// takeOrLend moves unread data into p. If there is none yet, it leaves p to be filled.
func (in *Inbox) takeOrLend(p []byte) (int, error) {
	in.mu.Lock()
	defer in.mu.Unlock()
	switch {
	case in.unread.Len() > 0:
		return in.unread.Take(p)
	case in.IsClosed(): // the data may have been discarded, so this is no EOF
		return 0, in.Err()
	case in.isComplete():
		return 0, io.EOF
	case in.failure == nil:
		in.waiting = p
	}
	return 0, in.failure
}

// takeBack ends the loan of a buffer, and returns how much of it was filled.
func (in *Inbox) takeBack() (filled int) {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.called {
		in.Woken.Add(-1)
	}
	filled, in.waiting, in.filled, in.called = in.filled, nil, 0, false
	return filled
}

// Discard frees the unread data of an inbox that has been closed.
func (in *Inbox) Discard() {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.unread.Discard(in.unread.Len())
	in.early.Discard(in.early.Len())
}
