package protocol

import (
	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/internal/verbs"
	"github.com/goroce/roce/packet"
)

// This file is the responder of UC and UD, which answers nothing.

// receiveUnreliable handles a packet on UC, where a fault costs just the message. A receive that it
// had begun to fill serves the next one.
func (r *Responder) receiveUnreliable(p *packet.Packet, datagram []byte, data verbs.Payloads) {
	switch {
	case r.activity.refuses(p):
		r.dropUnreliable(errNotReady)
		return
	case p.Opcode.IsFirst():
		r.message.operation = 0
	case p.PSN != r.psn || r.message.operation == 0:
		r.message.operation = 0
		drop(r.host, packet.DropOutOfSequence, r.psn, p.PSN)
		return
	}
	r.psn, r.activity.movedAt = p.PSN.Add(1), r.now
	if _, f := r.execute(p, datagram, data); f != nil {
		r.dropUnreliable(f)
	}
}

// dropUnreliable drops a message on UC or UD. Only a faulty receive is reported, and only one that no
// peer can provoke ends the queue pair.
func (r *Responder) dropUnreliable(f *fault) {
	r.message.operation = 0
	if r.count(f); f.Reason == packet.DropBadReceive {
		r.host.FailRecv(&Error{f.status, f.Refusal}, f.status != LocalLengthError)
	}
}

// ReceiveDatagram handles a packet on UD. Its receive gets the header, and then the payload.
func (r *Responder) ReceiveDatagram(p *packet.Packet, header []byte) {
	switch n := len(p.Payload); {
	case p.DETH.QKey != r.QKey:
		drop(r.host, packet.DropBadQKey, r.QKey, p.DETH.QKey)
		return
	case n > path.MaxMTU || (n+int(p.PadCount))%4 != 0:
		drop(r.host, packet.DropInvalidRequest, "at most 4096 bytes, padded to 4", n)
		return
	case !r.takeRecv():
		r.count(errNotReady)
		return
	}
	// The receive stays for the next datagram. One from an SRQ cannot be given back to the other queue
	// pairs, and so fails instead, as on rxe.
	if f := r.message.checkRoom(len(header) + len(p.Payload)); f != nil && !r.SharedRecv {
		r.count(f)
		return
	}
	f := r.place(verbs.Payload(header), false)
	if f == nil {
		f = r.place(verbs.Payload(p.Payload), true)
	}
	if f != nil {
		r.dropUnreliable(f)
		return
	}
	r.deliver(p, p.DETH.SrcQP)
}
