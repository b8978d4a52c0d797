package transport

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
)

const wordSize = 8

var errNoReads = errors.New("the peer serves no READs or atomics on this connection")

// An Op is one operation for [Conn.Do]. Each is like the method of [Conn] that it
// is named after. The zero Op writes nothing.
type Op struct {
	code             qp.Opcode
	imm              uint32
	data             []byte
	remote           mr.Remote
	operand, compare uint64
	old              *uint64
	spans
}

// spans, if there are any, take the place of an operation's data.
type spans = engine.Hidden[[]mr.Span]

// SendOp returns an operation that sends a message.
func SendOp(data []byte) Op { return Op{code: qp.Send, data: data} }

// WriteOp returns an operation that writes to the peer's memory.
func WriteOp(to mr.Remote, data []byte) Op { return Op{code: qp.Write, remote: to, data: data} }

// WriteImmOp returns an operation that writes to the peer's memory, and then hands the peer imm.
func WriteImmOp(to mr.Remote, data []byte, imm uint32) Op {
	return Op{code: qp.WriteImm, remote: to, data: data, imm: imm}
}

// ReadOp returns an operation that reads the peer's memory.
func ReadOp(from mr.Remote, buf []byte) Op { return Op{code: qp.Read, remote: from, data: buf} }

// CompareSwapOp returns an operation that replaces a word if it equals compare. If the whole batch
// succeeds, *old is set to the word's earlier value; old may be nil.
func CompareSwapOp(word mr.Remote, compare, swap uint64, old *uint64) Op {
	return Op{code: qp.CompareSwap, remote: word, compare: compare, operand: swap, old: old}
}

// FetchAddOp returns an operation that adds to a word. It treats old as [CompareSwapOp] does.
func FetchAddOp(word mr.Remote, add uint64, old *uint64) Op {
	return Op{code: qp.FetchAdd, remote: word, operand: add, old: old}
}

func (op *Op) isAtomic() bool { return op.code == qp.CompareSwap || op.code == qp.FetchAdd }

// Send sends data as one message. It waits while the peer has no room for it.
func (c *Conn) Send(ctx context.Context, data []byte) error {
	return c.opError("send", c.do(ctx, SendOp(data)))
}

// Write places data at the start of the peer's buffer to, without the peer's program taking part.
func (c *Conn) Write(ctx context.Context, to mr.Remote, data []byte) error {
	return c.opError("write", c.do(ctx, WriteOp(to, data)))
}

// WriteImm is like [Conn.Write], but also tells the peer's program: once the data is in place, its
// [Conn.Recv] returns imm. Such a value is called an immediate.
func (c *Conn) WriteImm(ctx context.Context, to mr.Remote, data []byte, imm uint32) error {
	return c.opError("write", c.do(ctx, WriteImmOp(to, data, imm)))
}

// Read fills buf from the start of the peer's buffer from. After an error buf holds nothing of use.
func (c *Conn) Read(ctx context.Context, from mr.Remote, buf []byte) error {
	return c.opError("read", c.do(ctx, ReadOp(from, buf)))
}

// CompareSwap atomically sets the aligned 8 bytes at the start of word to swap if
// they equal compare, and returns what they held.
func (c *Conn) CompareSwap(ctx context.Context, word mr.Remote, compare, swap uint64) (old uint64, err error) {
	err = c.do(ctx, CompareSwapOp(word, compare, swap, &old))
	return old, c.opError("compare and swap", err)
}

// FetchAdd atomically adds to the aligned 8 bytes at the start of word, and
// returns what they held.
func (c *Conn) FetchAdd(ctx context.Context, word mr.Remote, add uint64) (old uint64, err error) {
	err = c.do(ctx, FetchAddOp(word, add, &old))
	return old, c.opError("fetch and add", err)
}

// ReadRecord fills buf with the start of one version of a peer's [mr.Record], and
// returns that version. It retries while a write is in the way, until ctx ends.
func (c *Conn) ReadRecord(ctx context.Context, record mr.Remote, buf []byte) (version uint64, err error) {
	if c.qpConn.info.InitiatorDepth == 0 {
		return 0, c.opError("read record", errNoReads)
	}
	if err = c.begin(false); err == nil {
		version, err = c.end.QP.ReadRecord(ctx, record, buf)
		c.finish(false, err)
	}
	return version, c.opError("read record", err)
}

// Do posts ops together and waits once for them all. They take effect in order, with no other
// goroutine's operation in between, and none takes effect after one that fails. An operation that
// follows a READ or an atomic waits for that result, except that a READ does not wait for a READ.
//
// The error names the first operation that has not succeeded, and the Index of its [qp.Error] is
// that operation's place in ops. If an operation is invalid the error names it, and nothing is
// posted.
func (c *Conn) Do(ctx context.Context, ops ...Op) error {
	if len(ops) == 0 {
		return nil
	}
	i, err := c.run(ctx, ops)
	if err == nil || i < 0 {
		return c.opError("do", err)
	}
	return c.opError(fmt.Sprintf("do: operation %d of %d (%v)", i+1, len(ops), ops[i].code), err)
}

func (c *Conn) do(ctx context.Context, ops ...Op) error {
	_, err := c.run(ctx, ops)
	return err
}

// run carries out ops. It returns the index of the operation that its error is about, or -1 if the
// error is about them all.
func (c *Conn) run(ctx context.Context, ops []Op) (culprit int, _ error) {
	sends := false
	for i := range ops {
		if err := c.check(&ops[i]); err != nil {
			return i, err
		}
		sends = sends || ops[i].code != qp.Read
	}
	err := c.begin(sends)
	if err != nil {
		return -1, err
	}
	b := batches.Get().(*batch)
	if err = c.end.QP.Do(ctx, b.requests(ops)...); err == nil {
		b.storeResults(ops)
	}
	b.free()
	if c.finish(sends, err); err == nil {
		return -1, nil
	}
	if failed, ok := errors.AsType[*qp.Error](err); ok {
		return failed.Index, err
	}
	if invalid, ok := errors.AsType[*engine.PostError](err); ok {
		return invalid.Index, invalid.Err
	}
	return -1, err
}

// check returns an error for an operation that would end the connection if it were posted.
func (c *Conn) check(op *Op) error {
	switch {
	case op.code == qp.Send && len(op.data) > c.cfg.MaxMessage:
		return fmt.Errorf("the message has %d bytes, but MaxMessage is %d", len(op.data), c.cfg.MaxMessage)
	case (op.code == qp.Read || op.isAtomic()) && c.qpConn.info.InitiatorDepth == 0:
		return errNoReads
	case op.isAtomic() && op.remote.Addr%wordSize != 0:
		return fmt.Errorf("address %#x is not a multiple of %d", op.remote.Addr, wordSize)
	}
	return nil
}

// A batch is the scratch memory of one call.
type batch struct {
	wrs     []qp.SendWR
	buffers []batchBuffer
}

type batchBuffer struct {
	sgl  [1]mr.Span
	word [wordSize]byte
}

var batches = sync.Pool{New: func() any { return new(batch) }}

func (b *batch) requests(ops []Op) []qp.SendWR {
	b.wrs, b.buffers = slices.Grow(b.wrs, len(ops))[:len(ops)], slices.Grow(b.buffers, len(ops))[:len(ops)]
	var afterRead, afterAtomic bool
	for i := range ops {
		op, buf, wr := &ops[i], &b.buffers[i], &b.wrs[i]
		buf.sgl[0] = mr.Bytes(op.data)
		if op.isAtomic() {
			buf.sgl[0] = mr.Bytes(buf.word[:])
		}
		*wr = qp.SendWR{
			Op: op.code, SGL: buf.sgl[:], Remote: op.remote, Imm: op.imm,
			Compare: op.compare, Swap: op.operand, Add: op.operand,
		}
		if sgl := engine.ValueOf(op.spans); sgl != nil {
			wr.SGL = sgl
		}
		// A fence makes a request wait for earlier READs and atomics. Without it, a READ that is
		// retried would see what later requests did.
		if afterAtomic || afterRead && op.code != qp.Read {
			wr.Flags, afterRead = qp.Fence, false
		}
		afterRead, afterAtomic = afterRead || op.code == qp.Read, op.isAtomic()
	}
	return b.wrs
}

func (b *batch) storeResults(ops []Op) {
	for i := range ops {
		if old := ops[i].old; old != nil {
			*old = binary.NativeEndian.Uint64(b.buffers[i].word[:])
		}
	}
}

func (b *batch) free() {
	clear(b.wrs) // lets go of the caller's slices
	clear(b.buffers)
	b.wrs, b.buffers = b.wrs[:0], b.buffers[:0]
	batches.Put(b)
}
