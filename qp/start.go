package qp

import (
	"errors"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/internal/verbs"
	"github.com/goroce/roce/packet"
)

// mustWaitToStart reports whether w is held back by the state, a fence or the depth.
func (r *requester) mustWaitToStart(w *sendWQE) bool {
	blocked := r.state == SQD ||
		w.flags&Fence != 0 && len(r.fetches) > 0 ||
		w.class == classFetch && r.fetching >= r.fetchDepth(w)
	return blocked && !w.withdrawn()
}

// fetchDepth returns how many fetches may be outstanding, with w. READs that take no slot
// at the peer go beyond the default, since a long path needs more to be kept full.
func (r *requester) fetchDepth(w *sendWQE) int {
	if r.selective && w.op == Read && !r.set.capsReads {
		return maxPieces
	}
	return max(1, r.set.initiatorDepth)
}

// start gives w its packet numbers, or carries it out if it is local. It reports
// false if w must wait.
func (r *requester) start(t *turn, w *sendWQE) bool {
	if r.mustWaitToStart(w) {
		return false
	}
	w.first, w.end, w.weight = r.high, r.high, path.MinWeight
	if w.class != classLocal && !w.withdrawn() && !t.Fits(1) {
		return false
	}
	// Most requests are one buffer to push, and have nothing to be checked or carried out.
	plain := w.class == classPush && !w.scattered && r.typ != UD && r.slot.Engine.Intercept == nil
	if !plain && !r.prepareToStart(w) {
		return false
	}
	r.started++
	if w.class == classFetch {
		r.fetching++
	}
	if w.err == nil && w.class != classLocal {
		packets, weight := r.measure(w)
		if w.op == Read && t.HasSmallSocket() {
			// The window allows for lone datagrams, which take twice their size in a socket.
			weight -= weight / 3
		}
		w.end, w.weight = w.first+packets, int16(weight)
	}
	return true
}

// prepareToStart checks w, or carries it out if it is local, and sets w.err if that fails.
// It reports false if this step may not wait for the memory that it would need.
func (r *requester) prepareToStart(w *sendWQE) bool {
	w.lock()
	defer w.unlock()
	if w.withdrawn() || w.err != nil {
		return true
	}
	if w.class == classLocal && r.waiting == verbs.NoWait {
		r.declined = true // it locks a region
		return false
	}
	// A message must not begin if a later part of it is sure to fail.
	var unreadable error
	if w.class == classPush && w.scattered {
		unreadable = r.dma.Check(w.sgl.spans, r.waiting)
	}
	if r.declines(unreadable) {
		return false
	}
	w.err = r.vet(w, unreadable)
	return true
}

// measure returns how many packet numbers w takes, and what each counts in the window.
func (r *requester) measure(w *sendWQE) (packets seq, weight int) {
	if r.typ == UD || w.class != classPush && w.op != Read {
		return 1, path.MinWeight
	}
	return r.packetsFor(w.length), path.Weight(int(min(w.length, uint32(r.set.mtu))))
}

// vet returns the error that w fails with before any of it is sent.
func (r *requester) vet(w *sendWQE, unreadable error) *Error {
	if intercept := r.slot.Engine.Intercept; intercept != nil {
		if err := r.intercept(w, intercept); err != nil {
			return err
		}
	}
	status, err := LocalProtectionError, unreadable
	switch {
	case w.op == BindWindow:
		status, err = WindowBindError, r.dma.Bind(&w.rare.bind)
	case w.op == LocalInvalidate:
		status, err = LocalOperationError, r.dma.Invalidate(packet.RKeyFromUint32(w.imm))
	case w.op.isAtomic() && w.length != wordSize:
		return failure(LocalLengthError, "%v needs a local buffer of 8 bytes, not %d", w.op, w.length)
	case w.class == classFetch && r.set.initiatorDepth == 0:
		return failure(LocalOperationError, "%v needs an InitiatorDepth above 0", w.op)
	case r.typ == UD && w.length > uint32(w.rare.to.route.MTU):
		return failure(LocalLengthError, "a datagram of %d bytes is over the path MTU of %d", w.length, w.rare.to.route.MTU)
	}
	if err != nil {
		return &Error{Status: status, Cause: err}
	}
	return nil
}

var errInjected = errors.New("injected by the test network")

// intercept asks a test network whether w is to fail.
func (r *requester) intercept(w *sendWQE, ask func(engine.Request) engine.Fault) *Error {
	peer := r.set.peer
	if r.typ == UD {
		peer.Addr, peer.QPN = w.rare.to.route.Dst, w.rare.to.qpn
	}
	fault := ask(engine.Request{QPN: r.slot.QPN, ID: w.id, Op: uint8(w.op), Peer: peer.Addr, PeerQPN: peer.QPN})
	if fault.Status == 0 {
		return nil
	}
	w.needRare().fault, w.doomed = fault, true
	if fault.After {
		return nil
	}
	return &Error{Status: Status(fault.Status), Cause: errInjected}
}
