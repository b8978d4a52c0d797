package transport

import (
	"context"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport/internal/pages"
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
	if c.discarding.Load() {
		return Message{}, errConnClosed
	}
	var completions [1]qp.Completion
	c.inbox.lend(c.nextSlot, buf)
	if _, err := c.ch.RecvCQ.Wait(ctx, completions[:]); err != nil {
		if fault := c.inbox.recall(); fault != nil {
			return Message{}, &qp.Error{Status: qp.LocalProtectionError, Cause: fault}
		}
		if ctx.Err() == nil { // the CQ is destroyed, and the connection's error tells why
			<-c.qpConn.Done()
			err = c.qpConn.Err()
		}
		return Message{}, err
	}
	done := &completions[0]
	m, err := c.inbox.take(done, buf)
	c.nextSlot = (int(done.ID) + 1) % c.cfg.RecvDepth
	c.postRecv(int(done.ID)) // even after a failure, so that every later call gets a completion
	return m, err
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
	c.recvTurn <- struct{}{} // a Recv that still waits needs its completion
	defer func() { <-c.recvTurn }()
	var done [1]qp.Completion
	for {
		if n, _ := c.ch.RecvCQ.Poll(done[:]); n == 0 {
			return
		}
		c.inbox.discard(int(done[0].ID))
	}
}
