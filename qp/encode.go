package qp

import (
	"github.com/goroce/roce/packet"
)

// putRequest emits the packet of w that is numbered s and reaches up to end, and reports
// whether it could. If the reason is that its data cannot be read, it sets w.err.
func (r *requester) putRequest(t *turn, w *sendWQE, s, end seq, ackReq bool) bool {
	if w.call == nil {
		return r.encode(t, w, s, end, ackReq)
	}
	w.lock()
	defer w.unlock()
	switch {
	case w.withdrawn():
		return false // just now, so another step is on its way
	case w.dataLost:
		w.err = &Error{Status: w.call.whyLost.Status, Cause: w.call.whyLost.Cause}
		return false
	}
	return r.encode(t, w, s, end, ackReq)
}

// encode is putRequest once w's buffers are sure to stay.
func (r *requester) encode(t *turn, w *sendWQE, s, end seq, ackReq bool) bool {
	offset := uint32(s-w.first) * uint32(r.set.mtu)
	op, size := r.shapeOf(w, s == w.first, end == w.end, offset)
	p := t.compose(r.set.peer.QPN, op|packet.Opcode(r.typ.transport()), r.psnOf(s))
	p.AckReq = ackReq
	if end == w.end || s == w.first || w.class == classFetch {
		r.describe(p, w, offset, end)
	}
	if r.typ == UD {
		r.addressDatagram(t, p, &w.rare.to)
	}
	if err := r.gather(t, t.add(size), w, int(offset)); err != nil {
		t.remove(size)
		if !r.declines(err) {
			w.err = &Error{Status: LocalProtectionError, Cause: err}
		}
		return false
	}
	w.sent = true
	if w.op == Read {
		r.readFlags(s).Set(t.Last())
	}
	if w.op == Flush && s < r.high {
		t.RepeatAsRxe() // the first may have gone unanswered because the peer is rxe
	}
	return true
}

// shapeOf returns the opcode and the payload size of a packet of w.
func (r *requester) shapeOf(w *sendWQE, first, last bool, offset uint32) (packet.Opcode, int) {
	switch info := &opcodes[w.op]; {
	case w.op == AtomicWrite:
		return info.only, wordSize
	case w.class == classFetch:
		return info.only, 0
	case first && last:
		return info.only, int(w.length)
	case last:
		return info.last, int(w.length - offset)
	case first:
		return info.first, r.set.mtu
	default:
		return info.middle, r.set.mtu
	}
}

// describe fills in whichever extension headers p has.
func (r *requester) describe(p *packet.Packet, w *sendWQE, offset uint32, end seq) {
	p.RETH.Addr, p.RETH.RKey, p.RETH.Length = w.addr, w.key, w.length
	p.ImmDt.Value, p.IETH.RKey = w.imm, packet.RKeyFromUint32(w.imm)
	switch w.op {
	case Read:
		if end < w.end {
			p.RETH.Length = uint32(end-w.first) * uint32(r.set.mtu)
		}
		p.RETH.Addr, p.RETH.Length = w.addr+uint64(offset), p.RETH.Length-offset
	case CompareSwap, FetchAdd:
		p.AtomicETH = packet.AtomicETH{Addr: w.addr, RKey: w.key, SwapAdd: w.operand, Compare: w.compare}
	case Flush:
		p.FETH = packet.FETH{Placement: w.placement, Selectivity: w.selectivity}
	case WriteImm, Send, SendImm, SendInvalidate:
		p.Solicited = w.flags&Solicited != 0 && end == w.end
	}
}

func (r *requester) addressDatagram(t *turn, p *packet.Packet, to *AddressHandle) {
	t.Aim(to.route.Envelope)
	p.DestQP, p.DETH.SrcQP, p.DETH.QKey = to.qpn, r.slot.QPN, to.qkey
	if to.qkey&ownQKey != 0 {
		p.DETH.QKey = r.set.qkey
	}
}
