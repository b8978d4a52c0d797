package transfer

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/goroce/roce/internal/chans"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport/transfer/internal/indirect"
)

// This file decides how much is posted at a time, and whose turn it is. A connection's requests leave in
// order, so whatever is posted beyond the path's needs only makes later batches wait.

const (
	// Two congestion windows keep data moving while a loss is repaired. They are four lists.
	windowsUnderWay, listsUnderWay = 2, 4
	mostUnderWay                   = 64 << 20

	// A list is no longer than the longest request that can be cancelled without ending its connection.
	shortestList, longestList = 64 << 10, min(qp.MaxCancelCopy, indirect.ViewLen)
	tinyBatch                 = 4 << 10
	listPieces                = indirect.Entries

	lossMemory = 16
)

// A piece is a part of an operation.
type piece struct {
	op, from, to int

	// At replicas: how often it has failed, how often a store has refused it, and a bit for each store that has.
	failures, refusals uint8
	refusedBy          uint64
}

func bytesIn(pieces []piece) (n int) {
	for _, p := range pieces {
		n += p.to - p.from
	}
	return n
}

// A backlog is the pieces of a batch that have yet to be posted. It is safe for concurrent use.
type backlog struct {
	mu     sync.Mutex
	pieces []piece
}

// take cuts off a list of up to so many bytes, and reports whether that has left any.
func (q *backlog) take(room int) (list []piece, more bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	n := 0
	for ; n < min(len(q.pieces), listPieces) && room > 0; n++ {
		room -= q.pieces[n].to - q.pieces[n].from
	}
	if list = slices.Clone(q.pieces[:n]); room < 0 {
		n--
		list[n].to += room
		q.pieces[n].from = list[n].to
	}
	q.pieces = q.pieces[n:]
	return list, len(q.pieces) > 0
}

func (q *backlog) putBack(list []piece, first bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if first {
		list, q.pieces = q.pieces, list
	}
	q.pieces = append(q.pieces, list...)
}

// size returns how many bytes are left, or more than the longest list if they are too many pieces for one.
func (q *backlog) size() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.pieces) > listPieces {
		return longestList + 1
	}
	return bytesIn(q.pieces)
}

// A gate bounds what all batches have under way at one server, and lets them take turns.
type gate struct {
	turn, freed chan struct{} // each has room for one token
	underWay    atomic.Int64

	// What the connection has told when a list last arrived.
	window, resent atomic.Int64
	lossy          atomic.Int64 // above 0 until lossMemory lists in a row have arrived without a resend
}

func (g *gate) arrived(stats qp.Stats) {
	g.window.Store(int64(stats.Window))
	if resent := int64(stats.Retransmitted); g.resent.Swap(resent) != resent {
		g.lossy.Store(lossMemory)
	} else {
		g.lossy.Add(-1)
	}
}

func (g *gate) budget() int {
	return int(min(max(listsUnderWay*shortestList, windowsUnderWay*g.window.Load()), mostUnderWay))
}

// admitsWhole reports whether a batch of n bytes may go at once, as one list. A tiny one always may, a short one
// until twice the budget is under way, and any other that fits if it is alone.
func (g *gate) admitsWhole(n int) bool {
	underWay := int(g.underWay.Load())
	return n <= tinyBatch || n <= shortestList && underWay < 2*g.budget() || underWay == 0 && n <= min(g.budget(), longestList)
}

// next returns a backlog's next list once there is room for it, or sooner if ctx or the connection ends. The caller
// gives the room back with free.
func (g *gate) next(ctx context.Context, try *attempt, q *backlog) (list []piece, more bool) {
	select {
	case g.turn <- struct{}{}:
		defer func() { <-g.turn }()
	case <-try.retired:
	case <-ctx.Done():
	}
	size := func() int { return min(g.budget()/listsUnderWay, longestList) }
	for waits := true; waits && int(g.underWay.Load())+size() > g.budget(); {
		select {
		case <-g.freed:
		case <-try.retired:
			waits = false
		case <-ctx.Done():
			waits = false
		}
	}
	list, more = q.take(size())
	g.underWay.Add(int64(bytesIn(list)))
	return list, more
}

func (g *gate) free(bytes int) {
	g.underWay.Add(int64(-bytes))
	chans.Signal(g.freed)
}

// postAll calls post for each list of a backlog, several at a time. It returns early if no connection can be had.
func (a *association) postAll(ctx context.Context, q *backlog, post func([]piece)) error {
	if n := q.size(); a.gate.admitsWhole(n) {
		list, _ := q.take(n)
		n = bytesIn(list)
		a.gate.underWay.Add(int64(n))
		defer a.gate.free(n)
		post(list)
		return nil
	}
	var lists sync.WaitGroup
	defer lists.Wait()
	for {
		try, err := a.connection(ctx)
		if err != nil {
			return err
		}
		list, more := a.gate.next(ctx, try, q)
		run := func() {
			defer a.gate.free(bytesIn(list))
			post(list)
		}
		if !more { // which spares the last list a goroutine
			run()
			return nil
		}
		lists.Go(run)
	}
}
