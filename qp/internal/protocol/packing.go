package protocol

import (
	"github.com/goroce/roce/internal/packing"
	"github.com/goroce/roce/internal/verbs"
	"github.com/goroce/roce/packet"
)

// This file cuts messages for the extension that package packing describes. A request's skew is how much
// its first packet lacks of the MTU, so that it fits in the datagram which the packet before it has begun.
// For a READ that is the responder's datagram, whose fill the requester works out from what it has asked for.

// UsePacking begins packing, once the peer has shown that it speaks that and selective repeat. It returns the size
// of a full datagram, and the most of that which is safe before any packet has been as long.
func (m *Machine) UsePacking() (full, safe int) {
	if m.packs, full = true, m.fullDatagram(); m.IsConnection { // whose path MTU has been probed
		return full, full
	}
	return full, min(full, packet.RCWriteMiddle.Len(surelyFits))
}

// Packs reports whether UsePacking has been called.
func (m *Machine) Packs() bool { return m.packs }

func (s *Settings) fullDatagram() int { return packet.RCWriteMiddle.Len(s.MTU) }

// skewFor chooses the skew of w, which is about to be sent.
func (r *Requester) skewFor(t *turn, w *Request) int {
	// With so little room a packet more would save no send.
	if !r.packs || t.Room() <= r.MTU || w.Length <= uint32(r.MTU) && !r.CutsShort {
		return 0
	}
	var header, spare int
	switch {
	case w.isRead():
		header, spare = packet.RCReadResponseFirst.Len(0), t.responseSpare
	case w.Kind == SendOrWrite:
		header, spare = longMessages[w.Opcode].first.Len(0), min(t.Spare(), r.fullDatagram())
	default:
		return 0
	}
	if spare < header+min(packing.SkewUnit, int(w.Length)) {
		spare = r.fullDatagram()
	}
	if int64(w.Length) <= int64(spare-header) {
		return 0
	}
	return r.MTU - (spare-header)&^(packing.SkewUnit-1)
}

// expectResponses notes where the responses to the packets of w from s up to end will leave the responder's datagram.
func (r *Requester) expectResponses(t *turn, w *Request, s, end Seq) {
	last := packet.RCReadResponseLast.Len(r.sizeOf(w, end-1))
	if end > s+1 || last > t.responseSpare {
		t.responseSpare = r.fullDatagram()
	}
	t.responseSpare -= last - packing.ICRCLen
}

// offsetOf returns where in w's data packet s begins, or with w's end its length.
func (r *Requester) offsetOf(w *Request, s Seq) uint32 {
	return uint32(min(max(0, int64(s-w.first)*int64(r.MTU)-int64(w.Skew)), int64(w.Length)))
}

// sizeOf returns how much of w's data packet s has.
func (r *Requester) sizeOf(w *Request, s Seq) int { return int(r.offsetOf(w, s+1) - r.offsetOf(w, s)) }

// skewOf returns the skew of p, if that is a READ.
func (r *Responder) skewOf(p *packet.Packet) int {
	if !r.Extensions {
		return 0
	}
	return packing.Skew(p, r.MTU)
}

// isSkewed reports whether p, which is datagram decoded, rightly begins a request that has a skew.
func (r *Responder) isSkewed(p *packet.Packet, datagram []byte) bool {
	if n := len(p.Payload); p.Opcode == packet.RCWriteFirst || p.Opcode == packet.RCSendFirst {
		return r.Extensions && packing.IsShort(datagram) && n > 0 && n%packing.SkewUnit == 0
	}
	return r.isExtended(p, datagram) && r.skewOf(p) > 0
}

// changesBy returns how many packets a standard peer would have completed with data, the next of a WRITE.
// That is what a region's owner is told of.
func (r *Responder) changesBy(p *packet.Packet, data verbs.Payloads) int {
	switch placed := r.message.placed; {
	case p.Opcode.IsLast():
		return int(r.packetsFor(uint32(placed%int64(r.MTU))+uint32(data.Len()), 0))
	case data.Len() < r.MTU:
		return 0
	}
	return data.Parts()
}
