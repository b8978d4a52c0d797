package qp

import (
	"math"
	"sync"
	"sync/atomic"

	"github.com/goroce/roce/internal/chans"
	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp/internal/protocol"
)

// A sendWQE is a posted send request, and its progress. It fills three cache lines exactly,
// which matters because a poster and a step work on neighbours at once.
type sendWQE struct {
	request

	sgl    spanList // for a request of Do, its call's lock guards this, sent and dataLost
	inline *[]byte  // kept for the slot's next request
	rare   *rare    // likewise
}

// request is the part of a sendWQE that each post overwrites.
type request struct {
	protocol.Request

	id        uint64
	call      *call
	op        Opcode
	signaled  bool
	scattered bool // its SGL has several entries
	sent      bool // a packet of it has been pulled
	dataLost  bool // its caller has left and no copy could be kept, so it cannot be resent
	doomed    bool // rare.fault strikes instead of success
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
	turnstile chan struct{} // has a token while it is nobody's turn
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
	chans.Signal(sq.turnstile)
}

func (sq *sendQueue) at(index uint64) *sendWQE { return sq.ring.at(index) }

// free returns how many more requests fit.
func (sq *sendQueue) free() int { return int(sq.depth - (sq.tail.Load() - sq.head.Load())) }

// publish hands the n requests after the tail to the steps. It returns their length, and whether no
// other is ahead of them.
func (sq *sendQueue) publish(n int) (bytes int, alone bool) {
	tail := sq.tail.Load()
	var sum uint64
	for i := range uint64(n) {
		sum += uint64(sq.at(tail + i).Length)
	}
	alone = tail == sq.head.Load()
	sq.tail.Store(tail + uint64(n))
	return int(min(sum, math.MaxInt32)), alone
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
		chans.Signal(sq.room)
	}
	return int(head - old)
}

// refuse makes posts fail with err, or succeed again if that is nil.
func (sq *sendQueue) refuse(err error) {
	sq.mu.Lock()
	defer sq.mu.Unlock()
	sq.refusal = err
	chans.Signal(sq.room)
}
