// Package packing is the wire format of packing, version 1, which docs/internals/extensions.md describes.
//
// One segmented send takes datagrams of one size, and standard packets have many. So several RC packets may
// share a datagram, which may end in padding, and a message may begin with a short packet that fills what the
// one before it has left. Only a peer that has shown that it understands is sent any of that.
package packing

import (
	"encoding/binary"
	"iter"
	"slices"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet"
)

// These are two of the bits that follow AckReq in the BTH.
const (
	flagsByte = 8

	followed = 0x10 // the P_Key is the packet's length, and another packet or padding comes next
	short    = 0x08 // a First packet has less than the MTU
)

const (
	pKeyAt = 2

	// ICRCLen is what ends a datagram. Where a packet is followed, the next one begins in its place.
	ICRCLen = 4

	// SkewUnit divides each skew. That keeps words whole, and payloads as aligned as they were.
	SkewUnit = 16

	// SkewLen is the size of the payload in which a READ request has its skew.
	SkewLen = 4
)

var be = binary.BigEndian

// MarkFollowed says in an encoded packet, which has room for an ICRC, that more comes in the place of that.
func MarkFollowed(p []byte) {
	p[flagsByte] |= followed
	be.PutUint16(p[pKeyAt:], uint16(len(p)-ICRCLen))
}

// IsFollowed reports whether a BTH is marked so, with a length that a packet can have.
func IsFollowed(bth []byte) bool {
	n := int(be.Uint16(bth[pKeyAt:]))
	return bth[flagsByte]&followed != 0 && packet.Opcode(bth[0]).Transport() == packet.RC && n%4 == 0 && n+ICRCLen >= packet.MinLen
}

// Cut returns the first packet of a datagram, and what is left if that is not just padding. Each ends in four bytes
// that stand for an ICRC. If marked is set, the packet has no P_Key of its own, and counts as having the default.
func Cut(datagram []byte) (first, rest []byte, marked bool) {
	if len(datagram) < packet.MinLen || !IsFollowed(datagram) {
		return datagram, nil, false
	}
	n := int(be.Uint16(datagram[pKeyAt:]))
	if n+ICRCLen > len(datagram) {
		return datagram, nil, false
	}
	if rest = datagram[n:]; len(rest) < packet.MinLen || be.Uint16(rest[pKeyAt:]) == 0 {
		rest = nil
	}
	return datagram[:n+ICRCLen], rest, true
}

// Unpack yields d if it is one standard packet. Otherwise it yields a copy of each packet in it, as that would
// be in a datagram of its own.
func Unpack(d packet.Datagram) iter.Seq[packet.Datagram] {
	return func(yield func(packet.Datagram) bool) {
		if _, _, marked := Cut(d.Payload); !marked {
			yield(d)
			return
		}
		var flow packet.Flow
		(&link.Envelope{Src: d.Src, Dst: d.Dst, Translated: link.IsTranslated(d.Payload)}).Prepare(&flow)
		for rest, more := d.Payload, true; more; more = yield(d) && rest != nil {
			var marked bool
			d.Payload, rest, marked = Cut(rest)
			if d.Payload = slices.Clone(d.Payload); marked {
				d.Payload[flagsByte] &^= followed
				be.PutUint16(d.Payload[pKeyAt:], uint16(packet.DefaultPKey))
			}
			flow.Seal(d.Payload, d.Ident)
		}
	}
}

// MayPad reports whether so much padding in a datagram of some size is worth the send that it saves. A gap that
// no part of a message would fit always is.
func MayPad(gap, size int) bool { return gap <= max(size/8, packet.RCWriteFirst.Len(SkewUnit)) }

// MarkShort says that an encoded First packet has less than the MTU.
func MarkShort(p []byte) { p[flagsByte] |= short }

// IsShort reports whether an encoded packet is marked so.
func IsShort(p []byte) bool { return p[flagsByte]&short != 0 }

// PutSkew fills the payload of a READ request, whose first response is to have so much less than the MTU.
func PutSkew(payload []byte, skew int) { be.PutUint32(payload, uint32(skew)) }

// Skew returns the skew that p asks for, or 0 unless it is a READ request with a valid one.
func Skew(p *packet.Packet, mtu int) int {
	if len(p.Payload) != SkewLen || p.Opcode != packet.RCReadRequest {
		return 0
	}
	if skew := be.Uint32(p.Payload); skew < uint32(mtu) && skew%SkewUnit == 0 {
		return int(skew)
	}
	return 0
}
