package qp

import (
	"fmt"
	"time"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
)

// This file is the responder's part in a graceful shutdown: it takes no new operation,
// and tells how far those that the peer has begun have come.

// longestReadGap is the most time between two READs that pass for pieces of one.
const longestReadGap = time.Second

// windDown is the responder's state for that.
type windDown struct {
	closing bool          // no new operation may begin
	movedAt time.Duration // when the peer's latest operation last made progress
	cutOff  error         // why one that had begun was not finished, once closing
	unasked bool          // the latest packet is of a SEND or WRITE, and did not ask for an ACK

	lastRead mr.Remote     // the latest request, if it was a READ of a whole packet or more
	reads    uint64        // counts such READs
	readGap  time.Duration // the longest wait for a piece of the READ that lastRead belongs to
}

// noteExecuted is called for each request packet that has been carried out.
func (r *responder) noteExecuted(p *packet.Packet) {
	op := p.Opcode.Operation()
	r.unasked = !p.AckReq && (op == packet.OpSend || op == packet.OpWrite)
	if op != packet.OpRead || int64(p.RETH.Length) < int64(r.set.mtu) {
		r.movedAt, r.lastRead.Length = r.now, 0 // requests come in order, so no piece is left
		return
	}
	if gap := r.now - r.movedAt; r.continuesRead(p) && gap < longestReadGap {
		r.readGap = max(r.readGap, gap)
	} else {
		r.readGap = 0
	}
	r.movedAt, r.lastRead = r.now, remoteOf(&p.RETH)
	r.reads++
}

// noteSkipped is called for the packets of READs that were answered ahead of their turn.
// They are taken for pieces of the latest READ, so that the next piece still continues it.
func (r *responder) noteSkipped(packets seq) {
	if r.lastRead.Length > 0 {
		r.lastRead.Length += uint64(packets) * uint64(r.set.mtu)
	}
}

// continuesRead reports whether p may be the next piece of the latest READ.
func (r *responder) continuesRead(p *packet.Packet) bool {
	last := r.lastRead
	return p.Opcode == packet.RCReadRequest && last.Length > 0 && p.RETH.RKey == last.Key && p.RETH.Addr == last.Addr+last.Length
}

// comesTooLate reports whether p would begin an operation after the shutdown has begun. An
// empty WRITE is no operation but a keepalive, which must be answered to the last.
func (r *responder) comesTooLate(p *packet.Packet) bool {
	if !r.closing && !r.detached || p.Opcode == packet.RCWriteOnly && p.RETH.Length == 0 {
		return false
	}
	return r.detached || p.Opcode.IsFirst() && !r.continuesRead(p)
}

// isBusy reports whether a message is partly received, or a reply partly sent.
func (r *responder) isBusy() bool { return r.operation != 0 || r.replies.pending > 0 }

func (r *responder) service() engine.Service {
	if r.state == Err {
		return engine.Service{CutOff: r.cutOff, Reads: r.reads}
	}
	return engine.Service{
		Busy: r.isBusy(), Unreliable: r.typ != RC, Silence: r.now - r.movedAt,
		ReadMayGoOn: r.lastRead.Length > 0, Reads: r.reads, ReadGap: r.readGap,
	}
}

// wrapUp ends a shutdown, as the queue pair enters ERR. It records an operation that is
// left unfinished, and has the peer told of all that were finished.
func (r *responder) wrapUp() {
	if !r.closing || r.typ != RC {
		return
	}
	r.closing = false
	if r.isBusy() {
		r.cutOff = fmt.Errorf("an operation of the peer was cut off: %w", r.cause)
	}
	if r.unasked && !r.owed.any {
		r.owe(packet.ACK, r.psn.Add(-1))
	}
}
