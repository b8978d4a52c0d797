package qp

import (
	"sync"

	"github.com/goroce/roce/packet"
)

// This file moves the payloads of several packets at once, for regions with [mr.Config.Batch].
// A batch never spans two messages, and none is kept beyond the step.

// batchBytes is a whole number of packets at any MTU, and about what one send carries.
const batchBytes = 60 << 10

// These start on a page, as most registered memory does. Some processors copy far more slowly
// to a place that lies just a few bytes further into its page than the source.
var batches = sync.Pool{New: func() any { return new([batchBytes]byte) }}

// A staging holds a buffer only while it is in use.
type staging struct {
	batch *[batchBytes]byte
	used  int
}

func (s *staging) bytes() []byte {
	if s.batch == nil {
		return nil
	}
	return s.batch[:s.used]
}

// extend adds n bytes, and returns them.
func (s *staging) extend(n int) []byte {
	if s.batch == nil {
		s.batch = batches.Get().(*[batchBytes]byte)
	}
	s.used += n
	return s.batch[s.used-n : s.used]
}

// add appends a payload, and reports whether there is room for another.
func (s *staging) add(payload []byte) (hasRoom bool) {
	copy(s.extend(len(payload)), payload)
	return s.used+len(payload) <= batchBytes
}

func (s *staging) drop() {
	if s.batch != nil {
		batches.Put(s.batch)
		*s = staging{}
	}
}

// A place is a byte of a message, which is known by its first packet.
type place struct {
	message seq
	offset  uint64
}

// A readAhead holds the payloads of the packets that are about to be sent.
type readAhead struct {
	staging
	next  place // of the first byte that is not yet taken
	taken int
}

// fill puts the bytes at a place in p. If those have not been read yet, it has read fetch as much
// as it may of the bytes that are left from there on.
func (a *readAhead) fill(p []byte, at place, left int, read func([]byte) error) error {
	if at != a.next || len(a.bytes())-a.taken < len(p) {
		a.drop()
		if a.taken = 0; left <= len(p) {
			return read(p)
		}
		if err := read(a.extend(min(left, batchBytes))); err != nil {
			a.drop()
			return err
		}
	}
	a.taken += copy(p, a.bytes()[a.taken:])
	a.next = place{at.message, at.offset + uint64(len(p))}
	return nil
}

// gather fills p with the payload that lies at an offset of w.
func (r *requester) gather(t *turn, p []byte, w *sendWQE, offset int) error {
	if w.class != classPush || !r.dma.Batches(w.sgl.spans) {
		return r.dma.Gather(p, w.sgl.spans, offset, r.waiting)
	}
	left := min(int(w.length)-offset, t.Room())
	return r.ahead.fill(p, place{w.first, uint64(offset)}, left, func(into []byte) error {
		return r.dma.Gather(into, w.sgl.spans, offset, r.waiting)
	})
}

// store puts data at an offset of w, the oldest request, or keeps it until more has come.
func (r *requester) store(w *sendWQE, offset int, data []byte) error {
	if w.call != nil || w.op != Read || !r.dma.Batches(w.sgl.spans) {
		return r.dma.Scatter(w.sgl.spans, offset, data)
	}
	if len(r.behind.bytes()) == 0 {
		r.behindAt = offset
	}
	if r.behind.add(data) && offset+len(data) < int(w.length) {
		return nil
	}
	return r.storeBehind()
}

func (r *requester) storeBehind() error {
	defer r.behind.drop()
	return r.dma.Scatter(r.sq.at(r.head).sgl.spans, r.behindAt, r.behind.bytes())
}

// stage keeps the payload of a packet of a message whose memory takes batches, and stores all that
// is kept once no more can join it.
func (r *responder) stage(p *packet.Packet) *fault {
	if len(r.behind.bytes()) == 0 {
		r.behindAt, r.behindTarget = int(r.placed), r.target
	}
	if r.behind.add(p.Payload) && !p.Opcode.IsLast() {
		return nil
	}
	return r.storeBehind()
}

func (r *responder) storeBehind() *fault {
	defer r.behind.drop()
	if r.operation == packet.OpWrite {
		return denied(r.dma.Write(r.behindTarget, r.behind.bytes(), false))
	}
	return r.scatter(r.behindAt, r.behind.bytes())
}

// storeBatches stores what has been kept of unfinished messages, before any of it is acknowledged.
func (m *machine) storeBatches() {
	if r := &m.req; r.behind.batch != nil {
		if err := r.storeBehind(); err != nil {
			r.failHead(&Error{Status: LocalProtectionError, Cause: err})
		}
	}
	r := &m.resp
	if r.behind.batch == nil || r.operation == 0 || r.fatal != nil || r.state == Err {
		r.behind.drop()
		return
	}
	switch f := r.storeBehind(); {
	case f == nil:
	case r.typ == RC:
		r.turnDown(r.psn.Add(-1), f)
	default:
		r.operation = 0
		r.dropUnreliable(f)
	}
}
