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

// A batchBuffer starts on a page, and a batch lies as far into it as its bytes do into a page of a file. Some
// processors copy five times more slowly to a place just a few bytes further into its page than the source.
type batchBuffer [pageBytes + batchBytes]byte

const pageBytes = 4096

var batchBuffers = sync.Pool{New: func() any { return new(batchBuffer) }}

// batches are a queue pair's payloads on their way to or from such regions.
type batches struct {
	ahead           batch // of the packets that are about to be sent
	message, result batch // of the peer's SEND or WRITE, and of our oldest READ

	key     packet.RKey // of the latest such region that the peer has read
	inWrite bool        // the peer's message is a WRITE to one
}

// A batch is a range of bytes. It holds a buffer only while it is in use.
type batch struct {
	buffer *batchBuffer
	bytes  []byte
	owner  uint32 // the request or the key that they belong to
	start  uint64

	changes int // that a WRITE's bytes count as
}

func (b *batch) drop() {
	if b.bytes != nil {
		batchBuffers.Put(b.buffer)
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
		b.buffer = batchBuffers.Get().(*batchBuffer)
	}
	b.bytes, b.owner, b.start = b.buffer[at%pageBytes:][:min(n, batchBytes)], owner, at
	return b.bytes
}

// put appends p, which belongs at some place, and calls store whenever the batch has no room for more.
func put[E comparable](b *batch, p verbs.Payloads, owner uint32, at uint64, store func() E) (failure E) {
	for part := range p.All() {
		if len(b.bytes)+len(part) > batchBytes {
			if stored := store(); stored != failure {
				return stored
			}
		}
		if b.bytes == nil {
			b.prepare(owner, at, 0)
		}
		b.bytes, at = append(b.bytes, part...), at+uint64(len(part))
	}
	return failure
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
	return q.dma.Scatter(q.sq.at(uint64(b.owner)).sgl.spans, int(b.start), verbs.Payload(b.bytes))
}

func (q *QP) storeMessage() *verbs.Refusal {
	b := &q.batches.message
	if b.bytes == nil {
		return nil
	}
	defer b.drop()
	if q.batches.inWrite {
		return q.dma.Write(mr.Remote{Addr: b.start, Key: packet.RKeyFromUint32(b.owner), Length: uint64(len(b.bytes))}, verbs.Payload(b.bytes), b.changes)
	}
	return q.fillRecv(verbs.Payload(b.bytes), int(b.start))
}

func (q *QP) fillRecv(p verbs.Payloads, offset int) *verbs.Refusal {
	if err := q.recvDMA.Scatter(q.recv.sgl.spans, offset, p); err != nil {
		return verbs.Refuse(packet.DropBadReceive, "the posted receive is unusable", "writable memory", err)
	}
	return nil
}

// gather fills p with the payload that lies at an offset of w.
func (h *host) gather(w *sendWQE, p verbs.Payloads, offset int) error {
	if !h.dma.Batches(w.sgl.spans) {
		return h.dma.Gather(p, w.sgl.spans, offset, h.waiting)
	}
	b, end := &h.batches.ahead, min(int(w.Length), offset+max(p.Len(), h.flow.Room()))
	for part := range p.All() {
		if !b.get(part, w.Index, uint64(offset)) {
			ahead := verbs.Payload(b.prepare(w.Index, uint64(offset), uint64(end-offset)))
			if err := h.dma.Gather(ahead, w.sgl.spans, offset, h.waiting); err != nil {
				b.drop()
				return err
			}
			copy(part, b.bytes)
		}
		offset += len(part)
	}
	return nil
}

// scatter puts p at an offset of w, the oldest request. A caller of Do can take its memory back
// between two packets, so nothing is kept for that.
func (h *host) scatter(w *sendWQE, p verbs.Payloads, offset int) error {
	if w.call != nil || w.op != Read || !h.dma.Batches(w.sgl.spans) {
		return h.dma.Scatter(w.sgl.spans, offset, p)
	}
	store := (*QP)(h).storeResult
	if err := put(&h.batches.result, p, w.Index, uint64(offset), store); err != nil || offset+p.Len() < int(w.Length) {
		return err
	}
	return store()
}

func (h *host) Place(p verbs.Payloads, offset int, last bool) *verbs.Refusal {
	b, store := &h.batches, (*QP)(h).storeMessage
	if offset == 0 {
		b.message.drop() // of a message that UC has given up
		b.inWrite = false
	}
	if offset == 0 || !h.recvDMA.Batches(h.recv.sgl.spans) {
		return (*QP)(h).fillRecv(p, offset)
	}
	if refusal := put(&b.message, p, 0, uint64(offset), store); refusal != nil || !last {
		return refusal
	}
	return store()
}

func (h *host) Write(at mr.Remote, p verbs.Payloads, changes int, first bool) *verbs.Refusal {
	b, store := &h.batches, (*QP)(h).storeMessage
	switch {
	case first:
		b.message.drop() // of a message that UC has given up
		refusal := h.dma.Write(at, p, changes)
		b.inWrite = refusal == nil && h.dma.LatestBatches()
		return refusal
	case !b.inWrite:
		return h.dma.Write(at, p, changes)
	}
	if refusal := put(&b.message, p, at.Key.Uint32(), at.Addr, store); refusal != nil {
		return refusal
	}
	if b.message.changes += changes; uint64(p.Len()) < at.Length {
		return nil
	}
	return store()
}

// Read implements [protocol.Memory]. The protocol checks each READ with an empty p before it answers,
// which tells what kind of region the key has.
func (h *host) Read(at mr.Remote, p verbs.Payloads, repeated bool) *verbs.Refusal {
	b := &h.batches
	if at.Key == b.key && p.Len() > 0 && h.readAhead(at, p, repeated) {
		return nil
	}
	refusal := h.dma.Read(at, p, repeated)
	if refusal == nil && h.dma.LatestBatches() {
		b.key = at.Key
	} else if at.Key == b.key {
		b.key = packet.RKey{}
	}
	return refusal
}

// readAhead fills p through a batch, and reports whether it could. A fault may lie in a later READ, and
// must not fail this one.
func (h *host) readAhead(at mr.Remote, p verbs.Payloads, repeated bool) bool {
	b, key := &h.batches.ahead, at.Key.Uint32()
	for part := range p.All() {
		if !b.get(part, key, at.Addr) {
			all := h.m.Responder.Requested(at, batchBytes)
			if h.dma.Read(all, verbs.Payload(b.prepare(key, at.Addr, all.Length)), repeated) != nil {
				b.drop()
				return false
			}
			copy(part, b.bytes)
		}
		at.Addr, at.Length = at.Addr+uint64(len(part)), at.Length-uint64(len(part))
	}
	return true
}
