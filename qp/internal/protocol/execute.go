package protocol

import (
	"encoding/binary"
	"fmt"

	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/internal/verbs"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
)

// A message is the SEND or WRITE that is under way.
type message struct {
	operation packet.Operation // 0 if there is none
	target    mr.Remote        // what is left of a WRITE
	placed    int64            // bytes so far
	room      int64            // of a SEND's receive
}

// execute carries out the request packet that is next in order, or the run that it begins, and returns how
// many PSNs that takes.
func (r *Responder) execute(p *packet.Packet, datagram []byte, data verbs.Payloads) (packets Seq, f *fault) {
	if f := r.checkFraming(p, datagram); f != nil {
		return 0, f
	}
	op := p.Opcode.Operation()
	if need := rightFor(p); r.Access&need != need {
		return 0, invalid("the queue pair's Access forbids the operation", r.Access, need)
	}
	switch op {
	case packet.OpSend:
		f = r.executeSend(p, data)
	case packet.OpWrite:
		f = r.executeWrite(p, data)
	default:
		return r.executeReadOrAtomic(p, r.isExtended(p, datagram))
	}
	if f != nil {
		return 0, f
	}
	r.message.operation = op
	if p.Opcode.IsLast() {
		r.message.operation = 0
		r.msn++
	}
	return Seq(data.Parts()), nil
}

// rightFor returns the remote rights that a request needs.
func rightFor(p *packet.Packet) (need mr.Access) {
	switch p.Opcode.Operation() {
	case packet.OpWrite, packet.OpAtomicWrite:
		return mr.RemoteWrite
	case packet.OpRead:
		return mr.RemoteRead
	case packet.OpCompareSwap, packet.OpFetchAdd:
		return mr.RemoteAtomic
	case packet.OpFlush:
		if p.FETH.Placement&packet.PlacementGlobal != 0 {
			need |= mr.FlushGlobal
		}
		if p.FETH.Placement&packet.PlacementPersistent != 0 {
			need |= mr.FlushPersistent
		}
	}
	return need
}

// checkFraming checks a packet's place in its message, and its length.
func (r *Responder) checkFraming(p *packet.Packet, datagram []byte) *fault {
	op, n, mtu := p.Opcode, len(p.Payload), r.MTU
	switch current := r.message.operation; {
	case op.IsFirst() && current != 0:
		return invalid("a message began before the last one ended", "a Middle or Last packet", op)
	case !op.IsFirst() && current != op.Operation():
		return invalid("the packet continues no message of its kind", "a First or Only packet", op)
	case n > mtu || !op.IsLast() && n != mtu && !r.isSkewed(p, datagram):
		summary := "the payload does not match the path MTU"
		if n > mtu || path.ValidMTU(n) {
			summary += ": the two ends use different path MTUs"
		}
		return invalid(summary, mtu, n)
	case n == 0 && !op.IsFirst():
		return invalid("a Last packet is empty", "at least 1 byte", n)
	case n > 0 && !op.Has(packet.PartPayload) && !r.isSkewed(p, datagram):
		return invalid("the request has a payload", 0, n)
	case (n+int(p.PadCount))%4 != 0:
		return invalid("the payload is not padded to 4 bytes", -n&3, p.PadCount)
	case p.RETH.Length > MaxMessage:
		return invalid("the message is too long", "at most 2 GiB", p.RETH.Length)
	}
	return nil
}

func (r *Responder) executeSend(p *packet.Packet, data verbs.Payloads) *fault {
	if p.Opcode.IsFirst() && !r.takeRecv() {
		return errNotReady
	}
	if f := r.place(data, p.Opcode.IsLast()); f != nil || !p.Opcode.IsLast() {
		return f
	}
	if p.Opcode.Has(packet.PartIETH) && r.host.Invalidate(p.IETH.RKey) != nil {
		return invalid("the SEND's key cannot be invalidated", "a type 2 window bound by this QP", p.IETH.RKey)
	}
	r.deliver(p, r.PeerQPN)
	return nil
}

// takeRecv begins a message in the next receive, if there is one.
func (r *Responder) takeRecv() (ok bool) {
	r.message.placed = 0
	r.message.room, ok = r.host.TakeRecv()
	return ok
}

// place appends data to the receive.
func (r *Responder) place(data verbs.Payloads, last bool) *fault {
	f := r.message.checkRoom(data.Len())
	if f == nil {
		f = denied(r.host.Place(data, int(r.message.placed), last))
	}
	r.message.placed += int64(data.Len())
	return f
}

func (m *message) checkRoom(n int) *fault {
	if m.placed+int64(n) <= m.room {
		return nil
	}
	refusal := verbs.Refuse(packet.DropBadReceive, "the message is longer than the posted receive",
		fmt.Sprintf("at most %d bytes", m.room), fmt.Sprintf("at least %d", m.placed+int64(n)))
	return &fault{Refusal: refusal, syndrome: packet.NAKInvalidRequest, status: LocalLengthError}
}

// deliver completes the receive with the message that p ends.
func (r *Responder) deliver(p *packet.Packet, from packet.QPN) {
	r.host.Deliver(Message{p.Opcode, int(r.message.placed), from, p.ImmDt.Value, p.IETH.RKey, p.Solicited})
}

func (r *Responder) executeWrite(p *packet.Packet, data verbs.Payloads) *fault {
	m, n := &r.message, uint64(data.Len())
	if p.Opcode.IsFirst() {
		m.target, m.placed = remoteOf(&p.RETH), 0
	}
	if left := m.target.Length; n > left || p.Opcode.IsLast() != (n == left) {
		return invalid("the WRITE's packets do not add up to its length", fmt.Sprintf("%d bytes more", left), fmt.Sprintf("%v with %d", p.Opcode, n))
	}
	immediate := p.Opcode.Has(packet.PartImmDt)
	if immediate {
		if _, ok := r.host.TakeRecv(); !ok {
			return errNotReady
		}
	}
	if n > 0 { // an empty WRITE names no memory
		if f := denied(r.host.Write(m.target, data, r.changesBy(p, data), p.Opcode.IsFirst())); f != nil {
			return f
		}
	}
	m.target.Addr += n
	m.target.Length -= n
	if m.placed += int64(n); immediate {
		r.deliver(p, r.PeerQPN)
	}
	return nil
}

func remoteOf(h *packet.RETH) mr.Remote {
	return mr.Remote{Addr: h.Addr, Key: h.RKey, Length: uint64(h.Length)}
}

// executeReadOrAtomic carries out a request that has a reply of its own, and queues that.
func (r *Responder) executeReadOrAtomic(p *packet.Packet, extended bool) (packets Seq, f *fault) {
	op := p.Opcode.Operation()
	if f := r.makeRoomForReply(extended); f != nil {
		return 0, f
	}
	reply := reply{operation: op, first: r.expected, end: r.expected + 1, sent: r.expected}
	switch op {
	case packet.OpRead:
		reply = r.replyTo(p, r.expected, extended)
		if p.RETH.Length > 0 { // an empty READ names no memory
			f = denied(r.host.Read(reply.source, verbs.Payloads{}, false))
		}
	case packet.OpFlush:
		f = r.executeFlush(p)
	default:
		reply.original, f = r.executeAtomic(p)
	}
	if f != nil {
		return 0, f
	}
	r.msn++
	reply.msn = r.msn
	if r.replies.send(reply); !extended {
		r.replies.saved.Push(reply)
	}
	return reply.end - reply.first, nil
}

// ValidFlush reports whether there is such a kind of FLUSH.
func ValidFlush(placement packet.Placement, selectivity packet.Selectivity) bool {
	return placement != 0 && placement <= packet.PlacementGlobal|packet.PlacementPersistent && selectivity <= packet.SelectRegion
}

func (r *Responder) executeFlush(p *packet.Packet) *fault {
	h := p.FETH
	if !ValidFlush(h.Placement, h.Selectivity) {
		return invalid("the FLUSH is of no known kind", "placement 1 to 3 and selectivity 0 or 1", fmt.Sprintf("%d and %d", h.Placement, h.Selectivity))
	}
	whole := h.Selectivity == packet.SelectRegion
	if !whole && p.RETH.Length == 0 {
		return nil
	}
	return denied(r.host.Flush(remoteOf(&p.RETH), rightFor(p), whole))
}

func (r *Responder) executeAtomic(p *packet.Packet) (original uint64, f *fault) {
	h, op := &p.AtomicETH, p.Opcode.Operation()
	at := mr.Remote{Addr: h.Addr, Key: h.RKey, Length: WordSize}
	if op == packet.OpAtomicWrite {
		at = remoteOf(&p.RETH)
		if at.Length != WordSize || len(p.Payload) != WordSize {
			return 0, invalid("an ATOMIC WRITE has the wrong length", WordSize, fmt.Sprintf("%d with a payload of %d", at.Length, len(p.Payload)))
		}
	}
	if at.Addr%WordSize != 0 {
		return 0, invalid("an atomic's address is misaligned", "a multiple of 8", fmt.Sprintf("%#x", at.Addr))
	}
	change := verbs.Change{Add: op == packet.OpFetchAdd, IfEqual: op == packet.OpCompareSwap, Operand: h.SwapAdd, Compare: h.Compare}
	if op == packet.OpAtomicWrite {
		change.Operand = binary.NativeEndian.Uint64(p.Payload)
	}
	original, refusal := r.host.Atomic(at, rightFor(p), change)
	return original, denied(refusal)
}
