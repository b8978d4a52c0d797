package protocol

import (
	"math/bits"
	"slices"

	"github.com/goroce/roce/internal/fifo"
	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/internal/verbs"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
)

// A reply answers a READ, an atomic or a FLUSH.
type reply struct {
	operation  packet.Operation
	first, end Seq
	msn        uint32
	original   uint64    // of an atomic
	source     mr.Remote // of a READ: the bytes from packet next on
	skew       int       // what that packet lacks of the MTU
	extended   bool

	start, next Seq  // of the packets that are being sent
	sent        Seq  // the first packet that was never sent
	repeated    bool // the peer has asked again
}

// replyTo returns the reply to p, a READ whose first response is packet s.
func (r *Responder) replyTo(p *packet.Packet, s Seq, extended bool) reply {
	skew := r.skewOf(p)
	return reply{
		operation: packet.OpRead, first: s, end: s + r.packetsFor(p.RETH.Length, skew), sent: s,
		msn: r.msn, source: remoteOf(&p.RETH), skew: skew, extended: extended,
	}
}

// replies are those that a responder owes, and those that it may be asked for again.
type replies struct {
	pending fifo.Queue[reply] // in the order of sending
	saved   fifo.Queue[reply] // the latest, apart from those to extended READs
}

// send has a new reply sent. Those leave in the order of their requests, since a
// requester with selective repeat takes one that is overtaken for lost.
func (rs *replies) send(r reply) {
	r.start, r.next = r.first, r.first
	rs.pending.Push(r)
}

// isFull reports whether the oldest reply must be forgotten before another is saved. Twice the depth
// are kept, rounded up as rxe does.
func (rs *replies) isFull(depth int) bool {
	return rs.saved.Len() >= 2<<bits.Len(uint(max(depth, 1)-1))
}

// isStuck reports whether that reply is also the next to be sent.
func (rs *replies) isStuck(depth int) bool {
	return rs.isFull(depth) && rs.pending.Len() > 0 && rs.pending.First().first == rs.saved.First().first
}

// makeRoomForReply forgets old replies, which a peer that keeps to its depth has received.
func (r *Responder) makeRoomForReply(extended bool) *fault {
	rs, depth := &r.replies, r.ResponderDepth
	if depth == 0 {
		return invalid("the queue pair serves no READs or atomics", "a ResponderDepth above 0", 0)
	}
	for ; !extended && rs.isFull(depth); rs.saved.Drop(1) {
		if !rs.isStuck(depth) {
			continue
		}
		if !rs.pending.First().repeated {
			return invalid("the peer has too many READs and atomics outstanding", depth, rs.saved.Len()+1)
		}
		rs.pending.Drop(1)
	}
	return nil
}

// replay answers request s again, if it is remembered. A READ reads the memory anew, and may ask for
// just a part.
func (r *Responder) replay(p *packet.Packet, s Seq) {
	rs := &r.replies
	i := slices.IndexFunc(rs.saved.All(), func(old reply) bool { return old.first <= s && s < old.end })
	if i < 0 || rs.saved.All()[i].operation != p.Opcode.Operation() {
		return
	}
	again := rs.saved.All()[i]
	if again.operation == packet.OpRead {
		part, skipped := remoteOf(&p.RETH), uint64(s-again.first)*uint64(r.MTU)
		if part != again.source.Slice(skipped, part.Length) || part.Length == 0 && again.source.Length > 0 {
			return
		}
		again.source = part
	}
	again.start, again.next, again.sent, again.repeated = s, s, again.end, true

	// The requester has gone back, so this takes the place of the same reply, or goes ahead of later ones.
	pending := rs.pending.All()
	if i = slices.IndexFunc(pending, func(other reply) bool { return other.first == again.first }); i >= 0 {
		again.sent = pending[i].sent
		pending[i] = again
		return
	}
	rs.pending.Push(again)
	for pending, i = rs.pending.All(), len(pending); i > 0 && pending[i-1].first > again.first; i-- {
		pending[i-1], pending[i] = again, pending[i-1]
	}
}

// HasReplies reports whether PullReplies has anything to send.
func (r *Responder) HasReplies() bool { return !r.stopped && r.replies.pending.Len() > 0 }

// Unsent returns how many bytes the pending replies still have to carry, or at least most.
func (r *Responder) Unsent(most int) (bytes int) {
	for pending := r.replies.pending.All(); len(pending) > 0 && bytes < most; pending = pending[1:] {
		bytes += int(min(pending[0].source.Length, uint64(most)))
	}
	return bytes
}

// Requested extends at, the rest of the READ that is being answered, by the pending READs that
// continue it, until it has at least most bytes. A peer asks for a long READ in such pieces.
func (r *Responder) Requested(at mr.Remote, most int) mr.Remote {
	for _, later := range r.replies.pending.All()[1:] {
		if at.Length >= uint64(most) || later.source.Key != at.Key || later.source.Addr > at.Addr+at.Length || later.source.Addr < at.Addr {
			break
		}
		at.Length = max(at.Length, later.source.Addr-at.Addr+later.source.Length)
	}
	return at
}

// PullReplies adds replies to a turn, oldest first. Once all are out, it carries out a refusal that
// was waiting for them.
func (r *Responder) PullReplies(granted *path.Turn) {
	t, rs := &turn{Turn: granted}, &r.replies
	r.activity.movedAt, r.activity.replied = r.now, true
	for rs.pending.Len() > 0 && !t.Over() {
		r.putReply(t, &rs.pending.All()[0])
	}
	if rs.pending.Len() == 0 && r.fatal != nil {
		r.refuse(r.fatal)
	}
}

// shapeOfReply returns the opcode and the payload size of a reply's next packet.
func (r *Responder) shapeOfReply(reply *reply) (packet.Opcode, int) {
	size := int(min(reply.source.Length, uint64(r.MTU-reply.skew)))
	switch first, last := reply.next == reply.start, uint64(size) == reply.source.Length; {
	case reply.operation == packet.OpCompareSwap || reply.operation == packet.OpFetchAdd:
		return packet.RCAtomicAcknowledge, size
	case first && last:
		return packet.RCReadResponseOnly, size
	case r.packs && reply.extended && packet.RCReadResponseLast.Len(size) > r.fullDatagram(): // it has no room for an AETH
	case first:
		return packet.RCReadResponseFirst, size
	case last:
		return packet.RCReadResponseLast, size
	}
	return packet.RCReadResponseMiddle, size
}

// putReply emits the next packet of a reply, or the next run of Middle packets.
func (r *Responder) putReply(t *turn, reply *reply) {
	op, size := r.shapeOfReply(reply)
	p, again := t.compose(r.PeerQPN, op, r.psnOf(reply.next)), reply.next < reply.sent
	p.AETH.Syndrome, p.AETH.MSN, p.AtomicAckETH.Original = packet.ACK, reply.msn, reply.original
	t.Apart(again)
	var data verbs.Payloads
	switch {
	case op != packet.RCReadResponseMiddle || uint64(size) == reply.source.Length:
		data = t.add(size)
	case again:
		data = t.AddMiddles(&t.packet, size, int(min(Seq((reply.source.Length-1)/uint64(size)), reply.sent-reply.next)))
	default:
		data = t.AddMiddles(&t.packet, size, int((reply.source.Length-1)/uint64(size)))
	}
	if t.Apart(false); again {
		r.host.Count(verbs.Retransmitted, uint64(data.Parts()))
	}
	if f := r.read(reply, data); f != nil {
		t.Undo()
		f.psn = p.PSN
		r.abortReply(t, reply, f)
		return
	}
	reply.next += Seq(data.Parts())
	reply.sent = max(reply.sent, reply.next)
	reply.source.Addr += uint64(data.Len())
	reply.source.Length -= uint64(data.Len())
	if reply.skew = 0; reply.source.Length == 0 {
		r.replies.pending.Drop(1)
	}
}

// read fills a response's payload. Rights can be taken away between any two.
func (r *Responder) read(reply *reply, payload verbs.Payloads) *fault {
	switch {
	case payload.Len() == 0:
		return nil
	case r.Access&mr.RemoteRead == 0:
		return invalid("the queue pair's Access forbids the operation", r.Access, mr.RemoteRead)
	}
	return denied(r.host.Read(reply.source, payload, reply.next < reply.sent))
}

// abortReply ends a READ whose memory has been taken away. If the data had been
// sent before, the owner may rightly think the READ over, and the queue pair lives
// on: a requester that still wants the data fails by the NAK, and others ignore it.
func (r *Responder) abortReply(t *turn, reply *reply, f *fault) {
	r.count(f)
	if reply.next >= reply.sent {
		r.refuse(f)
		return
	}
	r.replies.pending.Drop(1)
	r.putACK(t, f.syndrome, f.psn, nil)
}
