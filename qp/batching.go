package qp

import (
	"sync"

	"github.com/goroce/roce/internal/verbs"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
)

// This file moves payloads to and from memory. For a region with [mr.Config.Batch] it moves those of
// several packets at once, but keeps none beyond the step. A batch here is what one call of the Store
// moves, and has nothing to do with the datagrams of one send or read.

// batchBytes is a whole number of packets at any MTU, and about what one send carries.
const batchBytes = 60 << 10

// These start on a page, as most registered memory does. Some processors copy far more slowly to a
// place that lies just a few bytes further into its page than the source.
var batchBuffers = sync.Pool{New: func() any { return new([batchBytes]byte) }}

// batches are a queue pair's payloads on their way to or from such regions.
type batches struct {
	ahead           batch // of the packets that are about to be sent
	message, result batch // of the peer's SEND or WRITE, and of our oldest READ

	key     packet.RKey // of the latest such region that the peer has read
	inWrite bool        // the peer's message is a WRITE to one
}

// A batch is a range of bytes. It holds a buffer only while it is in use.
type batch struct {
	bytes []byte
	owner uint32 // the request or the key that they belong to
	start uint64
}

func (b *batch) drop() {
	if b.bytes != nil {
		batchBuffers.Put((*[batchBytes]byte)(b.bytes[:batchBytes]))
		*b = batch{}
	}
}

// get fills p from the batch, and reports whether that has those bytes.
func (b *batch) get(p []byte, owner uint32, at uint64) bool {
	skipped := at - b.start // huge if at lies before the start
	return owner == b.owner && skipped < uint64(len(b.bytes)) && copy(p, b.bytes[skipped:]) == len(p)
}

// prepare begins the batch anew, and returns the place for up to n bytes.
func (b *batch) prepare(owner uint32, at, n uint64) []byte {
	if b.bytes == nil {
		b.bytes = batchBuffers.Get().(*[batchBytes]byte)[:]
	}
	b.bytes, b.owner, b.start = b.bytes[:min(n, batchBytes)], owner, at
	return b.bytes
}

// put appends p, which belongs at some place, and reports whether another of its size would fit.
func (b *batch) put(p []byte, owner uint32, at uint64) (hasRoom bool) {
	if b.bytes == nil {
		b.prepare(owner, at, 0)
	}
	b.bytes = append(b.bytes, p...)
	return len(b.bytes)+len(p) <= batchBytes
}

// storeBatches stores what has been kept of unfinished messages, before any of it is acknowledged.
func (q *QP) storeBatches() {
	if !q.isConnected() {
		q.batches.message.drop()
		q.batches.result.drop()
	}
	if err := q.storeResult(); err != nil {
		q.m.Requester.Fail(LocalProtectionError.because(err))
	}
	if refusal := q.storeMessage(); refusal != nil {
		q.m.Responder.Misplaced(refusal)
	}
}

func (q *QP) storeResult() error {
	b := &q.batches.result
	if b.bytes == nil {
		return nil
	}
	defer b.drop()
	return q.dma.Scatter(q.sq.at(uint64(b.owner)).sgl.spans, int(b.start), b.bytes)
}

func (q *QP) storeMessage() *verbs.Refusal {
	b := &q.batches.message
	if b.bytes == nil {
		return nil
	}
	defer b.drop()
	if q.batches.inWrite {
		return q.dma.Write(mr.Remote{Addr: b.start, Key: packet.RKeyFromUint32(b.owner), Length: uint64(len(b.bytes))}, b.bytes)
	}
	return q.fillRecv(b.bytes, int(b.start))
}

func (q *QP) fillRecv(p []byte, offset int) *verbs.Refusal {
	if err := q.recvDMA.Scatter(q.recv.sgl.spans, offset, p); err != nil {
		return verbs.Refuse(packet.DropBadReceive, "the posted receive is unusable", "writable memory", err)
	}
	return nil
}

// gather fills p with the payload that lies at an offset of w.
func (h *host) gather(w *sendWQE, p []byte, offset int) error {
	if len(p) == 0 || !h.dma.Batches(w.sgl.spans) {
		return h.dma.Gather(p, w.sgl.spans, offset, h.waiting)
	}
	b := &h.batches.ahead
	if !b.get(p, w.Index, uint64(offset)) {
		n := max(len(p), min(int(w.Length)-offset, h.flow.Room()))
		if err := h.dma.Gather(b.prepare(w.Index, uint64(offset), uint64(n)), w.sgl.spans, offset, h.waiting); err != nil {
			b.drop()
			return err
		}
		copy(p, b.bytes)
	}
	return nil
}

// scatter puts p at an offset of w, the oldest request. A caller of Do can take its memory back
// between two packets, so nothing is kept for that.
func (h *host) scatter(w *sendWQE, p []byte, offset int) error {
	if w.call != nil || w.op != Read || !h.dma.Batches(w.sgl.spans) {
		return h.dma.Scatter(w.sgl.spans, offset, p)
	}
	if h.batches.result.put(p, w.Index, uint64(offset)) && offset+len(p) < int(w.Length) {
		return nil
	}
	return (*QP)(h).storeResult()
}

func (h *host) Place(p []byte, offset int, last bool) *verbs.Refusal {
	switch b := &h.batches; {
	case offset == 0:
		b.message.drop() // of a message that UC has given up
		b.inWrite = false
	case !h.recvDMA.Batches(h.recv.sgl.spans):
	case b.message.put(p, 0, uint64(offset)) && !last:
		return nil
	default:
		return (*QP)(h).storeMessage()
	}
	return (*QP)(h).fillRecv(p, offset)
}

func (h *host) Write(at mr.Remote, p []byte, first bool) *verbs.Refusal {
	switch b := &h.batches; {
	case first:
		b.message.drop() // of a message that UC has given up
		refusal := h.dma.Write(at, p)
		b.inWrite = refusal == nil && h.dma.LatestBatches()
		return refusal
	case !b.inWrite:
		return h.dma.Write(at, p)
	case b.message.put(p, at.Key.Uint32(), at.Addr) && uint64(len(p)) < at.Length:
		return nil
	}
	return (*QP)(h).storeMessage()
}

// Read implements [protocol.Memory]. The protocol checks each READ with an empty p before it answers,
// which tells what kind of region the key has.
func (h *host) Read(at mr.Remote, p []byte, repeated bool) *verbs.Refusal {
	b := &h.batches
	if at.Key == b.key && len(p) > 0 {
		if b.ahead.get(p, at.Key.Uint32(), at.Addr) {
			return nil
		}
		all := h.m.Responder.Requested(at, batchBytes)
		if h.dma.Read(all, b.ahead.prepare(at.Key.Uint32(), at.Addr, all.Length), repeated) == nil {
			copy(p, b.ahead.bytes)
			return nil
		}
		b.ahead.drop() // the fault may lie in a later READ, which must not fail this one
	}
	refusal := h.dma.Read(at, p, repeated)
	if refusal == nil && h.dma.LatestBatches() {
		b.key = at.Key
	} else if at.Key == b.key {
		b.key = packet.RKey{}
	}
	return refusal
}
