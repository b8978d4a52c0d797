package qp

import (
	"errors"
	"sync"

	"github.com/goroce/roce/internal/verbs"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
)

// This file moves payloads to and from memory. For a region with [mr.Config.Batch] it moves those of
// several packets at once, but keeps none beyond the step.

// batchBytes is a whole number of packets at any MTU, and about what one send carries.
const batchBytes = 60 << 10

// These start on a page, as most registered memory does. Some processors copy far more slowly to a
// place that lies just a few bytes further into its page than the source.
var batchBuffers = sync.Pool{New: func() any { return new([batchBytes]byte) }}

// batches are a queue pair's payloads on their way to or from such regions.
type batches struct {
	ahead           batch // of the packets that are about to be sent
	message, result batch // of the peer's SEND or WRITE, and of our oldest READ

	key       packet.RKey // of the latest such region that the peer has read
	inMessage bool        // the peer's WRITE goes to one
}

// A batch is a range of bytes. It holds a buffer only while it is in use.
type batch struct {
	bytes []byte
	owner uint32 // the request or the key that they belong to
	start uint64
	store func([]byte) error // if they are yet to be stored
}

func (b *batch) resize(n int) {
	if b.bytes == nil {
		b.bytes = batchBuffers.Get().(*[batchBytes]byte)[:]
	}
	b.bytes = b.bytes[:n]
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

// prepare returns the place for up to n bytes that are about to be read.
func (b *batch) prepare(owner uint32, at, n uint64) []byte {
	b.resize(int(min(n, batchBytes)))
	b.owner, b.start = owner, at
	return b.bytes
}

// put appends p, and stores the batch once no more can join it. If p begins the batch, store is the
// function for that.
func (b *batch) put(p []byte, last bool, store func([]byte) error) error {
	if b.store == nil {
		b.store = store
	}
	b.resize(len(b.bytes) + len(p))
	if copy(b.bytes[len(b.bytes)-len(p):], p); last || len(b.bytes)+len(p) > batchBytes {
		return b.flush()
	}
	return nil
}

func (b *batch) flush() error {
	if b.store == nil {
		return nil
	}
	defer b.drop()
	return b.store(b.bytes)
}

// storeBatches stores what has been kept of unfinished messages, before any of it is acknowledged.
func (q *QP) storeBatches() {
	if !q.isConnected() {
		q.batches.message.drop()
		q.batches.result.drop()
	}
	if err := q.batches.result.flush(); err != nil {
		q.m.Requester.Fail(LocalProtectionError.because(err))
	}
	if refusal := refusalOf(q.batches.message.flush()); refusal != nil {
		q.m.Responder.Misplaced(refusal)
	}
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
	return h.batches.result.put(p, offset+len(p) == int(w.Length), func(all []byte) error { return h.dma.Scatter(w.sgl.spans, offset, all) })
}

func (h *host) Place(p []byte, offset int, last bool) *verbs.Refusal {
	spans := h.recv.sgl.spans
	if offset == 0 {
		h.batches.message.drop() // of a message that UC has given up
	}
	if offset == 0 || !h.recvDMA.Batches(spans) {
		return refusalOf(h.recvDMA.Scatter(spans, offset, p))
	}
	return refusalOf(h.batches.message.put(p, last, func(all []byte) error { return h.recvDMA.Scatter(spans, offset, all) }))
}

// refusalOf returns the refusal that err is, or else takes it for the fault of a receive.
func refusalOf(err error) *verbs.Refusal {
	if refusal, ok := errors.AsType[*verbs.Refusal](err); ok || err == nil {
		return refusal
	}
	return verbs.Refuse(packet.DropBadReceive, "the posted receive is unusable", "writable memory", err)
}

func (h *host) Write(at mr.Remote, p []byte, first bool) *verbs.Refusal {
	if b := &h.batches; first {
		b.message.drop() // of a message that UC has given up
		refusal := h.dma.Write(at, p)
		b.inMessage = refusal == nil && h.dma.LatestBatches()
		return refusal
	} else if !b.inMessage {
		return h.dma.Write(at, p)
	}
	return refusalOf(h.batches.message.put(p, uint64(len(p)) == at.Length, func(all []byte) error {
		if refusal := h.dma.Write(at, all); refusal != nil {
			return refusal
		}
		return nil
	}))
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
