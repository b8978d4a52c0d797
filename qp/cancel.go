package qp

import (
	"fmt"

	"github.com/goroce/roce/internal/verbs"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp/internal/protocol"
)

// This file is how a caller of Do takes its memory back. It does so under its call's own
// lock and without the step lock, since a step may be waiting in the application's
// code for another request, or for the peer's.

// lock keeps w's caller from taking its buffers back until unlock. Only a request of Do
// has such a caller.
func (w *sendWQE) lock() {
	if w.call != nil {
		w.call.mu.Lock()
	}
}

func (w *sendWQE) unlock() {
	if w.call != nil {
		w.call.mu.Unlock()
	}
}

// abandoned reports whether w's caller has left, so that w has no result to keep.
func (w *sendWQE) abandoned() bool { return w.call != nil && w.call.abandoned.Load() }

// withdrawn reports whether w was abandoned in time for none of it to be sent.
func (w *sendWQE) withdrawn() bool { return !w.sent && w.abandoned() && !w.goesOn() }

// goesOn reports whether w is sent in any case. A READ would be of use to nobody.
func (w *sendWQE) goesOn() bool { return w.op != Read && w.call.goesOn.Load() }

// abandon makes the engine let go of the memory of c's requests, and reports whether any
// of them was sent, and how many had succeeded. Those that were sent go on unseen, since the peer
// expects the rest. If the queue pair has been detached, so do the others, and they count as sent.
func (q *QP) abandon(c *call, detached bool) (sent bool, succeeded int) {
	defer q.task.Wake(0) // to skip the requests that are withdrawn
	c.mu.Lock()
	defer c.mu.Unlock()
	c.goesOn.Store(detached)
	c.abandoned.Store(true)
	sent = c.sent
	for i := c.end - uint64(c.pending); i < c.end; i++ {
		w := q.sq.at(i)
		sent = sent || !w.withdrawn()
		if !w.withdrawn() && (w.Kind == protocol.SendOrWrite || w.op == AtomicWrite) {
			q.keepCopy(w)
		} else {
			w.sgl.release()
		}
	}
	return sent, c.succeeded
}

// keepCopy has w go on from memory of its own, or fails the queue pair if it is too long.
func (q *QP) keepCopy(w *sendWQE) {
	if w.Length > MaxCancelCopy && !w.goesOn() {
		cause := fmt.Errorf("a transfer of %d bytes was cancelled under way, and only up to %d can be left behind", w.Length, MaxCancelCopy)
		w.loseData(Flushed, cause)
		w.sgl.release()
		q.shown.setState(Err, cause)
		return
	}
	data := make([]byte, w.Length)
	if err := q.dma.Gather(verbs.Payload(data), w.sgl.spans, 0, verbs.MayWait); err != nil {
		w.loseData(LocalProtectionError, err)
	}
	w.sgl.release()
	w.sgl.set([]mr.Span{mr.Bytes(data)})
}

func (w *sendWQE) loseData(status Status, cause error) {
	w.dataLost = true
	if w.call.whyLost == nil {
		w.call.whyLost = status.because(cause)
	}
}
