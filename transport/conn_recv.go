package transport

import (
	"context"
	"errors"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport/internal/pages"
)

// A Message is what [Conn.Recv] returns: a message, or the news of a WRITE with
// immediate.
type Message struct {
	_ struct{} // keyed literals only

	Op   qp.Opcode // what the peer did: [qp.Send], [qp.SendImm] or [qp.WriteImm]
	Data []byte    // of a Send or SendImm
	Imm  uint32    // of a SendImm or WriteImm

	// Written is how many bytes a WriteImm placed in exposed memory. They, and all
	// that the peer wrote before any message, are visible once Recv has returned.
	Written int
}

// Recv waits for the next message or immediate. A message is placed at the start
// of buf if it fits in len(buf), and otherwise in a new slice, so buf may be nil.
// If ctx ends first, no message is lost. What arrived before the connection ended
// is still returned, and after that an error with the reason. If buf has a memory
// fault, the message comes in a new slice, beside a [qp.LocalProtectionError].
func (c *Conn) Recv(ctx context.Context, buf []byte) (Message, error) {
	if c.discarding.Load() {
		return Message{}, c.opError("receive", errConnClosed)
	}
	var completions [1]qp.Completion
	if _, err := c.ch.RecvCQ.Wait(ctx, completions[:]); err != nil {
		if ctx.Err() == nil { // the queue is gone, which says less than why
			<-c.qpConn.Done()
			err = c.qpConn.Err()
		}
		return Message{}, c.opError("receive", err)
	}
	done := &completions[0]
	m, err := c.inbox.take(done, buf)
	c.postRecv(int(done.ID)) // after a failure too, so that every later call finds one
	return m, c.opError("receive", err)
}

// openInbox posts all the receives.
func (c *Conn) openInbox() {
	c.inbox.slots = make([]pages.Queue, c.cfg.RecvDepth)
	for slot := range c.inbox.slots {
		c.inbox.slots[slot].Account = &c.inbox.account
		c.postRecv(slot)
	}
}

func (c *Conn) postRecv(slot int) {
	span := c.ch.Region.Span(slot*c.cfg.MaxMessage, c.cfg.MaxMessage)
	// There is always room, and a queue pair that is gone needs no receives.
	_, _ = c.ch.QP.PostRecv(qp.RecvWR{ID: uint64(slot), SGL: []mr.Span{span}})
}

// emptyInbox discards the unread messages of a connection that is closed.
func (c *Conn) emptyInbox() {
	var done [1]qp.Completion
	for {
		if n, _ := c.ch.RecvCQ.Poll(done[:]); n == 0 {
			return
		}
		slot := &c.inbox.slots[done[0].ID]
		slot.Discard(slot.Len())
	}
}

// An inbox is the [mr.Store] behind a Conn's receives. A slot belongs to the
// engine while it is posted, and then to whoever takes its completion.
type inbox struct {
	slotSize int
	slots    []pages.Queue
	account  engine.Account
}

// UnreadAccount implements [engine.AccountHolder].
func (in *inbox) UnreadAccount() *engine.Account { return &in.account }

// WriteAt relies on the packets of a message being placed in order.
func (in *inbox) WriteAt(p []byte, offset int64) (int, error) {
	if err := in.slots[int(offset)/in.slotSize].Append(p); err != nil {
		return 0, err
	}
	return len(p), nil
}

func (*inbox) ReadAt([]byte, int64) (int, error) { return 0, errors.ErrUnsupported }

// take empties the slot of a completed receive.
func (in *inbox) take(done *qp.Completion, buf []byte) (Message, error) {
	slot := &in.slots[done.ID]
	switch {
	case done.Err != nil:
		slot.Discard(slot.Len())
		return Message{}, done.Err
	case done.Op == qp.CompletedRecvWriteImm:
		return Message{Op: qp.WriteImm, Imm: done.Imm, Written: done.Len}, nil
	case len(buf) < done.Len:
		buf = make([]byte, done.Len)
	}
	m := Message{Op: qp.Send}
	n, err := slot.Take(buf)
	if err != nil {
		// The message must not be lost, so it is returned in memory of its own.
		buf = make([]byte, done.Len)
		n, _ = slot.Take(buf)
		err = &qp.Error{Status: qp.LocalProtectionError, Cause: err}
	}
	m.Data = buf[:n]
	if done.Flags&qp.WithImm != 0 {
		m.Op, m.Imm = qp.SendImm, done.Imm
	}
	return m, err
}
