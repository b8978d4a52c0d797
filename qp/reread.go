package qp

import (
	"github.com/goroce/roce/internal/selective"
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

	// maxSlotless is how many replies to them a responder queues. All that are open may have waited
	// behind one lost WRITE, and the rest is room for parts that are asked for again.
	maxSlotless = maxOpenPieces + maxPieces
)

// isExtendedRead reports whether p, which is datagram decoded, is such a READ.
func (r *responder) isExtendedRead(p *packet.Packet, datagram []byte) bool {
	return p.Opcode == packet.RCReadRequest && r.flagsOf(datagram)&selective.Extended != 0
}

func (r *responder) isUnordered(p *packet.Packet, datagram []byte) bool {
	return r.isExtendedRead(p, datagram) && r.flagsOf(datagram)&selective.Unordered != 0
}

// answerEarly answers READ s ahead of its turn, and reports whether it did. One that would
// be refused must wait, so that errors come in order.
//
// Without this, one lost request would leave the path idle for a round trip, and the
// replies to all the later ones would then leave in one burst.
func (r *responder) answerEarly(p *packet.Packet, s seq) bool {
	source := remoteOf(&p.RETH)
	whole := stretch{first: s, end: s + r.packetsFor(p.RETH.Length)}
	if whole.end-r.expected > selective.MaxSpan || !r.answered.canAdd(whole) || r.closing || len(p.Payload) > 0 || !r.mayRead(source) {
		return false
	}
	if !r.answered.has(s) {
		whole.reads = 1
	}
	r.answered.add(whole)
	r.replies.addSlotless(reply{first: s, end: whole.end, sent: s, msn: r.msn, source: source})
	return true
}

func (r *responder) mayRead(source mr.Remote) bool {
	return r.set.responderDepth > 0 && r.set.access&mr.RemoteRead != 0 &&
		(source.Length == 0 || r.dma.Read(source, nil, false) == nil)
}

// skipAnswered moves on past READs whose turn has come, but which were answered before it.
func (r *responder) skipAnswered() {
	for len(r.answered) > 0 && r.answered[0].first <= r.expected {
		done := r.answered[0]
		r.answered.takeBefore(done.end)
		if packets := done.end - r.expected; packets > 0 {
			r.psn, r.expected = r.psn.Add(int(packets)), done.end
			r.msn += uint32(done.reads)
			r.noteSkipped(packets)
		}
	}
}

// reread answers READ s again. A request that joins a part whose responses were lost to
// one that never arrived reaches beyond the packet expected. That rest is left in p, to
// be received as a new request, and reread reports whether there is any.
func (r *responder) reread(p *packet.Packet, s seq) (rest bool) {
	source, end := remoteOf(&p.RETH), s+r.packetsFor(p.RETH.Length)
	if rest = end > r.expected; rest {
		source.Length, end = uint64(r.expected-s)*uint64(r.set.mtu), r.expected
		p.PSN, p.RETH.Addr, p.RETH.Length = r.psn, p.RETH.Addr+source.Length, p.RETH.Length-uint32(source.Length)
	}
	if r.set.responderDepth > 0 {
		r.replies.addSlotless(reply{first: s, end: end, sent: end, msn: r.msn, source: source})
	}
	return rest
}
