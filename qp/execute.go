package qp

import (
	"encoding/binary"
	"fmt"

	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/internal/verbs"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
)

// execute carries out the request packet that is next in order, and returns how
// many PSNs it takes. After a fault nothing of the packet has taken effect.
func (r *responder) execute(p *packet.Packet, slotless bool) (packets seq, f *fault) {
	if f := r.checkFraming(p); f != nil {
		return 0, f
	}
	op := p.Opcode.Operation()
	if need := rightFor(p); r.set.access&need != need {
		return 0, invalid("the queue pair's Access forbids the operation", r.set.access, need)
	}
	switch op {
	case packet.OpSend:
		f = r.executeSend(p)
	case packet.OpWrite:
		f = r.executeWrite(p)
	default:
		return r.executeFetch(p, slotless)
	}
	if f != nil {
		return 0, f
	}
	r.operation = op
	if p.Opcode.IsLast() {
		r.operation = 0
		r.msn++
	}
	return 1, nil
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
func (r *responder) checkFraming(p *packet.Packet) *fault {
	op, n, mtu := p.Opcode, len(p.Payload), r.set.mtu
	switch current := r.operation; {
	case op.IsFirst() && current != 0:
		return invalid("a message began before the last one ended", "a Middle or Last packet", op)
	case !op.IsFirst() && current != op.Operation():
		return invalid("the packet continues no message of its kind", "a First or Only packet", op)
	case n > mtu || !op.IsLast() && n != mtu:
		summary := "the payload does not match the path MTU"
		if n > mtu || path.ValidMTU(n) {
			summary += ": the two ends use different path MTUs"
		}
		return invalid(summary, mtu, n)
	case n == 0 && !op.IsFirst():
		return invalid("a Last packet is empty", "at least 1 byte", n)
	case n > 0 && !op.Has(packet.PartPayload):
		return invalid("the request has a payload", 0, n)
	case (n+int(p.PadCount))%4 != 0:
		return invalid("the payload is not padded to 4 bytes", -n&3, p.PadCount)
	case p.RETH.Length > MaxMessage:
		return invalid("the message is too long", "at most 2 GiB", p.RETH.Length)
	}
	return nil
}

// claim takes a receive for the message under way, if it has none yet.
func (r *responder) claim() bool {
	if r.rings != nil {
		r.claimed = r.claimed || r.recv.takeFrom(r.rings)
	} else {
		r.claimed = r.claimed || r.rq.take(&r.recv)
	}
	return r.claimed
}

func (r *responder) executeSend(p *packet.Packet) *fault {
	if p.Opcode.IsFirst() {
		r.placed = 0
		if !r.claim() || !r.recvDMA.Admits(r.recv.sgl.spans) {
			return errNoReceive
		}
		r.beginMessage(r.recvDMA.Batches(r.recv.sgl.spans))
	}
	if f := r.placePacket(p); f != nil || !p.Opcode.IsLast() {
		return f
	}
	c := Completion{Op: CompletedRecv, Len: int(r.placed)}
	if p.Opcode.Has(packet.PartIETH) {
		if err := r.dma.Invalidate(p.IETH.RKey); err != nil {
			return invalid("the SEND's key cannot be invalidated", "a type 2 window bound by this QP", p.IETH.RKey)
		}
		c.Flags, c.Invalidated = WithInvalidate, p.IETH.RKey
	}
	r.deliver(p, c, r.set.peer.QPN)
	return nil
}

func (r *responder) beginMessage(batching bool) {
	r.batching = batching
	r.behind.drop() // of a message that UC has given up
}

// placePacket is place for a packet of a SEND.
func (r *responder) placePacket(p *packet.Packet) *fault {
	if !r.batching || p.Opcode.IsFirst() {
		return r.place(p.Payload)
	}
	f := r.checkRoom(len(p.Payload))
	if f == nil {
		f = r.stage(p)
	}
	r.placed += int64(len(p.Payload))
	return f
}

// place appends data to the claimed receive.
func (r *responder) place(data []byte) *fault {
	f := r.checkRoom(len(data))
	if f == nil {
		f = r.scatter(int(r.placed), data)
	}
	r.placed += int64(len(data))
	return f
}

func (r *responder) checkRoom(n int) *fault {
	spans := r.recv.sgl.spans
	if room, _ := measure(spans, len(spans)); r.placed+int64(n) > min(room, longestMessage) {
		refusal := verbs.Refuse(packet.DropBadReceive, "the message is longer than the posted receive",
			fmt.Sprintf("at most %d bytes", room), fmt.Sprintf("at least %d", r.placed+int64(n)))
		return &fault{Refusal: refusal, syndrome: packet.NAKInvalidRequest, status: LocalLengthError}
	}
	return nil
}

func (r *responder) scatter(offset int, data []byte) *fault {
	if err := r.recvDMA.Scatter(r.recv.sgl.spans, offset, data); err != nil {
		refusal := verbs.Refuse(packet.DropBadReceive, "the posted receive is unusable", "writable memory", err)
		return &fault{Refusal: refusal, syndrome: packet.NAKRemoteOperation, status: LocalProtectionError}
	}
	return nil
}

// writePacket places the payload of a packet of a WRITE.
func (r *responder) writePacket(p *packet.Packet) *fault {
	first := p.Opcode.IsFirst()
	if r.batching && !first {
		return r.stage(p)
	}
	refusal := r.dma.Write(r.target, p.Payload, first)
	if first {
		r.beginMessage(refusal == nil && r.dma.LatestBatches())
	}
	return denied(refusal)
}

func (r *responder) executeWrite(p *packet.Packet) *fault {
	n := uint64(len(p.Payload))
	if p.Opcode.IsFirst() {
		r.target, r.placed = remoteOf(&p.RETH), 0
	}
	if left := r.target.Length; n > left || p.Opcode.IsLast() != (n == left) {
		return invalid("the WRITE's packets do not add up to its length", fmt.Sprintf("%d bytes more", left), fmt.Sprintf("%v with %d", p.Opcode, n))
	}
	immediate := p.Opcode.Has(packet.PartImmDt)
	if immediate && !r.claim() {
		return errNoReceive
	}
	if n > 0 { // an empty WRITE names no memory
		if f := r.writePacket(p); f != nil {
			return f
		}
	}
	r.target.Addr += n
	r.target.Length -= n
	r.placed += int64(n)
	if immediate {
		r.deliver(p, Completion{Op: CompletedRecvWriteImm, Len: int(r.placed)}, r.set.peer.QPN)
	}
	return nil
}

func remoteOf(h *packet.RETH) mr.Remote {
	return mr.Remote{Addr: h.Addr, Key: h.RKey, Length: uint64(h.Length)}
}

// executeFetch carries out a request that has a reply of its own, and queues that.
func (r *responder) executeFetch(p *packet.Packet, slotless bool) (packets seq, f *fault) {
	op := p.Opcode.Operation()
	if f := r.makeRoomForReply(slotless); f != nil {
		return 0, f
	}
	reply := reply{operation: op, first: r.expected, end: r.expected + 1, sent: r.expected}
	switch op {
	case packet.OpRead:
		reply.source, reply.end = remoteOf(&p.RETH), r.expected+r.packetsFor(p.RETH.Length)
		if p.RETH.Length > 0 { // an empty READ names no memory
			f = denied(r.dma.Read(reply.source, nil, false))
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
	if slotless {
		r.replies.addSlotless(reply)
	} else {
		r.replies.add(reply)
	}
	return reply.end - reply.first, nil
}

func (r *responder) executeFlush(p *packet.Packet) *fault {
	h := p.FETH
	if !validFlush(h.Placement, h.Selectivity) {
		return invalid("the FLUSH is of no known kind", "placement 1 to 3 and selectivity 0 or 1", fmt.Sprintf("%d and %d", h.Placement, h.Selectivity))
	}
	whole := h.Selectivity == packet.SelectRegion
	if !whole && p.RETH.Length == 0 {
		return nil
	}
	return denied(r.dma.Flush(remoteOf(&p.RETH), rightFor(p), whole))
}

func (r *responder) executeAtomic(p *packet.Packet) (original uint64, f *fault) {
	h, op := &p.AtomicETH, p.Opcode.Operation()
	at := mr.Remote{Addr: h.Addr, Key: h.RKey, Length: wordSize}
	if op == packet.OpAtomicWrite {
		at = remoteOf(&p.RETH)
		if at.Length != wordSize || len(p.Payload) != wordSize {
			return 0, invalid("an ATOMIC WRITE has the wrong length", wordSize, fmt.Sprintf("%d with a payload of %d", at.Length, len(p.Payload)))
		}
	}
	if at.Addr%wordSize != 0 {
		return 0, invalid("an atomic's address is misaligned", "a multiple of 8", fmt.Sprintf("%#x", at.Addr))
	}
	change := verbs.Change{Add: op == packet.OpFetchAdd, IfEqual: op == packet.OpCompareSwap, Operand: h.SwapAdd, Compare: h.Compare}
	if op == packet.OpAtomicWrite {
		change.Operand = binary.NativeEndian.Uint64(p.Payload)
	}
	original, refusal := r.dma.Atomic(at, rightFor(p), change)
	return original, denied(refusal)
}

// deliver completes the claimed receive with the message that p ends.
func (r *responder) deliver(p *packet.Packet, c Completion, from packet.QPN) {
	if p.Opcode.Has(packet.PartImmDt) {
		c.Flags, c.Imm = c.Flags|WithImm, p.ImmDt.Value
	}
	c.SrcQP = from
	r.completeReceive(c, p.Solicited, nil)
}

func (r *responder) completeReceive(c Completion, solicited bool, err *Error) {
	c.ID, r.claimed = r.recv.id, false
	r.recv.sgl.release()
	r.complete(&r.results.receives, c, solicited, err)
}
