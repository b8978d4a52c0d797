package qp

import (
	"errors"
	"fmt"
	"time"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
)

// This file lets a graceful shutdown wait for the peer's operations that have begun.

const (
	// finishPatience is how long such an operation may make no progress. It outlasts the
	// retries of a peer with default settings.
	finishPatience = 10 * time.Second

	// A requester may ask for a long READ in pieces, and asks again for responses that were
	// lost. Nothing tells the responder that it has done so for the last time. So a READ
	// counts as over after readQuiet of silence, and more where its pieces came slowly.
	readQuiet, longestReadGap = 250 * time.Millisecond, time.Second
)

// finishing is the responder's state for that.
type finishing struct {
	closing bool          // no new operation may begin
	movedAt time.Duration // when the peer's latest operation last made progress
	cutOff  error         // why one that had begun was not finished, once closing
	unasked bool          // the latest packet is of a SEND or WRITE, and did not ask for an ACK

	lastRead mr.Remote     // the latest request, if it was a READ of a whole packet or more
	readGap  time.Duration // between that and the piece before it
}

// noteExecuted is called for each request packet that has been carried out.
func (r *responder) noteExecuted(p *packet.Packet) {
	if p.Opcode == packet.RCReadRequest && int64(p.RETH.Length) >= int64(r.set.mtu) {
		r.readGap = 0
		if r.continuesRead(p) {
			r.readGap = min(r.now-r.movedAt, longestReadGap)
		}
		r.lastRead = remoteOf(&p.RETH)
	} else {
		r.lastRead.Length = 0 // requests come in order, so every piece has been asked for
	}
	r.movedAt = r.now
	op := p.Opcode.Operation()
	r.unasked = !p.AckReq && (op == packet.OpSend || op == packet.OpWrite)
}

// continuesRead reports whether p may be the next piece of the latest READ.
func (r *responder) continuesRead(p *packet.Packet) bool {
	last := r.lastRead
	return p.Opcode == packet.RCReadRequest && last.Length > 0 && p.RETH.RKey == last.Key && p.RETH.Addr == last.Addr+last.Length
}

// comesTooLate reports whether p would begin an operation after the shutdown has begun.
func (r *responder) comesTooLate(p *packet.Packet) bool {
	return r.closing && p.Opcode.IsFirst() && !r.continuesRead(p)
}

// ignore drops a request that comes too late, as the queue pair soon will anyway.
func (r *responder) ignore() {
	drop(r.common, packet.DropQPState, RTS, "shutting down")
	r.silent = true
}

// isServing reports whether a message is partly received, or a reply partly sent.
func (r *responder) isServing() bool { return r.operation != 0 || r.replies.pending > 0 }

// finish lets no new operation begin, and reports whether those that have are over. The
// error says that one was cut off, or has stalled.
func (r *responder) finish() (done bool, err error) {
	if r.state == Err {
		return true, r.cutOff
	}
	r.closing = true
	switch silence := r.now - r.movedAt; {
	case !r.isServing():
		return r.lastRead.Length == 0 || silence >= readQuiet+4*r.readGap, nil
	case r.typ == UC: // the rest of the message may have been lost, which is no fault
		return silence >= readQuiet, nil
	case silence >= finishPatience:
		return true, errPeerStalled
	}
	return false, nil
}

var errPeerStalled = errors.New("an operation of the peer made no progress for " + finishPatience.String())

// wrapUp ends a shutdown, as the queue pair enters ERR. It records an operation that is
// left unfinished, and has the peer told of all that were finished.
func (r *responder) wrapUp() {
	if !r.closing || r.typ != RC {
		return
	}
	r.closing = false
	if r.isServing() {
		r.cutOff = fmt.Errorf("an operation of the peer was cut off: %w", r.cause)
	}
	if r.unasked && !r.owed.any {
		r.owe(packet.ACK, r.psn.Add(-1))
	}
}
