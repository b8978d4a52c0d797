package protocol

import (
	"github.com/goroce/roce/internal/selective"
	"github.com/goroce/roce/internal/verbs"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
)

// This file serves the extended READs of selective repeat. A READ changes nothing, and
// names all that is needed to answer it. So the responder need not remember one: it takes
// no slot, and any part of it can be asked for again.

const (
	// maxPieces is how many extended READs a requester cuts its window into.
	maxPieces = 1024

	// maxOpenPieces also counts those that have arrived and wait behind a gap, which takes up
	// to four round trips to fill if the second copy is lost too.
	maxOpenPieces = 4 * maxPieces

	// maxReplies is how many replies a responder queues before it drops requests for more. All pieces
	// that are open may have waited behind one lost WRITE, and the rest is room for parts that are
	// asked for again.
	maxReplies = maxOpenPieces + maxPieces
)

// readFlags returns the flags of p, which is datagram decoded, if it is a READ.
func (r *Responder) readFlags(p *packet.Packet, datagram []byte) selective.Flags {
	if p.Opcode != packet.RCReadRequest {
		return 0
	}
	return r.flagsOf(datagram)
}

func (r *Responder) isExtended(p *packet.Packet, datagram []byte) bool {
	return r.readFlags(p, datagram)&selective.Extended != 0
}

// answerEarly answers READ s ahead of its turn, and reports whether it did. One that would
// be refused must wait, so that errors come in order.
//
// Without this, one lost request would leave the path idle for a round trip, and the
// replies to all the later ones would then leave in one burst.
func (r *Responder) answerEarly(p *packet.Packet, s Seq) bool {
	reply := r.replyTo(p, s, true)
	whole := seqRange{first: s, end: reply.end}
	if whole.end-r.expected > selective.MaxSpan || !r.gap.answered.canAdd(whole) || r.activity.closing ||
		len(p.Payload) > 0 && reply.skew == 0 || !r.mayRead(reply.source) {
		return false
	}
	if !r.gap.answered.has(s) {
		whole.reads, whole.lack = 1, int(whole.end-s)*r.MTU-int(reply.source.Length)
	}
	r.gap.answered.add(whole)
	r.replies.send(reply)
	return true
}

func (r *Responder) mayRead(source mr.Remote) bool {
	return r.ResponderDepth > 0 && r.Access&mr.RemoteRead != 0 &&
		(source.Length == 0 || r.host.Read(source, verbs.Payloads{}, false) == nil)
}

// skipAnswered moves on past READs whose turn has come, but which were answered before it.
func (r *Responder) skipAnswered() {
	for len(r.gap.answered) > 0 && r.gap.answered[0].first <= r.expected {
		done := r.gap.answered[0]
		r.gap.answered.takeBefore(done.end)
		if packets := done.end - r.expected; packets > 0 {
			r.psn, r.expected = r.psn.Add(int(packets)), done.end
			r.msn += uint32(done.reads)
			r.activity.noteSkipped(uint64(max(0, int(packets)*r.MTU-done.lack)))
		}
	}
}

// reread answers READ s again. A request that joins a part whose responses were lost to
// one that never arrived reaches beyond the packet expected. That rest is left in p, to
// be received as a new request, and reread reports whether there is any.
func (r *Responder) reread(p *packet.Packet, s Seq) (rest bool) {
	again := r.replyTo(p, s, true)
	if rest = again.end > r.expected; rest {
		length := uint32(r.expected-s)*uint32(r.MTU) - uint32(again.skew)
		again.source.Length, again.end = uint64(length), r.expected
		p.PSN, p.RETH.Addr, p.RETH.Length, p.Payload = r.psn, p.RETH.Addr+uint64(length), p.RETH.Length-length, nil
	}
	if again.sent = again.end; r.ResponderDepth > 0 {
		r.replies.send(again)
	}
	return rest
}
