package qp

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
	batching bool // its memory has turned out to take batches

	operation  packet.Operation
	first, end seq
	msn        uint32
	source     mr.Remote // of a READ
	original   uint64    // of an atomic

	// What is being sent: the packets from start, now at next, for the bytes left.
	pending     bool
	repeated    bool
	start, next seq
	left        mr.Remote
	sent        seq // the first packet never sent
}

// replies are the latest ones, oldest first.
type replies struct {
	list    []reply
	pending int // how many are, with the slotless ones
	oldest  int // none before this index is pending

	slotless []reply // to extended READs, which are all pending and then forgotten
}

func (rs *replies) addSlotless(r reply) {
	r.operation, r.pending = packet.OpRead, true
	r.start, r.next, r.left = r.first, r.first, r.source
	rs.slotless = append(rs.slotless, r)
	rs.pending++
}

// first returns the pending reply to send next.
func (rs *replies) first() *reply {
	if rs.pending == len(rs.slotless) {
		return &rs.slotless[0]
	}
	for !rs.list[rs.oldest].pending {
		rs.oldest++
	}
	if len(rs.slotless) > 0 && rs.slotless[0].next < rs.list[rs.oldest].next {
		return &rs.slotless[0]
	}
	return &rs.list[rs.oldest]
}

func (rs *replies) add(r reply) {
	rs.list = append(rs.list, r)
	rs.schedule(len(rs.list)-1, r.first, r.source)
}

// schedule has the reply at an index sent, from packet from and for the bytes of source.
func (rs *replies) schedule(index int, from seq, source mr.Remote) {
	if rs.pending == len(rs.slotless) || index < rs.oldest {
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
	if len(rs.slotless) > 0 && r == &rs.slotless[0] {
		rs.slotless = slices.Delete(rs.slotless, 0, 1)
	}
}

// unsent returns how many bytes the pending replies still have to carry.
func (rs *replies) unsent() (bytes uint64) {
	for i := rs.oldest; i < len(rs.list); i++ {
		if r := &rs.list[i]; r.pending {
			bytes += r.left.Length
		}
	}
	for i := range rs.slotless {
		bytes += rs.slotless[i].left.Length
	}
	return bytes
}

// kept returns how many replies are always remembered: the depth, rounded up as rxe does.
func kept(depth int) int { return 1 << bits.Len(uint(depth-1)) }

// isFull reports whether old replies must be forgotten before another is added.
func (rs *replies) isFull(depth int) bool { return len(rs.list) >= 2*kept(depth) }

// makeRoomForReply forgets old replies, which a peer that keeps to its depth has received.
func (r *responder) makeRoomForReply(slotless bool) *fault {
	rs, depth := &r.replies, r.set.responderDepth
	if depth == 0 {
		return invalid("the queue pair serves no READs or atomics", "a ResponderDepth above 0", 0)
	}
	if slotless || !rs.isFull(depth) {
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
func (r *responder) replay(p *packet.Packet, s seq) {
	rs := &r.replies
	i := slices.IndexFunc(rs.list, func(old reply) bool { return old.first <= s && s < old.end })
	if i < 0 || rs.list[i].operation != p.Opcode.Operation() {
		return
	}
	old, source := &rs.list[i], mr.Remote{}
	if old.operation == packet.OpRead {
		source = remoteOf(&p.RETH)
		skipped := uint64(s-old.first) * uint64(r.set.mtu)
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

// hasReplies reports whether pullReplies has anything to send.
func (r *responder) hasReplies() bool { return r.state != Err && (r.replies.pending > 0 || r.cnpOwed) }

// pullReplies adds replies to a turn, oldest first. Once all are out, it carries out a
// refusal that was waiting for them.
func (r *responder) pullReplies(granted *path.Turn) {
	t := &turn{Turn: granted}
	if r.cnpOwed {
		r.putCNP(t)
	}
	rs := &r.replies
	r.movedAt = r.now
	var resent uint64
	for rs.pending > 0 && !t.Over() {
		reply := rs.first()
		if reply.next < reply.sent {
			resent++
		}
		r.putReply(t, reply)
	}
	r.ahead.drop()
	if r.lastRead.Length > 0 {
		r.movedAt = t.Now() // a Store may have taken long
	}
	if resent > 0 {
		r.slot.Count(verbs.Retransmitted, resent)
	}
	if rs.pending == 0 && r.fatal != nil {
		r.refuse(r.fatal)
	}
}

// putReply emits the next packet of a reply.
func (r *responder) putReply(t *turn, reply *reply) {
	size := min(reply.left.Length, uint64(r.set.mtu))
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
	p := t.compose(r.set.peer.QPN, op, r.psnOf(reply.next))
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
func (r *responder) read(reply *reply, payload []byte) *fault {
	switch {
	case len(payload) == 0:
		return nil
	case r.set.access&mr.RemoteRead == 0:
		return invalid("the queue pair's Access forbids the operation", r.set.access, mr.RemoteRead)
	}
	repeated := reply.next < reply.sent
	if !reply.batching {
		refusal := r.dma.Read(reply.left, payload, repeated)
		reply.batching = refusal == nil && r.dma.LatestBatches()
		return denied(refusal)
	}
	var refusal *verbs.Refusal
	_ = r.ahead.fill(payload, place{reply.first, reply.left.Addr}, int(min(reply.left.Length, batchBytes)), func(into []byte) error {
		if refusal = r.dma.Read(reply.left, into, repeated); refusal != nil {
			return refusal
		}
		return nil
	})
	return denied(refusal)
}

// abortReply ends a READ whose memory has been taken away. If the data had been
// sent before, the owner may rightly think the READ over, and the queue pair lives
// on: a requester that still wants the data fails by the NAK, and others ignore it.
func (r *responder) abortReply(t *turn, reply *reply, f *fault) {
	r.countFault(f)
	if reply.next >= reply.sent {
		r.refuse(f)
		return
	}
	r.replies.finish(reply)
	r.putAcknowledge(t, f.syndrome, f.psn)
}
