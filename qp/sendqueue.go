package qp

import (
	"sync"
	"sync/atomic"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/internal/sched"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
)

// A seq is a packet's place in its direction of a connection: a PSN that starts
// at 0 and never wraps, since one message can span half the PSNs.
type seq int64

// A sendWQE is a posted send request, and its progress. It fills three cache lines exactly,
// which matters because a poster and a step work on neighbours at once.
type sendWQE struct {
	request
	sgl    spanList // for a request of Do, its call's lock guards this, sent and dataLost
	inline []byte   // kept for the slot's next request
	rare   *rare    // likewise
}

// request is the part of a sendWQE that each post overwrites.
type request struct {
	id               uint64
	addr             uint64
	operand, compare uint64
	first, end       seq // set as it starts
	call             *call
	err              *Error // it will fail with this when its turn comes
	key              packet.RKey
	length           uint32
	imm              uint32 // or the key to invalidate
	weight           int16  // what each packet counts in the window
	op               Opcode
	class            class
	flags            SendFlags
	placement        packet.Placement
	selectivity      packet.Selectivity
	scattered        bool // its SGL has several entries
	sent             bool // a packet of it has been pulled
	dataLost         bool // its caller has left and no copy could be kept, so it cannot be resent
	doomed           bool // rare.fault strikes instead of success
}

// rare holds what few requests need.
type rare struct {
	bind  mr.Binding
	to    AddressHandle
	fault engine.Fault
}

func (w *sendWQE) needRare() *rare {
	if w.rare == nil {
		w.rare = new(rare)
	}
	return w.rare
}

func (w *sendWQE) release() {
	w.sgl.release()
	w.call = nil
	if w.rare != nil {
		*w.rare = rare{}
	}
}

// A sendQueue is a ring that posters fill and the queue pair's steps empty.
// Requests are numbered from 0 without wrapping. Those from head up to tail
// belong to whoever holds the step lock.
type sendQueue struct {
	ring       sendRing
	depth      uint64
	head, tail atomic.Uint64

	// Callers of Do wait for room one at a time, so that a long list gets its turn.
	turnstile chan struct{}
	room      chan struct{}
	waiters   atomic.Int32

	mu      sync.Mutex // serialises posters
	refusal error      // why nothing may be posted, if so
	idle    []*call
}

func (sq *sendQueue) init(depth int) {
	sq.ring = newSendRing(depth)
	sq.depth = uint64(depth)
	sq.turnstile, sq.room = make(chan struct{}, 1), make(chan struct{}, 1)
}

func (sq *sendQueue) at(index uint64) *sendWQE { return sq.ring.at(index) }

// free returns how many more requests fit.
func (sq *sendQueue) free() int { return int(sq.depth - (sq.tail.Load() - sq.head.Load())) }

// publish hands the n requests after the tail to the steps, and tells the scheduler
// what kind of post they make.
func (sq *sendQueue) publish(n int) sched.Post {
	tail := sq.tail.Load()
	var bytes uint64
	for i := range uint64(n) {
		bytes += uint64(sq.at(tail + i).length)
	}
	idle := tail == sq.head.Load()
	sq.tail.Store(tail + uint64(n))
	switch {
	case idle && bytes <= path.ShortBytes:
		return sched.Lone
	case bytes <= path.ShortBytes:
		return sched.Short
	}
	return sched.Bulk
}

// discard empties the n places after the tail, which were filled but not published.
func (sq *sendQueue) discard(n int) {
	for i := range uint64(n) {
		sq.at(sq.tail.Load() + i).release()
	}
}

// retire gives the slots before head back to the posters, and returns how many.
func (sq *sendQueue) retire(head uint64) int {
	old := sq.head.Load()
	if old == head {
		return 0
	}
	sq.ring.vacate(old, head)
	sq.head.Store(head)
	if sq.waiters.Load() > 0 {
		signal(sq.room)
	}
	return int(head - old)
}

// refuse makes posts fail with err, or succeed again if that is nil.
func (sq *sendQueue) refuse(err error) {
	sq.mu.Lock()
	defer sq.mu.Unlock()
	sq.refusal = err
	signal(sq.room)
}
