package qp

import (
	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/packet"
)

// This file is the responder of UC and UD, which answers nothing.

// receiveUnreliable handles a packet on UC, where a fault costs just the message.
// A receive that it had begun to fill serves the next one.
func (r *responder) receiveUnreliable(p *packet.Packet) {
	if r.comesTooLate(p) {
		r.countFault(errNoReceive)
		r.operation = 0
		return
	}
	if p.Opcode.IsFirst() {
		r.operation, r.psn = 0, p.PSN
	} else if p.PSN != r.psn || r.operation == 0 {
		r.operation = 0
		drop(r.common, packet.DropOutOfSequence, r.psn, p.PSN)
		return
	}
	r.psn, r.movedAt = r.psn.Add(1), r.now
	if _, f := r.execute(p, false); f != nil {
		r.operation = 0
		r.dropUnreliable(f)
	}
}

// dropUnreliable drops a message on UC or UD. Only a faulty receive is reported,
// and only one that no peer can provoke ends the queue pair.
func (r *responder) dropUnreliable(f *fault) {
	r.countFault(f)
	if f.Reason != packet.DropBadReceive {
		return
	}
	err := &Error{Status: f.status, Cause: f.Refusal}
	r.completeReceive(Completion{Op: CompletedRecv}, false, err)
	if f.status != LocalLengthError {
		r.fail(err)
	}
}

// receiveDatagram handles a packet on UD.
func (r *responder) receiveDatagram(p *packet.Packet, datagram []byte) {
	switch n := len(p.Payload); {
	case p.DETH.QKey != r.set.qkey:
		drop(r.common, packet.DropBadQKey, r.set.qkey, p.DETH.QKey)
		return
	case n > path.MaxMTU || (n+int(p.PadCount))%4 != 0:
		drop(r.common, packet.DropInvalidRequest, "at most 4096 bytes, padded to 4", n)
		return
	case !r.claim():
		r.countFault(errNoReceive)
		return
	}
	r.placed = 0
	// The receive stays for the next datagram. One from an SRQ cannot be given back to the other
	// queue pairs, and so fails instead, as on rxe.
	if f := r.checkRoom(GRHLen + len(p.Payload)); f != nil && !r.sharesQueue() {
		r.countFault(f)
		return
	}
	f := r.place(r.headerArea(datagram))
	if f == nil {
		f = r.place(p.Payload)
	}
	if f != nil {
		r.dropUnreliable(f)
		return
	}
	r.deliver(p, Completion{Op: CompletedRecv, Flags: WithGRH, Len: int(r.placed)}, p.DETH.SrcQP)
}

// headerArea rebuilds the IP header of the datagram being handled.
func (r *responder) headerArea(datagram []byte) []byte {
	area := r.grh[:0]
	if r.arrival.Dst.Addr().Is4() {
		area = append(area, make([]byte, GRHLen-ipv4HeaderLen)...)
	}
	d := r.arrival.Datagram(datagram, packet.Ident{})
	r.grh = d.AppendHeaders(area)
	return r.grh[:GRHLen]
}
