package transport

import (
	"errors"
	"sync"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/memfault"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport/internal/pages"
)

// An inbox is the [mr.Store] behind a Conn's receives. It has one slot for each receive, which
// holds one message. A slot belongs to the engine while its receive is posted, and then to the
// goroutine that takes its completion. The slots complete in order, starting again after the last.
type inbox struct {
	slotSize int
	account  engine.Account

	mu    sync.Mutex // guards the loan, and the slots that are posted
	slots []pages.Queue
	loan  loan
}

// A loan is the buffer of a Recv that waits for a slot. Arriving data goes straight into the
// buffer, which saves a copy. Room is left at the start for the bytes that the slot already holds.
type loan struct {
	slot     int
	buf      []byte // nil without a loan
	from, to int    // the part that has been filled
}

// UnreadAccount implements [engine.AccountHolder].
func (in *inbox) UnreadAccount() *engine.Account { return &in.account }

// WriteAt stores a part of a message. It relies on the packets of a message being placed in order.
func (in *inbox) WriteAt(p []byte, offset int64) (int, error) {
	in.mu.Lock()
	defer in.mu.Unlock()
	slot := int(offset) / in.slotSize
	if l := &in.loan; l.buf != nil && l.slot == slot {
		// If the buffer has a memory fault, Recv will meet the fault again and report it.
		if n, err := memfault.Copy(l.buf[l.to:], p); n == len(p) && err == nil {
			l.to += n
			return n, nil
		}
		if err := in.spill(); err != nil {
			return 0, err
		}
	}
	if err := in.slots[slot].Append(p); err != nil {
		return 0, err
	}
	return len(p), nil
}

func (*inbox) ReadAt([]byte, int64) (int, error) { return 0, errors.ErrUnsupported }

// lend makes the rest of a slot's message go into buf, as long as it fits, until take or recall.
func (in *inbox) lend(slot int, buf []byte) {
	in.mu.Lock()
	defer in.mu.Unlock()
	if held := in.slots[slot].Len(); held < len(buf) {
		in.loan = loan{slot: slot, buf: buf, from: held, to: held}
	}
}

// recall ends the loan without a message.
func (in *inbox) recall() error {
	in.mu.Lock()
	defer in.mu.Unlock()
	return in.spill()
}

// spill ends the loan, and moves the bytes that the lent buffer has received to the slot.
func (in *inbox) spill() error {
	l := in.loan
	if in.loan = (loan{}); l.to == l.from {
		return nil
	}
	return in.slots[l.slot].Append(l.buf[l.from:l.to])
}

// settle ends the loan now that its slot has completed, and returns how many bytes at the end of
// that slot's message are in the buffer.
func (in *inbox) settle() (placed int) {
	in.mu.Lock()
	defer in.mu.Unlock()
	placed, in.loan = in.loan.to-in.loan.from, loan{}
	return placed
}

func (in *inbox) discard(slot int) {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.slots[slot].Discard(in.slots[slot].Len())
}

// take empties the slot of a completed receive. If there is a loan, buf is its buffer.
func (in *inbox) take(done *qp.Completion, buf []byte) (Message, error) {
	placed, slot := in.settle(), &in.slots[done.ID]
	switch {
	case done.Err != nil:
		in.discard(int(done.ID))
		return Message{}, done.Err
	case done.Op == qp.CompletedRecvWriteImm:
		return Message{Op: qp.WriteImm, Imm: done.Imm, Written: done.Len}, nil
	case slot.Len()+placed != done.Len:
		in.discard(int(done.ID))
		return Message{}, &qp.Error{Status: qp.LocalProtectionError, Cause: errBufferVanished}
	case len(buf) < done.Len:
		buf = make([]byte, done.Len)
	}
	m := Message{Op: qp.Send, Data: buf[:done.Len]}
	if done.Flags&qp.WithImm != 0 {
		m.Op, m.Imm = qp.SendImm, done.Imm
	}
	_, err := slot.Take(m.Data)
	if err != nil {
		// The message must not be lost, so it is returned in memory of its own.
		m.Data = make([]byte, done.Len)
		n, _ := slot.Take(m.Data)
		_, _ = memfault.Copy(m.Data[n:], buf[n:done.Len]) // this part was just written, so it is readable
		err = &qp.Error{Status: qp.LocalProtectionError, Cause: err}
	}
	return m, err
}

var errBufferVanished = errors.New("a buffer was unmapped while Recv was filling it")
