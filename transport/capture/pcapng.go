package capture

import (
	"encoding/binary"
	"net/netip"
	"strconv"
	"time"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/pcap"
	"github.com/goroce/roce/packet"
)

// The blocks are encoded here because gopacket's writer can give a packet
// neither a direction nor a comment.

var le = binary.LittleEndian

func beginBlock(b []byte, kind uint32) []byte { return le.AppendUint32(le.AppendUint32(b, kind), 0) }

// endBlock ends the list of options of the block that begins at b[start], and then the block
// itself.
func endBlock(b []byte, start int) []byte {
	b = appendOption(b, pcap.OptionEnd, nil)
	length := uint32(len(b) - start + 4)
	le.PutUint32(b[start+4:], length)
	return le.AppendUint32(b, length)
}

func appendOption(b []byte, code uint16, value []byte) []byte {
	b = le.AppendUint16(le.AppendUint16(b, code), uint16(len(value)))
	return align(append(b, value...))
}

func align(b []byte) []byte { return append(b, make([]byte, -len(b)&3)...) }

// appendOrigin appends the number of the only interface, and a time.
func appendOrigin(b []byte, at time.Time) []byte {
	nanos := uint64(at.UnixNano())
	return le.AppendUint32(le.AppendUint32(le.AppendUint32(b, 0), uint32(nanos>>32)), uint32(nanos))
}

func appendPreamble(b []byte) []byte {
	const major, minor, unknownLength, snapLength, nanoseconds = 1, 0, 1<<64 - 1, 1 << 18, 9
	start := len(b)
	b = le.AppendUint32(beginBlock(b, pcap.BlockSection), pcap.ByteOrderMagic)
	b = le.AppendUint64(le.AppendUint16(le.AppendUint16(b, major), minor), unknownLength)
	b = endBlock(appendOption(b, pcap.OptionApplication, []byte("roce")), start)

	start = len(b)
	b = le.AppendUint32(le.AppendUint32(beginBlock(b, pcap.BlockInterface), uint32(pcap.LinkRaw)), snapLength)
	return endBlock(appendOption(b, pcap.OptionResolution, []byte{nanoseconds}), start)
}

func appendStatistics(b []byte, at time.Time, dropped uint64) []byte {
	start := len(b)
	b = appendOrigin(beginBlock(b, pcap.BlockStatistics), at)
	return endBlock(appendOption(b, pcap.OptionDropped, le.AppendUint64(nil, dropped)), start)
}

// An encoder keeps scratch space from one packet to the next.
type encoder struct {
	flow    packet.Flow
	comment []byte
}

func (e *encoder) appendPacket(b []byte, at time.Time, d packet.Datagram) []byte {
	recorded := d
	if d.Src.Port() != packet.Port && d.Dst.Port() != packet.Port {
		recorded.Dst = netip.AddrPortFrom(d.Dst.Addr(), packet.Port)
	}
	start := len(b)
	b = le.AppendUint64(appendOrigin(beginBlock(b, pcap.BlockPacket), at), 0)
	ip := len(b)
	b = append(recorded.AppendHeaders(b), d.Payload...)
	le.PutUint32(b[ip-8:], uint32(len(b)-ip)) // as captured
	le.PutUint32(b[ip-4:], uint32(len(b)-ip)) // as sent
	if recorded.Dst != d.Dst {
		e.redirect(b[len(b)-len(d.Payload):], d, recorded.Dst)
	}
	if !d.Dst.Addr().Unmap().Is4() {
		setUDPChecksum(b[ip:])
	}

	const inbound, outbound = 1, 2
	flags := [4]byte{inbound}
	if d.Outbound {
		flags[0] = outbound
	}
	b = appendOption(align(b), pcap.OptionFlags, flags[:])
	if recorded.Dst != d.Dst {
		e.comment = strconv.AppendUint(append(e.comment[:0], "sent to UDP port "...), uint64(d.Dst.Port()), 10)
		b = appendOption(b, pcap.OptionComment, e.comment)
	}
	return endBlock(b, start)
}

// redirect changes the ICRC in payload, which is a copy of d's payload, by just as much as sending
// the packet to dst would. A wrong ICRC therefore stays wrong.
func (e *encoder) redirect(payload []byte, d packet.Datagram, dst netip.AddrPort) {
	if len(payload) < packet.MinLen || link.IsTranslated(payload) { // the ICRC for NAT covers no port
		return
	}
	field := payload[len(payload)-4:]
	icrc := le.Uint32(field)
	for _, to := range [...]netip.AddrPort{d.Dst, dst} {
		e.flow.Reset(d.Src, to)
		icrc ^= e.flow.Seal(payload, d.Ident)
	}
	le.PutUint32(field, icrc)
}

// setUDPChecksum completes an IPv6 packet, where Wireshark takes a zero checksum
// for an error. The ICRC does not cover the field.
func setUDPChecksum(ip []byte) {
	const addresses, udp, checksum, protocolUDP = 8, 40, 46, 17
	sum := uint64(len(ip)-udp) + protocolUDP
	rest := ip[addresses:]
	for ; len(rest) >= 4; rest = rest[4:] {
		sum += uint64(binary.BigEndian.Uint32(rest))
	}
	for i, c := range rest {
		sum += uint64(c) << (24 - 8*i)
	}
	// The remainder is the one's complement sum, and the result is never zero.
	binary.BigEndian.PutUint16(ip[checksum:], ^uint16(sum%0xFFFF))
}
