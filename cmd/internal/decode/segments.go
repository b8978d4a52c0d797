package decode

import (
	"encoding/binary"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/packing"
	"github.com/goroce/roce/packet"
)

const (
	bthLen     = 12
	maxPayload = 4096
)

// maxPacket is the length of the longest packet.
var maxPacket = packet.RCWriteOnlyImm.Len(maxPayload)

// A Verdict is the result of checking a captured packet's ICRC.
type Verdict string

// The verdicts.
const (
	Good       Verdict = "ok"
	Translated Verdict = "translated" // valid in the form that this library uses on paths with NAT
	Encrypted  Verdict = "encrypted"  // the packet is encrypted, and has no ICRC
	Bad        Verdict = "bad"
	Truncated  Verdict = "truncated" // the packet's end was not captured
)

func (v Verdict) isIntact() bool { return v == Good || v == Translated }

// nonstandard judges a packet that lacks the standard ICRC.
func nonstandard(datagram []byte) Verdict {
	if link.IsTranslated(datagram) {
		return Translated
	}
	return Bad
}

// verdict checks d as a single packet. The ICRC covers the IP header too, which is taken as it was captured.
func (d *datagram) verdict() Verdict {
	if len(d.payload) < d.length {
		return Truncated
	}
	icrc, err := packet.ICRC(d.ip)
	if err != nil || icrc != binary.LittleEndian.Uint32(d.payload[d.length-4:]) {
		return nonstandard(d.payload[:d.length])
	}
	return Good
}

// segmentVerdict checks the bytes at offset as segment k of a GSO send, whose
// IPv4 IDs count up from the batch's.
func (d *datagram) segmentVerdict(k, offset, length int) Verdict {
	if offset+length > len(d.payload) {
		return Truncated
	}
	want := d.ident
	want.ID += uint16(k)
	var flow packet.Flow
	flow.Reset(d.src, d.dst)
	if got, ok := flow.Verify(d.payload[offset:offset+length], want); !ok || got != want {
		return nonstandard(d.payload[offset : offset+length])
	}
	return Good
}

// segmentSize returns the size of the packets in d if d is a batch, and otherwise 0. No header records that
// size, so segmentSize tries each size until the first packet ends in a valid ICRC.
func (d *datagram) segmentSize() int {
	for size := packet.MinLen; size <= min(maxPacket, len(d.payload), d.length-packet.MinLen); size += 4 {
		next := d.payload[size:]
		if (len(next) < bthLen || resemblesBTH(next)) && d.segmentVerdict(0, 0, size).isIntact() {
			return size
		}
	}
	return 0
}

// resemblesBTH reports whether b begins like a BTH: with a known opcode, header version 0 and the default
// partition key, unless packing has taken that. Partitions are InfiniBand's counterpart of VLANs.
func resemblesBTH(b []byte) bool {
	const fullMember = 0x8000
	return len(b) >= bthLen && packet.Opcode(b[0]).Operation() != 0 && b[1]&0xF == 0 &&
		(be.Uint16(b[2:])|fullMember == packet.DefaultPKey || packing.IsFollowed(b))
}
