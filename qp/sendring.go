package qp

import (
	"math/bits"
	"sync"
)

const chunkLen = 16

// A chunk holds consecutive send requests.
type chunk [chunkLen]sendWQE

var chunks = sync.Pool{New: func() any { return new(chunk) }}

// A sendRing holds a send queue's requests by their numbers. It has memory only for the chunks
// that are in use, so an idle queue pair keeps at most one however deep its queue is.
//
// A poster calls claim for a place beyond the tail, and a step calls vacate for those before the
// head. Those are never in the same entry, since the ring has one more than the queue can span.
type sendRing []*chunk

func newSendRing(depth int) sendRing {
	return make(sendRing, 1<<bits.Len(uint((depth+chunkLen-1)/chunkLen)))
}

func (r sendRing) entry(index uint64) **chunk { return &r[index/chunkLen&uint64(len(r)-1)] }

func (r sendRing) at(index uint64) *sendWQE { return &(*r.entry(index))[index%chunkLen] }

// claim is at, for a request that is about to be filled in.
func (r sendRing) claim(index uint64) *sendWQE {
	if entry := r.entry(index); *entry == nil {
		*entry = chunks.Get().(*chunk)
	}
	w := r.at(index)
	w.request = request{} // a literal with the fields would be built elsewhere and then copied
	w.Index = uint32(index)
	return w
}

// vacate gives back the chunks that the head leaves behind as it moves on.
func (r sendRing) vacate(oldHead, newHead uint64) {
	for start := oldHead &^ (chunkLen - 1); start+chunkLen <= newHead; start += chunkLen {
		entry := r.entry(start)
		chunks.Put(*entry)
		*entry = nil
	}
}
