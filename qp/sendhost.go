package qp

import (
	"errors"
	"fmt"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/verbs"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp/internal/protocol"
)

// This file is the send queue as the protocol sees it: a [protocol.SendQueue].

func (h *host) Request(index uint64) *protocol.Request { return &h.sq.at(index).Request }

func (h *host) wqe(r *protocol.Request) *sendWQE { return h.sq.at(uint64(r.Index)) }

func (h *host) Withdrawn(r *protocol.Request) bool { return h.wqe(r).withdrawn() }

func (h *host) Start(r *protocol.Request) bool {
	w := h.wqe(r)
	if w.Kind == protocol.SendOrWrite && !w.scattered && h.cfg.Type != UD && h.eng.Intercept == nil {
		return true // as for most requests, there is nothing to check or carry out
	}
	w.lock()
	defer w.unlock()
	var unreadable error
	switch {
	case w.withdrawn() || w.Err != nil:
		return true
	case w.Kind == protocol.Local && h.waiting == verbs.NoWait: // it locks a region
		unreadable = verbs.ErrWouldWait
	case w.Kind == protocol.SendOrWrite && w.scattered: // a message must not begin if a later part is sure to fail
		unreadable = h.dma.Check(w.sgl.spans, h.waiting)
	}
	if h.declines(unreadable) {
		return false
	}
	if w.Err = h.intercept(w); w.Err == nil {
		w.Err = h.vet(w, unreadable)
	}
	return true
}

// declines reports whether err only means that this step may not wait for the memory.
func (h *host) declines(err error) bool {
	declines := errors.Is(err, verbs.ErrWouldWait)
	h.declined = h.declined || declines
	return declines
}

// vet carries out a local request, and returns the error that w fails with before any of it is sent.
func (h *host) vet(w *sendWQE, unreadable error) *protocol.Error {
	status, err := LocalProtectionError, unreadable
	switch {
	case w.op == BindWindow:
		status, err = WindowBindError, h.dma.Bind(&w.rare.bind)
	case w.op == LocalInvalidate:
		status, err = LocalOperationError, h.dma.Invalidate(packet.RKeyFromUint32(w.Imm))
	case w.op.isAtomic() && w.Length != wordSize:
		status, err = LocalLengthError, fmt.Errorf("%v needs a local buffer of 8 bytes, not %d", w.op, w.Length)
	case w.Kind == protocol.ReadOrAtomic && h.set.InitiatorDepth == 0:
		status, err = LocalOperationError, fmt.Errorf("%v needs an InitiatorDepth above 0", w.op)
	case h.cfg.Type == UD && w.Length > uint32(w.rare.to.route.MTU):
		status, err = LocalLengthError, fmt.Errorf("a datagram of %d bytes is over the path MTU of %d", w.Length, w.rare.to.route.MTU)
	}
	if err == nil {
		return nil
	}
	return status.because(err)
}

var errInjected = errors.New("injected by the test network")

// intercept asks a test network whether w is to fail, and returns the error if that is to be at once.
func (h *host) intercept(w *sendWQE) *protocol.Error {
	if h.eng.Intercept == nil {
		return nil
	}
	peer := h.set.peer
	if h.cfg.Type == UD {
		peer.Addr, peer.QPN = w.rare.to.route.Dst, w.rare.to.qpn
	}
	fault := h.eng.Intercept(engine.Request{QPN: h.slot.QPN, ID: w.id, Op: uint8(w.op), Peer: peer.Addr, PeerQPN: peer.QPN})
	if fault.Status == 0 {
		return nil
	}
	if w.needRare().fault, w.doomed = fault, true; fault.After {
		return nil
	}
	return Status(fault.Status).because(errInjected)
}

func (h *host) Address(r *protocol.Request) (to, from packet.QPN, key packet.QKey) {
	handle := &h.wqe(r).rare.to
	h.flow.Aim(handle.route.Envelope)
	if handle.qkey&ownQKey != 0 {
		return handle.qpn, h.slot.QPN, h.set.QKey
	}
	return handle.qpn, h.slot.QPN, handle.qkey
}

// Gather and Scatter let go of a request between the calls of a Store, so that a caller of Do waits for one at most.
func (h *host) Gather(r *protocol.Request, p verbs.Payloads, offset int) bool {
	w := h.wqe(r)
	for {
		rest, ok := h.gatherSome(w, p, offset)
		if !ok || rest.Len() == 0 {
			return ok
		}
		p, offset = rest, offset+p.Len()-rest.Len()
	}
}

func (h *host) gatherSome(w *sendWQE, p verbs.Payloads, offset int) (rest verbs.Payloads, ok bool) {
	if w.call != nil {
		w.call.mu.Lock()
		defer w.call.mu.Unlock()
		if w.dataLost {
			w.Err = w.call.whyLost
		}
		if w.dataLost || w.withdrawn() { // just now, so another step is on its way
			return rest, false
		}
		p, rest = h.dma.Portion(w.sgl.spans, p)
	}
	if err := h.gather(w, p, offset); err != nil {
		if !h.declines(err) {
			w.Err = LocalProtectionError.because(err)
		}
		return rest, false
	}
	w.sent = true
	return rest, true
}

func (h *host) Scatter(r *protocol.Request, p verbs.Payloads, offset int) (err error) {
	for w := h.wqe(r); err == nil && p.Len() > 0; {
		var now verbs.Payloads
		w.lock()
		if now, p = h.dma.Portion(w.sgl.spans, p); !w.abandoned() { // or else its owner has taken the buffers back
			err = h.scatter(w, now, offset)
		}
		w.unlock()
		offset += now.Len()
	}
	return err
}

func (h *host) Complete(r *protocol.Request, cause *protocol.Error) bool {
	q, w := (*QP)(h), h.wqe(r)
	if w.doomed && cause == nil {
		cause = Status(w.rare.fault.Status).because(errInjected)
	}
	var err *Error
	if cause != nil {
		err = q.failSend(w, cause)
	}
	if c := w.call; c == nil {
		if err != nil || w.signaled {
			q.complete(&q.results.sends, Completion{ID: w.id, Op: opcodes[w.op].completion, Len: int(w.Length)}, false, err)
		}
		w.release()
	} else if c.completeOldest(w, err) {
		q.results.calls, q.results.any = append(q.results.calls, c), true
	}
	return err == nil
}

// failSend returns the error of w. Unless w is just being flushed, it fails the send queue.
func (q *QP) failSend(w *sendWQE, cause *protocol.Error) *Error {
	err := &Error{Status: Status(cause.Status), Sent: w.sent, Cause: cause.Cause}
	q.batches.result.drop()
	if err.Cause == nil {
		err.Cause = q.Err()
		return err
	}
	if silence, ok := errors.AsType[*protocol.Silence](err.Cause); ok {
		err.Cause = q.explainSilence(silence)
	}
	if w.doomed && w.rare.fault.Struck != nil {
		w.rare.fault.Struck()
	}
	if q.cfg.Type == RC {
		q.fail(err)
	} else {
		q.shown.setState(SQE, err)
	}
	return err
}
