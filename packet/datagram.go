package packet

import (
	"cmp"
	"encoding/binary"
	"net/netip"
)

// A Datagram is a packet with the IP and UDP fields that it travels under.
type Datagram struct {
	_ struct{} // keyed literals only

	Src, Dst     netip.AddrPort
	TrafficClass uint8 // DSCP and ECN
	HopLimit     uint8 // zero stands for 64
	Ident        Ident
	Outbound     bool   // whether the device that reports the datagram is its sender
	Payload      []byte // the UDP payload, from the BTH to the ICRC
}

// AppendHeaders appends d's IP and UDP headers to b. The UDP checksum is zero, as it is in the
// packets that rxe sends.
func (d *Datagram) AppendHeaders(b []byte) []byte {
	src, dst := d.Src.Addr().As16(), d.Dst.Addr().As16()
	length, hopLimit := uint16(udpLen+len(d.Payload)), cmp.Or(d.HopLimit, 64)
	if d.Dst.Addr().Unmap().Is4() {
		start := len(b)
		b = be.AppendUint16(append(b, 0x45, d.TrafficClass), ipv4Len+length)
		b = binary.LittleEndian.AppendUint32(b, d.Ident.word())
		b = append(b, hopLimit, protocolUDP, 0, 0)
		b = append(append(b, src[12:]...), dst[12:]...)
		be.PutUint16(b[start+10:], ipv4Checksum(b[start:]))
	} else {
		b = be.AppendUint32(b, 6<<28|uint32(d.TrafficClass)<<20)
		b = append(be.AppendUint16(b, length), protocolUDP, hopLimit)
		b = append(append(b, src[:]...), dst[:]...)
	}
	b = be.AppendUint16(be.AppendUint16(b, d.Src.Port()), d.Dst.Port())
	return append(be.AppendUint16(b, length), 0, 0)
}

func ipv4Checksum(header []byte) uint16 {
	var sum uint32
	for ; len(header) > 0; header = header[2:] {
		sum += uint32(be.Uint16(header))
	}
	sum = sum>>16 + sum&0xFFFF
	return ^uint16(sum + sum>>16)
}
