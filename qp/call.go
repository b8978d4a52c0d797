package qp

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/goroce/roce/internal/chans"
	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/qp/internal/protocol"
)

// MaxCancelCopy is 1 MiB, the length of the longest SEND or WRITE that [QP.Do] can cancel after it
// has started without failing the queue pair. Do copies the data, so that the request can finish in
// the background.
const MaxCancelCopy = 1 << 20

// A call is a list of requests that a caller of Do waits for.
type call struct {
	done chan struct{} // gets a token once all have completed

	// mu guards what follows and the requests' buffers, so a step holds it while it copies
	// to or from those.
	mu        sync.Mutex
	end       uint64          // in the send queue, of the last request
	pending   int             // requests before end that have not completed
	sent      bool            // of those that have
	err       *Error          // of the first that failed
	succeeded int             // before that
	whyLost   *protocol.Error // for the first whose dataLost is set
	abandoned atomic.Bool
	goesOn    atomic.Bool // although it is abandoned, and even where it has not started
}

// completeOldest ends w, the call's oldest request, and reports whether the caller is to be woken.
func (c *call) completeOldest(w *sendWQE, err *Error) (last bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.sent = c.sent || w.sent
	if c.err = cmp.Or(c.err, err); c.err == nil && !c.abandoned.Load() {
		c.succeeded++
	}
	c.pending--
	w.release()
	return c.pending == 0 && !c.abandoned.Load()
}

// Do posts requests together and waits until all have completed. It waits for room in the send
// queue, and reports to its caller instead of the CQ. If the list is invalid, nothing is posted.
// Otherwise the error is an [*Error] for the first request that failed, and its Sent field covers
// all the requests.
//
// When Do returns, for any reason, the engine is done with the caller's memory. If ctx ends first,
// the status is [Flushed]. Requests that have not started are then withdrawn. Those that have
// started finish in the background, from a copy of their data or with their result discarded. The
// exception is a started SEND or WRITE longer than [MaxCancelCopy], whose cancellation moves the
// queue pair to ERR. Cancelling does not wait for an [mr.Store], a Persist hook or [mr.Region.Do],
// unless it holds the memory of these requests.
func (q *QP) Do(ctx context.Context, wrs ...SendWR) error { return q.do(ctx, q.detached, wrs) }

// do is Do, for a caller who also leaves when detached is closed.
func (q *QP) do(ctx context.Context, detached <-chan struct{}, wrs []SendWR) error {
	switch err := ctx.Err(); {
	case err != nil:
		return &Error{Status: Flushed, Cause: err}
	case len(wrs) == 0:
		return nil
	case len(wrs) > q.cfg.SendDepth:
		return fmt.Errorf("qp: do: %d requests at once, but SendDepth is %d", len(wrs), q.cfg.SendDepth)
	}
	c, err := q.startCall(ctx, detached, wrs, nil)
	if needsReadInline(err) {
		var inline inlineData
		if inline, err = q.readInline(wrs); err == nil {
			c, err = q.startCall(ctx, detached, wrs, inline)
		}
	}
	if err != nil {
		return err
	}
	q.task.Await(c.done, ctx.Done(), detached)
	// Requests that have completed by now count, even though the context has ended.
	if !chans.Take(ctx, detached, c.done) && !chans.IsReady(c.done) {
		sent, succeeded := q.abandon(c, ctx.Err() == nil)
		return &Error{Status: Flushed, Sent: sent, Index: min(succeeded, len(wrs)-1), Cause: q.whyLeft(ctx)}
	}
	if c.err != nil {
		err = &Error{Status: c.err.Status, Sent: c.sent, Index: c.succeeded, Cause: c.err.Cause}
	}
	q.sq.mu.Lock()
	q.sq.idle = append(q.sq.idle, c)
	q.sq.mu.Unlock()
	return err
}

// whyLeft returns why the caller of Do has stopped waiting.
func (q *QP) whyLeft(ctx context.Context) error {
	return q.explainWait(cmp.Or(ctx.Err(), engine.ErrDetached))
}

func (q *QP) startCall(ctx context.Context, detached <-chan struct{}, wrs []SendWR, inline inlineData) (*call, error) {
	sq := &q.sq
	if sq.waiters.Load() == 0 {
		if c, err := q.tryCall(wrs, inline); c != nil || err != nil {
			return c, err
		}
	}
	sq.waiters.Add(1)
	defer sq.waiters.Add(-1)
	if !chans.Take(ctx, detached, sq.turnstile) {
		return nil, &Error{Status: Flushed, Cause: q.whyLeft(ctx)}
	}
	defer chans.Signal(sq.turnstile)
	for {
		if c, err := q.tryCall(wrs, inline); c != nil || err != nil {
			return c, err
		}
		if !chans.Take(ctx, detached, sq.room) {
			return nil, &Error{Status: Flushed, Cause: q.whyLeft(ctx)}
		}
	}
}

// tryCall posts all of wrs or none. It returns nothing if there is no room.
func (q *QP) tryCall(wrs []SendWR, inline inlineData) (*call, error) {
	q.sq.mu.Lock()
	c, err := q.fillCall(wrs, inline)
	if c == nil {
		q.sq.mu.Unlock()
		return nil, err
	}
	bytes, alone := q.sq.publish(len(wrs))
	q.sq.mu.Unlock()
	q.task.Called(bytes, alone)
	return c, nil
}

func (q *QP) fillCall(wrs []SendWR, inline inlineData) (*call, error) {
	sq := &q.sq
	if sq.refusal != nil {
		return nil, &Error{Status: Flushed, Cause: sq.refusal}
	}
	if sq.free() < len(wrs) {
		return nil, nil
	}
	tail := sq.tail.Load()
	n, err := q.fill(wrs, inline)
	if err != nil {
		sq.discard(n)
		return nil, err
	}
	var c *call
	if last := len(sq.idle) - 1; last >= 0 {
		c, sq.idle = sq.idle[last], sq.idle[:last]
	} else {
		c = &call{done: make(chan struct{}, 1)}
	}
	c.end, c.pending, c.succeeded, c.sent, c.err = tail+uint64(n), n, 0, false, nil
	for i := range uint64(n) {
		w := sq.at(tail + i)
		w.call, w.Cancellable = c, true
	}
	return c, nil
}
