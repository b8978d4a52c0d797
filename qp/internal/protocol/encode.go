package protocol

import (
	"github.com/goroce/roce/internal/packing"
	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/internal/verbs"
	"github.com/goroce/roce/packet"
)

// A turn is a path's turn, with room for the packet that is being built. It lives on the stack of
// a pull, where it costs an idle queue pair nothing and is always in the cache.
type turn struct {
	*path.Turn
	packet packet.Packet

	responseSpare int // what [path.Writer.Spare] will be at the responder, after the READs of this turn
}

// compose starts the next packet. The caller sets whichever extension headers it has.
func (t *turn) compose(to packet.QPN, op packet.Opcode, psn packet.PSN) *packet.Packet {
	p := &t.packet
	p.Opcode, p.PKey, p.DestQP, p.PSN = op, packet.DefaultPKey, to, psn
	p.Solicited, p.AckReq = false, false
	return p
}

// add adds the packet that was composed, with n bytes of payload, and returns the place for those.
func (t *turn) add(n int) verbs.Payloads {
	return verbs.Payload(t.packet.Frame(t.Add(t.packet.Opcode.Len(n), n), n))
}

// longMessages has the opcodes of a message of several packets, by the one that it would have alone.
var longMessages = [...]struct{ first, middle, last packet.Opcode }{
	packet.RCWriteOnly:    {packet.RCWriteFirst, packet.RCWriteMiddle, packet.RCWriteLast},
	packet.RCWriteOnlyImm: {packet.RCWriteFirst, packet.RCWriteMiddle, packet.RCWriteLastImm},
	packet.RCSendOnly:     {packet.RCSendFirst, packet.RCSendMiddle, packet.RCSendLast},
	packet.RCSendOnlyImm:  {packet.RCSendFirst, packet.RCSendMiddle, packet.RCSendLastImm},
	packet.RCSendOnlyInv:  {packet.RCSendFirst, packet.RCSendMiddle, packet.RCSendLastInv},
}

// put emits the packet of w that is numbered s and reaches up to end, and reports whether it could.
func (r *Requester) put(t *turn, w *Request, s, end Seq, ackReq bool) bool {
	offset := r.offsetOf(w, s)
	op, size := r.shapeOf(w, s, end)
	p := t.compose(r.PeerQPN, op|packet.Opcode(r.Transport), r.psnOf(s))
	p.AckReq = ackReq
	if end == w.end || s == w.first || w.Kind == ReadOrAtomic {
		r.describe(p, w, offset, end)
	}
	if r.Transport == packet.UD {
		p.DestQP, p.DETH.SrcQP, p.DETH.QKey = r.host.Address(w)
	}
	payload := t.add(size)
	if w.isRead() && size > 0 {
		packing.PutSkew(payload.First(), int(w.Skew))
		payload = verbs.Payloads{}
	}
	switch {
	case !r.host.Gather(w, payload, int(offset)):
		t.Undo()
		return false
	case w.isRead():
		r.recovery.readFlags(r, s).Set(t.Last())
	case w.Skew > 0 && s == w.first:
		packing.MarkShort(t.Last())
	case w.Opcode == packet.RCFlush && s < r.flight.high && !r.packs:
		t.RepeatAsRxe() // the first may have gone unanswered because the peer is rxe
	}
	return true
}

// putMiddles emits Middle packets of w from s on, and returns how many of those before end it could.
func (r *Requester) putMiddles(t *turn, w *Request, s, end Seq) int {
	t.compose(r.PeerQPN, longMessages[w.Opcode].middle, r.psnOf(s))
	run := t.AddMiddles(&t.packet, r.MTU, int(end-s))
	if !r.host.Gather(w, run, int(r.offsetOf(w, s))) {
		t.Undo()
		return 0
	}
	return run.Parts()
}

// shapeOf returns the opcode and the payload size of the packet of w that is numbered s and reaches up to end.
func (r *Requester) shapeOf(w *Request, s, end Seq) (packet.Opcode, int) {
	switch first, last := s == w.first, end == w.end; {
	case w.Opcode == packet.RCAtomicWrite:
		return w.Opcode, WordSize
	case w.Kind == ReadOrAtomic && first && w.Skew > 0:
		return w.Opcode, packing.SkewLen
	case w.Kind == ReadOrAtomic:
		return w.Opcode, 0
	case first && last:
		return w.Opcode, int(w.Length)
	case last:
		return longMessages[w.Opcode].last, r.sizeOf(w, s)
	case first:
		return longMessages[w.Opcode].first, r.sizeOf(w, s)
	}
	return longMessages[w.Opcode].middle, r.MTU
}

// describe fills in whichever extension headers p has.
func (r *Requester) describe(p *packet.Packet, w *Request, offset uint32, end Seq) {
	p.RETH.Addr, p.RETH.RKey, p.RETH.Length = w.Addr, w.Key, w.Length
	p.ImmDt.Value, p.IETH.RKey = w.Imm, packet.RKeyFromUint32(w.Imm)
	switch w.Opcode {
	case packet.RCReadRequest:
		p.RETH.Addr, p.RETH.Length = w.Addr+uint64(offset), r.offsetOf(w, end)-offset
	case packet.RCCompareSwap, packet.RCFetchAdd:
		p.AtomicETH = packet.AtomicETH{Addr: w.Addr, RKey: w.Key, SwapAdd: w.SwapAdd, Compare: w.Compare}
	case packet.RCFlush:
		p.FETH = packet.FETH{Placement: w.Placement, Selectivity: w.Selectivity}
	case packet.RCWriteOnlyImm, packet.RCSendOnly, packet.RCSendOnlyImm, packet.RCSendOnlyInv:
		p.Solicited = w.Solicited && end == w.end
	}
}
