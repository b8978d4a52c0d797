package qp

import (
	"math/bits"
	"slices"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
)

// A reply answers a READ, an atomic or a FLUSH. It is kept after it is sent, in
// case the request comes again.
type reply struct {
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
	pending int
}

func (rs *replies) add(r reply) {
	r.sent = r.first
	rs.list = append(rs.list, r)
	rs.schedule(&rs.list[len(rs.list)-1], r.first, r.source)
}

func (rs *replies) schedule(r *reply, from seq, source mr.Remote) {
	if !r.pending {
		r.pending = true
		rs.pending++
	}
	r.start, r.next, r.left = from, from, source
}

func (rs *replies) finish(r *reply) {
	r.pending = false
	rs.pending--
}

// makeRoomForReply forgets old replies, which a peer that keeps to its depth has
// received. Twice the depth is kept, which also covers rxe's rounding up.
func (m *machine) makeRoomForReply() *fault {
	rs, depth := &m.resp.replies, m.set.responderDepth
	if depth == 0 {
		return invalid("the queue pair serves no READs or atomics", "a ResponderDepth above 0", 0)
	}
	keep := 1 << bits.Len(uint(depth-1))
	if len(rs.list) < 2*keep {
		return nil
	}
	old := len(rs.list) - keep
	for i := range rs.list[:old] {
		r := &rs.list[i]
		if r.pending && !r.repeated {
			m.sendReplies(m.port.Host.Window)
		}
		switch {
		case m.state.get() == Err || r.pending && !r.repeated:
			return invalid("the peer has too many READs and atomics outstanding", depth, len(rs.list)-i+1)
		case r.pending:
			rs.finish(r)
		}
	}
	rs.list = slices.Delete(rs.list, 0, old)
	return nil
}

// replay answers request s again, if it is remembered. A READ reads the memory
// anew, and may ask for just a part.
func (m *machine) replay(p *packet.Packet, s seq) {
	rs := &m.resp.replies
	i := slices.IndexFunc(rs.list, func(r reply) bool { return r.first <= s && s < r.end })
	if i < 0 || rs.list[i].operation != p.Opcode.Operation() {
		return
	}
	r, source := &rs.list[i], mr.Remote{}
	if r.operation == packet.OpRead {
		source = remoteOf(&p.RETH)
		skipped := uint64(s-r.first) * uint64(m.set.mtu)
		if source != r.source.Slice(skipped, source.Length) || source.Length == 0 && r.source.Length > 0 {
			return
		}
	}
	if r.pending && r.next == s && r.left == source {
		return // about to be sent anyway
	}
	r.repeated = true
	rs.schedule(r, s, source)
}

// sendReplies sends about budget bytes of replies, oldest first, and then a fatal
// NAK that was waiting for them. It reports whether any are left.
func (m *machine) sendReplies(budget int) (more bool) {
	rs := &m.resp.replies
	var resent uint64
	for i := 0; rs.pending > 0 && budget > 0; {
		r := &rs.list[i]
		if !r.pending {
			i++
			continue
		}
		if r.next < r.sent {
			resent++
		}
		budget -= max(minWeight, m.sendReply(r))
	}
	if resent > 0 {
		m.port.Count(func(c *engine.Counters) { c.Retransmitted += resent })
	}
	if rs.pending == 0 && m.resp.fatal != nil {
		m.refuse(m.resp.fatal)
	}
	return rs.pending > 0
}

// sendReply sends the next packet of r, and returns the size of its payload.
func (m *machine) sendReply(r *reply) int {
	resp := &m.resp
	size := int(min(r.left.Length, uint64(m.set.mtu)))
	first, last := r.next == r.start, uint64(size) == r.left.Length
	op := packet.RCReadResponseMiddle
	switch {
	case r.operation == packet.OpCompareSwap || r.operation == packet.OpFetchAdd:
		op = packet.RCAtomicAcknowledge
	case first && last:
		op = packet.RCReadResponseOnly
	case first:
		op = packet.RCReadResponseFirst
	case last:
		op = packet.RCReadResponseLast
	}
	p := m.compose(op, resp.psnOf(r.next))
	p.AETH.Syndrome, p.AETH.MSN, p.AtomicAckETH.Original = packet.ACK, r.msn, r.original
	if f := m.read(r, m.emit(p, size)); f != nil {
		m.retract(p, size)
		m.abortReply(r, f, p.PSN)
		return 0
	}
	r.next++
	r.sent, r.left.Addr, r.left.Length = max(r.sent, r.next), r.left.Addr+uint64(size), r.left.Length-uint64(size)
	if last {
		resp.replies.finish(r)
	}
	return size
}

// read fills a response's payload. Rights can be taken away between any two.
func (m *machine) read(r *reply, payload []byte) *fault {
	switch {
	case len(payload) == 0:
		return nil
	case m.set.access&mr.RemoteRead == 0:
		return invalid("the queue pair's Access forbids the operation", m.set.access, mr.RemoteRead)
	}
	return denied(m.dma.Read(r.left, payload, r.next < r.sent))
}

// abortReply ends a READ whose memory has been taken away. If the data had been
// sent before, the owner may rightly think the READ over, and the queue pair lives
// on: a requester that still wants the data fails by the NAK, and others ignore it.
func (m *machine) abortReply(r *reply, f *fault, psn packet.PSN) {
	m.countFault(f)
	if f.psn = psn; r.next >= r.sent {
		m.refuse(f)
		return
	}
	m.resp.replies.finish(r)
	m.sendAcknowledge(f.syndrome, psn)
}
