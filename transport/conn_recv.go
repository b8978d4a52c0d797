package transport

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/goroce/roce/internal/chans"
	"github.com/goroce/roce/internal/verbs"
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
	m := &c.messages
	s := m.at(m.read.Load())
	m.mu.Lock()
	s.Lend(buf)
	m.mu.Unlock()
	for !m.hasUnread() {
		if err := c.awaitMessage(ctx); err != nil && !m.hasUnread() {
			m.mu.Lock()
			defer m.mu.Unlock()
			if fault := s.Recall(); fault != nil {
				err = &qp.Error{Status: qp.LocalProtectionError, Cause: fault}
			}
			return Message{}, err
		}
	}
	defer m.read.Add(1)
	return s.take(buf)
}

// awaitMessage waits until a message may have come, or returns why none will.
func (c *Conn) awaitMessage(ctx context.Context) error {
	c.end.Task().Await(c.messages.arrived, ctx.Done(), c.Done())
	select {
	case <-c.messages.arrived:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	case <-c.Done():
	}
	if !c.closed.Load() && conn.Await(ctx, c.qpConn.done) != nil { // a step may yet deliver the last messages
		return ctx.Err()
	}
	return &qp.Error{Status: qp.Flushed, Cause: context.Cause(c.qpConn.ended)}
}

// discardMessages frees the unread messages of a connection that is closed.
func (c *Conn) discardMessages() {
	c.recvTurn <- struct{}{} // a Recv that still waits needs its slot
	defer func() { <-c.recvTurn }()
	for i := range c.messages.slots {
		c.messages.slots[i].Discard()
	}
}

// messages is a ring with a slot for each message that may wait for Recv. A Conn's queue pair takes
// its receives from there as [qp.Rings], and places their data there as a [verbs.RunWriter].
type messages struct {
	region   *mr.Region
	slotSize int
	account  conn.Account
	arrived  chan struct{}

	// These count messages. A slot belongs to Recv from its completion until it is read.
	read, completed atomic.Uint64
	begun           uint64 // only steps use this and sgl
	sgl             [1]mr.Span

	mu    sync.Mutex // guards the other slots
	slots []slot
}

type slot struct {
	conn.Unread
	message Message // without its data
	length  int
}

func (m *messages) at(n uint64) *slot { return &m.slots[n%uint64(len(m.slots))] }
func (m *messages) hasUnread() bool   { return m.read.Load() < m.completed.Load() }

// TakeRecv has the sender wait, by an RNR NAK, if there is no slot or no memory for its message.
func (m *messages) TakeRecv() (qp.RecvWR, bool) {
	depth := uint64(len(m.slots))
	if m.begun-m.read.Load() == depth || !m.account.Admits() {
		return qp.RecvWR{}, false
	}
	m.sgl[0] = m.region.Span(int(m.begun%depth)*m.slotSize, m.slotSize)
	m.begun++
	return qp.RecvWR{SGL: m.sgl[:]}, true
}

// WriteRun stores a part of a message. It relies on the packets of a message being placed in order.
func (m *messages) WriteRun(p verbs.Payloads, offset int) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.slots[offset/m.slotSize].Put(p)
	return nil
}

// Complete sees only receives, since sends report to their calls. A failure ends the connection.
func (m *messages) Complete(done []qp.Completion, _, _ bool) {
	for i := 0; i < len(done) && done[i].Err == nil; i++ {
		c, s := &done[i], m.at(m.completed.Load())
		switch s.length = c.Len; {
		case c.Op == qp.CompletedRecvWriteImm:
			s.message = Message{Op: qp.WriteImm, Imm: c.Imm, Written: c.Len}
		case c.Flags&qp.WithImm != 0:
			s.message = Message{Op: qp.SendImm, Imm: c.Imm}
		default:
			s.message = Message{Op: qp.Send}
		}
		m.completed.Add(1)
	}
	chans.Signal(m.arrived)
}

func (*messages) Retire(int) {}

var errBufferVanished = errors.New("a buffer was unmapped while Recv was filling it")

// take empties a slot whose message is complete.
func (s *slot) take(buf []byte) (Message, error) {
	defer s.Discard()
	defer s.Return()
	m := s.message
	switch {
	case m.Op == qp.WriteImm:
		return m, nil
	case s.Len() != s.length:
		return Message{}, &qp.Error{Status: qp.LocalProtectionError, Cause: errBufferVanished}
	case len(buf) < s.length:
		buf = make([]byte, s.length)
	}
	m.Data = buf[:s.length]
	if _, err := s.Take(m.Data); err != nil {
		m.Data = make([]byte, s.length)
		_, _ = s.Take(m.Data) // what buf has of it was just written, and so is readable
		return m, &qp.Error{Status: qp.LocalProtectionError, Cause: err}
	}
	return m, nil
}
