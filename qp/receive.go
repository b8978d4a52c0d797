package qp

import (
	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/packing"
	"github.com/goroce/roce/internal/verbs"
	"github.com/goroce/roce/packet"
)

// This file is the part of a step that takes the inbox's batches apart, and hands the protocol their packets.

// cut returns the first packet of a datagram, and what is left of that. See [packing.Cut].
func (q *QP) cut(datagram []byte) (first, rest []byte, marked bool) {
	if !q.set.Extensions {
		return datagram, nil, false
	}
	return packing.Cut(datagram)
}

// asksToPersist reports whether b has a FLUSH that may wait for a disk.
func (q *QP) asksToPersist(b *link.Batch) bool {
	for _, rest := range b.All() {
		for len(rest) > 0 {
			var first []byte
			if first, rest, _ = q.cut(rest); packet.Opcode(first[0]) != packet.RCFlush {
				continue
			}
			if p := (packet.Packet{}); p.DecodeFromBytes(first, nil) == nil && p.FETH.Placement&packet.PlacementPersistent != 0 {
				return true
			}
		}
	}
	return false
}

// receive hands the protocol the packets in q.inbox.
func (q *QP) receive() {
	// These two loads order what posters did to memory before what the packets do to it.
	q.rq.posts.Load()
	q.sq.tail.Load()
	for _, b := range q.inbox {
		q.receiveBatch(b)
	}
	q.storeBatches()
	q.inbox = q.slot.Free(q.inbox)
}

func (q *QP) receiveBatch(b *link.Batch) {
	q.arrival = b
	fromPeer := q.hears(b)
	var p packet.Packet
	joined := 0
	for size, rest := b.Size(), b.Buf; len(rest) > 0; {
		first, more, marked := q.cut(rest[:min(size, len(rest))])
		n := 1
		if q.accept(&p, first, marked, fromPeer) {
			data := verbs.Payload(p.Payload)
			if most := q.m.RunLimit(&p); most > 1 && len(first) == size {
				n = link.Run(rest, size, most)
				data = verbs.Middles(rest[:n*size], len(p.Payload))
			}
			q.receivePacket(&p, first, data)
		}
		for ; more != nil; joined++ {
			if first, more, marked = q.cut(more); q.accept(&p, first, marked, fromPeer) {
				q.receivePacket(&p, first, verbs.Payload(p.Payload))
			}
		}
		rest = rest[min(n*size, len(rest)):]
	}
	if fromPeer && q.cfg.Type == RC && q.isConnected() {
		q.flow.NoteArrival(b)
	}
	q.arrival = nil // an idle queue pair pins no buffer
	q.shown.packetsReceived.Add(uint64(b.Len() + joined))
	q.shown.bytesReceived.Add(uint64(len(b.Buf)))
	if joined > 0 {
		q.slot.CountJoined(joined)
	}
}

func (q *QP) receivePacket(p *packet.Packet, datagram []byte, data verbs.Payloads) {
	switch {
	case q.cfg.Type == UD:
		q.m.Responder.ReceiveDatagram(p, q.headerArea(datagram))
	case p.Opcode == packet.CongestionNotification:
		q.slot.Count(verbs.CNPsReceived, 1)
		q.m.Requester.NoteCongestion()
	default:
		q.m.Receive(p, datagram, data, q.arrival.Arrived)
		for q.State() != Err && q.m.Responder.ReceiveKept() {
		}
	}
	// The last packet cannot stand for the others, since an ACK often shares the datagram of a request.
	if q.arrival.TrafficClass&link.ECNMask == link.ECNCongestion && q.cfg.Type == RC && q.isConnected() {
		q.answerMark(p.Opcode.Operation())
	}
}

// accept decodes a packet into p, and reports whether it is this queue pair's business. One that packing
// has marked has no P_Key.
func (q *QP) accept(p *packet.Packet, datagram []byte, marked, fromPeer bool) bool {
	switch reason, state := engine.Decode(p, datagram), q.State(); {
	case reason == packet.DropBadPKey && !marked:
		drop(q, reason, packet.DefaultPKey, p.PKey)
	case reason != "" && reason != packet.DropBadPKey:
		drop(q, reason, "a whole packet of version 0 with a known opcode", datagramSummary{p.Opcode, p.Version, len(datagram)})
	case state == Err && q.set.IsConnection && fromPeer: // which has yet to hear of the end
	case state < RTR || state == Err || state == RTR && p.Opcode.IsResponse():
		drop(q, packet.DropQPState, RTS, state)
	case !fromPeer:
		q.stranger = q.arrival.Envelope
		drop(q, packet.DropWrongAddress, direction{q.set.route.Dst, q.set.route.Src}, origin(q.stranger))
	case p.Opcode.Transport() != q.set.Transport && (p.Opcode != packet.CongestionNotification || q.cfg.Type != RC):
		drop(q, packet.DropWrongTransport, q.cfg.Type, p.Opcode)
	default:
		if state == RTR && !q.heard && q.cfg.Type != UD {
			q.raise(EventEstablished, nil)
		}
		q.heard = true
		return true
	}
	return false
}
