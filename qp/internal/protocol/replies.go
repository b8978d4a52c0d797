package protocol

import (
	"math/bits"
	"slices"

	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/internal/verbs"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
)

// A reply answers a READ, an atomic or a FLUSH. It is kept after it is sent, in
// case the request comes again.
type reply struct {
	operation  packet.Operation
	first, end Seq
	msn        uint32
	source     mr.Remote // of a READ
	original   uint64    // of an atomic

	// What is being sent: the packets from start, now at next, for the bytes left.
	pending     bool
	repeated    bool
	start, next Seq
	left        mr.Remote
	sent        Seq // the first packet never sent
}

// replies are the latest ones, oldest first.
type replies struct {
	list    []reply
	pending int // how many are, with the extended ones
	oldest  int // none before this index is pending

	extended []reply // to extended READs, which are all pending and then forgotten
}

func (rs *replies) addExtended(r reply) {
	r.operation, r.pending = packet.OpRead, true
	r.start, r.next, r.left = r.first, r.first, r.source
	rs.extended = append(rs.extended, r)
	rs.pending++
}

// first returns the pending reply to send next.
func (rs *replies) first() *reply {
	if rs.pending == len(rs.extended) {
		return &rs.extended[0]
	}
	for !rs.list[rs.oldest].pending {
		rs.oldest++
	}
	if len(rs.extended) > 0 && rs.extended[0].next < rs.list[rs.oldest].next {
		return &rs.extended[0]
	}
	return &rs.list[rs.oldest]
}

func (rs *replies) add(r reply) {
	rs.list = append(rs.list, r)
	rs.schedule(len(rs.list)-1, r.first, r.source)
}

// schedule has the reply at an index sent, from packet from and for the bytes of source.
func (rs *replies) schedule(index int, from Seq, source mr.Remote) {
	if rs.pending == len(rs.extended) || index < rs.oldest {
		rs.oldest = index
	}
	r := &rs.list[index]
	if !r.pending {
		r.pending = true
		rs.pending++
	}
	r.start, r.next, r.left = from, from, source
}

func (rs *replies) finish(r *reply) {
	r.pending = false
	rs.pending--
	if len(rs.extended) > 0 && r == &rs.extended[0] {
		rs.extended = slices.Delete(rs.extended, 0, 1)
	}
}

func (rs *replies) allPending(yield func(*reply) bool) {
	for _, list := range [...][]reply{rs.list[rs.oldest:], rs.extended} {
		for i := range list {
			if list[i].pending && !yield(&list[i]) {
				return
			}
		}
	}
}

// kept returns how many replies are always remembered: the depth, rounded up as rxe does.
func kept(depth int) int { return 1 << bits.Len(uint(depth-1)) }

// isFull reports whether old replies must be forgotten before another is added.
func (rs *replies) isFull(depth int) bool { return len(rs.list) >= 2*kept(depth) }

// makeRoomForReply forgets old replies, which a peer that keeps to its depth has received.
func (r *Responder) makeRoomForReply(extended bool) *fault {
	rs, depth := &r.replies, r.ResponderDepth
	if depth == 0 {
		return invalid("the queue pair serves no READs or atomics", "a ResponderDepth above 0", 0)
	}
	if extended || !rs.isFull(depth) {
		return nil
	}
	old := len(rs.list) - kept(depth)
	for i := range rs.list[:old] {
		switch reply := &rs.list[i]; {
		case reply.pending && !reply.repeated:
			return invalid("the peer has too many READs and atomics outstanding", depth, len(rs.list)-i+1)
		case reply.pending:
			rs.finish(reply)
		}
	}
	rs.list, rs.oldest = slices.Delete(rs.list, 0, old), max(0, rs.oldest-old)
	return nil
}

// replay answers request s again, if it is remembered. A READ reads the memory
// anew, and may ask for just a part.
func (r *Responder) replay(p *packet.Packet, s Seq) {
	rs := &r.replies
	i := slices.IndexFunc(rs.list, func(old reply) bool { return old.first <= s && s < old.end })
	if i < 0 || rs.list[i].operation != p.Opcode.Operation() {
		return
	}
	old, source := &rs.list[i], mr.Remote{}
	if old.operation == packet.OpRead {
		source = remoteOf(&p.RETH)
		skipped := uint64(s-old.first) * uint64(r.MTU)
		if source != old.source.Slice(skipped, source.Length) || source.Length == 0 && old.source.Length > 0 {
			return
		}
	}
	if old.pending && old.next == s && old.left == source {
		return // about to be sent anyway
	}
	old.repeated = true
	rs.schedule(i, s, source)
}

// HasReplies reports whether PullReplies has anything to send.
func (r *Responder) HasReplies() bool { return !r.stopped && r.replies.pending > 0 }

// Unsent returns how many bytes the pending replies still have to carry, or at least most.
func (r *Responder) Unsent(most int) (bytes int) {
	for reply := range r.replies.allPending {
		if bytes += int(min(reply.left.Length, uint64(most))); bytes >= most {
			break
		}
	}
	return bytes
}

// Requested extends at, the rest of the READ that is being answered, by the pending READs that
// continue it, until it has at least most bytes. A peer asks for a long READ in such pieces.
func (r *Responder) Requested(at mr.Remote, most int) mr.Remote {
	for reply := range r.replies.allPending {
		if at.Length >= uint64(most) {
			break
		}
		if reply.left.Key == at.Key && reply.left.Addr == at.Addr+at.Length {
			at.Length += reply.left.Length
		}
	}
	return at
}

// PullReplies adds replies to a turn, oldest first. Once all are out, it carries out a refusal that
// was waiting for them.
func (r *Responder) PullReplies(granted *path.Turn) {
	t, rs := &turn{Turn: granted}, &r.replies
	r.activity.movedAt, r.activity.replied = r.now, true
	var resent uint64
	for rs.pending > 0 && !t.Over() {
		reply := rs.first()
		if reply.next < reply.sent {
			resent++
		}
		r.putReply(t, reply)
	}
	if resent > 0 {
		r.host.Count(verbs.Retransmitted, resent)
	}
	if rs.pending == 0 && r.fatal != nil {
		r.refuse(r.fatal)
	}
}

// putReply emits the next packet of a reply.
func (r *Responder) putReply(t *turn, reply *reply) {
	size := min(reply.left.Length, uint64(r.MTU))
	first, last := reply.next == reply.start, size == reply.left.Length
	op := packet.RCReadResponseMiddle
	switch {
	case reply.operation == packet.OpCompareSwap || reply.operation == packet.OpFetchAdd:
		op = packet.RCAtomicAcknowledge
	case first && last:
		op = packet.RCReadResponseOnly
	case first:
		op = packet.RCReadResponseFirst
	case last:
		op = packet.RCReadResponseLast
	}
	p := t.compose(r.PeerQPN, op, r.psnOf(reply.next))
	p.AETH.Syndrome, p.AETH.MSN, p.AtomicAckETH.Original = packet.ACK, reply.msn, reply.original
	if f := r.read(reply, t.add(int(size))); f != nil {
		t.remove(int(size))
		f.psn = p.PSN
		r.abortReply(t, reply, f)
		return
	}
	reply.next++
	reply.sent = max(reply.sent, reply.next)
	reply.left.Addr += size
	reply.left.Length -= size
	if last {
		r.replies.finish(reply)
	}
}

// read fills a response's payload. Rights can be taken away between any two.
func (r *Responder) read(reply *reply, payload []byte) *fault {
	switch {
	case len(payload) == 0:
		return nil
	case r.Access&mr.RemoteRead == 0:
		return invalid("the queue pair's Access forbids the operation", r.Access, mr.RemoteRead)
	}
	return denied(r.host.Read(reply.left, payload, reply.next < reply.sent))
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
	r.replies.finish(reply)
	r.putACK(t, f.syndrome, f.psn, nil)
}
