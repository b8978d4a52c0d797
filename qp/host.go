package qp

import (
	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/internal/verbs"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp/internal/protocol"
)

// host is a QP as its protocol sees it: a [protocol.Host]. The methods for its send queue are in
// sendhost.go, and those that move a batch in batching.go.
type host QP

// Drop implements [protocol.Host]. A fault can show while no batch is in hand.
func (h *host) Drop(reason packet.DropReason, expected, actual string) {
	peer := h.set.route.Dst
	if h.arrival != nil {
		peer = h.arrival.Src
	}
	h.slot.Drop(packet.Drop{Reason: reason, Peer: peer, Expected: expected, Actual: actual})
}

// drop counts the packet in hand as dropped.
func drop[E, A any](q *QP, reason packet.DropReason, expected E, actual A) {
	q.slot.Drop(engine.Detail(q.eng, packet.Drop{Reason: reason, Peer: q.arrival.Src}, expected, actual))
}

func (h *host) WantsDetail(reason packet.DropReason) bool { return h.eng.WantsDetail(reason) }
func (h *host) Count(kind verbs.Incident, n uint64)       { h.slot.Count(kind, n) }
func (h *host) Keep(n int, spare int64) bool              { return h.eng.Keep(n, spare) }
func (h *host) Release(n int)                             { h.eng.Release(n) }
func (h *host) PullReplies()                              { (*QP)(h).sendReplies(h.eng.MaxInFlight + path.Burst) }
func (h *host) Invalidate(key packet.RKey) error          { return h.dma.Invalidate(key) }

func (h *host) Atomic(at mr.Remote, need mr.Access, change verbs.Change) (uint64, *verbs.Refusal) {
	return h.dma.Atomic(at, need, change)
}

func (h *host) Flush(at mr.Remote, need mr.Access, whole bool) *verbs.Refusal {
	return h.dma.Flush(at, need, whole)
}

func (h *host) Refuse(err *protocol.Error, theirs protocol.Status) {
	q, failure, hadRecv := (*QP)(h), errorOf(err), h.recvTaken
	if hadRecv {
		q.completeRecv(Completion{Op: CompletedRecv}, false, failure)
	}
	if hadRecv && Status(theirs) != RemoteAccessError {
		q.fail(failure)
	} else {
		q.failWith(eventFor(Status(theirs)), failure)
	}
}

// eventFor returns the responder's event for a request that ends with status.
func eventFor(status Status) EventType {
	switch status {
	case RemoteInvalidRequest:
		return EventQPRequestError
	case RemoteAccessError:
		return EventQPAccessError
	}
	return EventQPFatal
}

func (h *host) TakeRecv() (length int64, ok bool) {
	if !(*QP)(h).takeRecv() {
		return 0, false
	}
	spans := h.recv.sgl.spans
	length, _ = measure(spans, len(spans))
	return min(length, longestMessage), true
}

// takeRecv sees to it that q.recv holds a receive, if there is one.
func (q *QP) takeRecv() bool {
	switch {
	case q.recvTaken || q.destroyed: // whoever found the queue pair earlier may still flush it
	case q.rings != nil:
		if wr, ok := q.rings.TakeRecv(); ok {
			q.recv.set(wr.ID, wr.SGL)
			q.recvTaken = true
		}
	default:
		q.recvTaken = q.rq.take(&q.recv)
	}
	return q.recvTaken
}

func (h *host) Deliver(m protocol.Message) {
	c := Completion{Op: CompletedRecv, Len: m.Len, SrcQP: m.From}
	switch {
	case m.Last.Operation() == packet.OpWrite:
		c.Op = CompletedRecvWriteImm
	case m.Last.Has(packet.PartIETH):
		c.Flags, c.Invalidated = WithInvalidate, m.Invalidated
	case h.cfg.Type == UD:
		c.Flags = WithGRH
	}
	if m.Last.Has(packet.PartImmDt) {
		c.Flags, c.Imm = c.Flags|WithImm, m.Imm
	}
	(*QP)(h).completeRecv(c, m.Solicited, nil)
}

func (h *host) FailRecv(err *protocol.Error, fatal bool) {
	q, failure := (*QP)(h), errorOf(err)
	if q.completeRecv(Completion{Op: CompletedRecv}, false, failure); fatal {
		q.fail(failure)
	}
}

func (q *QP) completeRecv(c Completion, solicited bool, err *Error) {
	c.ID, q.recvTaken = q.recv.id, false
	q.recv.sgl.release()
	q.batches.message.drop()
	q.complete(&q.results.receives, c, solicited, err)
}

// flushReceives ends the queue pair's own receives, and one that it has taken from an SRQ.
func (q *QP) flushReceives(cause error) {
	var err *Error
	// The limit is for rings, which their program could fill as fast as they are emptied.
	for left := q.eng.Limits.QueueDepth; q.recvTaken || left >= 0 && q.cfg.SRQ == nil && q.takeRecv(); left-- {
		if err == nil {
			err = &Error{Status: Flushed, Cause: cause}
		}
		q.completeRecv(Completion{Op: CompletedRecv}, false, err)
	}
}
