package protocol

import (
	"time"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
)

// This file is the responder's part in an orderly end: it takes no new operation, and tells how far
// those that the peer has begun have come.

// longestReadGap is the most time between two READs that pass for pieces of one.
const longestReadGap = time.Second

// activity is what the responder knows of the peer's latest operation.
type activity struct {
	closing  bool // no new operation may begin
	detached bool // none may go on either

	movedAt time.Duration // when it last made progress
	replied bool          // a reply to it is about to leave
	unasked bool          // its latest packet is of a SEND or WRITE, and did not ask for an ACK

	lastRead mr.Remote     // the latest request, if it was a READ of a whole packet or more
	reads    uint64        // counts such READs
	readGap  time.Duration // the longest wait for a piece of the READ that lastRead belongs to
}

// noteExecuted is called for each request packet that has been carried out. If that is a READ, its first
// response has room for so many bytes.
func (a *activity) noteExecuted(p *packet.Packet, room int, now time.Duration) {
	a.unasked = !p.AckReq && carriesData(p)
	if p.Opcode != packet.RCReadRequest || int64(p.RETH.Length) < int64(room) {
		a.movedAt, a.lastRead.Length = now, 0 // requests come in order, so no piece is left
		return
	}
	if gap := now - a.movedAt; a.continuesRead(p) && gap < longestReadGap {
		a.readGap = max(a.readGap, gap)
	} else {
		a.readGap = 0
	}
	a.movedAt, a.lastRead = now, remoteOf(&p.RETH)
	a.reads++
}

// noteSkipped is called for the bytes of READs that were answered ahead of their turn. They are taken
// for pieces of the latest READ, so that the next piece still continues it.
func (a *activity) noteSkipped(bytes uint64) {
	if a.lastRead.Length > 0 {
		a.lastRead.Length += bytes
	}
}

// sent is [Machine.Sent].
func (a *activity) sent(now time.Duration) {
	if a.replied {
		a.movedAt, a.replied = now, false
	}
}

// continuesRead reports whether p may be the next piece of the latest READ.
func (a *activity) continuesRead(p *packet.Packet) bool {
	last := a.lastRead
	return p.Opcode == packet.RCReadRequest && last.Length > 0 && p.RETH.RKey == last.Key && p.RETH.Addr == last.Addr+last.Length
}

// refuses reports whether p, the request that is expected, comes too late. An empty WRITE is no
// operation but a keepalive, which must be answered to the last.
func (a *activity) refuses(p *packet.Packet) bool {
	if !a.closing && !a.detached || p.Opcode == packet.RCWriteOnly && p.RETH.Length == 0 {
		return false
	}
	return a.detached || p.Opcode.IsFirst() && !a.continuesRead(p)
}

// ignores reports whether p, which is not the request that is expected, must go unanswered. Only the
// answer to a SEND or WRITE that comes early or again touches no memory.
func (a *activity) ignores(p *packet.Packet) bool { return a.detached && !carriesData(p) }

// WindDown lets the peer begin no new operation.
func (r *Responder) WindDown() { r.activity.closing = true }

// Detach keeps the peer away from all memory, even in an operation that it has begun.
func (r *Responder) Detach() {
	r.activity.detached, r.activity.lastRead.Length, r.message.operation = true, 0, 0
	r.dropWork()
}

// IsBusy reports whether a message is partly received, or a reply partly sent.
func (r *Responder) IsBusy() bool { return r.message.operation != 0 || r.replies.pending.Len() > 0 }

// MovedAt returns when an operation of the peer last made progress.
func (r *Responder) MovedAt() time.Duration { return r.activity.movedAt }

// LastRead reports whether the latest request may have been a piece of a longer READ, how many such
// requests there have been, and the longest wait so far for a piece of that READ.
func (r *Responder) LastRead() (mayGoOn bool, count uint64, gap time.Duration) {
	return r.activity.lastRead.Length > 0, r.activity.reads, r.activity.readGap
}

// Flush ends all that the responder has to do, because the queue pair has failed. If it was winding
// down, the peer is told of all operations that were finished, and Flush reports whether one was not.
func (r *Responder) Flush() (cutOff bool) {
	if r.activity.closing && r.Transport == packet.RC {
		r.activity.closing, cutOff = false, r.IsBusy()
		if r.activity.unasked && !r.ack.owed {
			r.owe(packet.ACK, r.psn.Add(-1))
		}
	}
	r.dropWork()
	return cutOff
}
