package transport

import (
	"context"
	"errors"
	"sync"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport/internal/conn"
)

// A Message is what [Conn.Recv] returns. It is either a message or the notice of a [Conn.WriteImm].
type Message struct {
	_ struct{} // keyed literals only

	Op   qp.Opcode // what the peer did: [qp.Send], [qp.SendImm] or [qp.WriteImm]
	Data []byte    // of a Send or SendImm
	Imm  uint32    // of a SendImm or WriteImm

	// Written is how many bytes a WriteImm placed in exposed memory. Once Recv has returned a
	// Message of any kind, all that the peer wrote up to that Message is visible.
	Written int
}

// Recv waits for the next message or immediate. A message is placed at the start of buf if it fits
// in len(buf), and otherwise in a new slice, so buf may be nil. A message that comes while Recv
// waits is received straight into buf, so any part of buf may have changed, whatever Recv returns.
// Nothing touches buf after Recv has returned.
//
// If ctx ends first, no message is lost. Once the connection has ended, Recv still returns the
// messages that had arrived, and then an error with the reason. If buf has a memory fault, Recv
// returns the message in a new slice, together with a [qp.LocalProtectionError].
func (c *Conn) Recv(ctx context.Context, buf []byte) (Message, error) {
	select {
	case c.recvTurn <- struct{}{}: // a waiting message is returned even if ctx has ended
	default:
		select {
		case c.recvTurn <- struct{}{}:
		case <-ctx.Done():
			return Message{}, c.opError("receive", ctx.Err())
		}
	}
	m, err := c.receiveNext(ctx, buf)
	<-c.recvTurn
	return m, c.opError("receive", err)
}

// receiveNext is Recv for the one caller whose turn it is.
func (c *Conn) receiveNext(ctx context.Context, buf []byte) (Message, error) {
	if c.closed.Load() {
		return Message{}, errConnClosed
	}
	var done [1]qp.Completion
	slot := &c.messages.slots[c.nextSlot]
	c.messages.mu.Lock()
	slot.Lend(buf)
	c.messages.mu.Unlock()
	if _, err := c.end.CQ.Wait(ctx, done[:]); err != nil {
		c.messages.mu.Lock()
		fault := slot.Recall()
		c.messages.mu.Unlock()
		if fault != nil {
			return Message{}, &qp.Error{Status: qp.LocalProtectionError, Cause: fault}
		}
		if ctx.Err() == nil { // the CQ is destroyed, and the connection's error tells why
			<-c.qpConn.Done()
			err = c.qpConn.Err()
		}
		return Message{}, err
	}
	m, err := takeMessage(slot, &done[0], buf)
	slot.Return()
	slot.Discard()
	c.postRecv(c.nextSlot) // even after a failure, so that every later call gets a completion
	c.nextSlot = (c.nextSlot + 1) % c.cfg.RecvDepth
	return m, err
}

var errBufferVanished = errors.New("a buffer was unmapped while Recv was filling it")

// takeMessage returns what a completed receive has brought.
func takeMessage(slot *conn.Unread, done *qp.Completion, buf []byte) (Message, error) {
	switch {
	case done.Err != nil:
		return Message{}, done.Err
	case done.Op == qp.CompletedRecvWriteImm:
		return Message{Op: qp.WriteImm, Imm: done.Imm, Written: done.Len}, nil
	case slot.Len() != done.Len:
		return Message{}, &qp.Error{Status: qp.LocalProtectionError, Cause: errBufferVanished}
	case len(buf) < done.Len:
		buf = make([]byte, done.Len)
	}
	m := Message{Op: qp.Send, Data: buf[:done.Len]}
	if done.Flags&qp.WithImm != 0 {
		m.Op, m.Imm = qp.SendImm, done.Imm
	}
	if _, err := slot.Take(m.Data); err != nil {
		m.Data = make([]byte, done.Len)
		_, _ = slot.Take(m.Data) // what buf has of it was just written, and so is readable
		return m, &qp.Error{Status: qp.LocalProtectionError, Cause: err}
	}
	return m, nil
}

func (c *Conn) postRecv(slot int) {
	span := c.end.Region.Span(slot*c.cfg.MaxMessage, c.cfg.MaxMessage)
	// There is always room, and a queue pair that is gone needs no receives.
	_, _ = c.end.QP.PostRecv(qp.RecvWR{ID: uint64(slot), SGL: []mr.Span{span}})
}

// discardMessages frees the unread messages of a connection that is closed.
func (c *Conn) discardMessages() {
	c.recvTurn <- struct{}{} // a Recv that still waits needs its slot
	defer func() { <-c.recvTurn }()
	c.messages.mu.Lock()
	defer c.messages.mu.Unlock()
	for slot := range c.messages.slots {
		c.messages.slots[slot].Discard()
	}
}

// messages is the [mr.Store] behind a Conn's receives. It has a slot for each, which holds one
// message. The receives complete in order, starting again after the last.
type messages struct {
	slotSize int
	account  conn.Account

	mu    sync.Mutex // guards a slot until its receive has completed
	slots []conn.Unread
}

func (*messages) ReadAt([]byte, int64) (int, error) { return 0, errors.ErrUnsupported }

// WriteAt stores a part of a message. It relies on the packets of a message being placed in order.
func (m *messages) WriteAt(p []byte, offset int64) (int, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.slots[int(offset)/m.slotSize].Put(p)
	return len(p), nil
}
