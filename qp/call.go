package qp

import (
	"context"
	"fmt"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/mr"
)

// MaxCancelCopy is the longest SEND or WRITE that [QP.Do] can leave behind when
// it is cancelled: 1 MiB.
const MaxCancelCopy = 1 << 20

// A call is a list of requests that a caller of Do waits for.
type call struct {
	done    chan struct{}
	pending int
	sent    bool
	err     *Error // of the first that failed
}

// Do posts requests together and waits until all have completed. It waits for
// room in the send queue, and reports to its caller instead of the CQ. The error
// is an [*Error] for the first request that failed, whose Sent covers them all,
// unless the list was invalid; then nothing was posted.
//
// When Do returns, for any reason, the engine is done with the caller's memory.
// If ctx ends first, requests that have not started are withdrawn, and those
// that have go on from a copy, or with their result discarded; the status is
// [Flushed]. Only a started SEND or WRITE above [MaxCancelCopy] cannot be left
// behind, and moves the queue pair to ERR.
func (q *QP) Do(ctx context.Context, wrs ...SendWR) error {
	switch err := ctx.Err(); {
	case err != nil:
		return &Error{Status: Flushed, Cause: err}
	case len(wrs) == 0:
		return nil
	case len(wrs) > q.cfg.SendDepth:
		return fmt.Errorf("qp: do: %d requests at once, but SendDepth is %d", len(wrs), q.cfg.SendDepth)
	}
	c, err := q.startCall(ctx, wrs)
	if err != nil {
		return err
	}
	if !await(ctx, c.done) {
		q.abandon(c, ctx.Err())
	}
	if c.err != nil {
		err = &Error{Status: c.err.Status, Sent: c.sent, Cause: c.err.Cause}
	}
	q.sq.mu.Lock()
	q.sq.idle = append(q.sq.idle, c)
	q.sq.mu.Unlock()
	return err
}

func (q *QP) startCall(ctx context.Context, wrs []SendWR) (*call, error) {
	sq := &q.sq
	if sq.crowd.Load() == 0 {
		if c, err := q.tryCall(wrs); c != nil || err != nil {
			return c, err
		}
	}
	sq.crowd.Add(1)
	defer sq.crowd.Add(-1)
	select {
	case sq.turnstile <- struct{}{}:
		defer func() { <-sq.turnstile }()
	case <-ctx.Done():
		return nil, &Error{Status: Flushed, Cause: ctx.Err()}
	}
	for {
		if c, err := q.tryCall(wrs); c != nil || err != nil {
			return c, err
		}
		if !await(ctx, sq.room) {
			return nil, &Error{Status: Flushed, Cause: ctx.Err()}
		}
	}
}

// tryCall posts all of wrs or none. It returns nothing if there is no room.
func (q *QP) tryCall(wrs []SendWR) (*call, error) {
	q.sq.mu.Lock()
	c, err := q.fillCall(wrs)
	alone := c != nil && q.sq.publish(len(wrs))
	q.sq.mu.Unlock()
	if c != nil {
		q.kick(alone)
	}
	return c, err
}

func (q *QP) fillCall(wrs []SendWR) (*call, error) {
	sq := &q.sq
	if sq.refusal != nil {
		return nil, &Error{Status: Flushed, Cause: sq.refusal}
	}
	if sq.free() < len(wrs) {
		return nil, nil
	}
	tail := sq.tail.Load()
	n, err := q.fill(wrs)
	if err != nil {
		for i := range uint64(n) {
			sq.at(tail + i).release()
		}
		return nil, err
	}
	var c *call
	if last := len(sq.idle) - 1; last >= 0 {
		c, sq.idle = sq.idle[last], sq.idle[:last]
	} else {
		c = &call{done: make(chan struct{}, 1)}
	}
	c.pending, c.sent, c.err = n, false, nil
	for i := range uint64(n) {
		sq.at(tail + i).call = c
	}
	return c, nil
}

// abandon ends c at once, unless it has just ended by itself.
func (q *QP) abandon(c *call, cause error) {
	q.lock()
	defer q.unlock()
	if c.pending == 0 {
		<-c.done
		return
	}
	m := &q.m
	if c.err == nil {
		c.err = &Error{Status: Flushed, Cause: cause}
	}
	var tooLong uint32
	for i := m.req.head; i < m.req.posted; i++ {
		w := m.sq.at(i)
		if w.call != c {
			continue
		}
		w.call, w.abandoned = nil, true
		switch {
		case !m.req.wasSent(i, w):
			// If it has packet numbers it is the last to have, so it can give them back.
			w.class, w.end = classLocal, w.first
			w.sgl.release()
			continue
		case w.class != classPush && w.op != AtomicWrite:
			w.sgl.release()
		case w.length > MaxCancelCopy:
			tooLong = w.length
		default:
			m.keepCopy(w)
		}
		c.sent = true
	}
	if tooLong > 0 {
		m.fail(fmt.Errorf("a transfer of %d bytes was cancelled under way, and only up to %d can be left behind", tooLong, MaxCancelCopy))
	}
}

// keepCopy has w go on from memory of its own.
func (m *machine) keepCopy(w *sendWQE) {
	data := make([]byte, w.length)
	if err := m.dma.Gather(data, w.sgl.spans, 0, engine.MayWait); err != nil && w.err == nil {
		w.err = &Error{Status: LocalProtectionError, Cause: err}
	}
	w.sgl.release()
	w.sgl.set([]mr.Span{mr.Bytes(data)})
}
