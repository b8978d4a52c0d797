package decode

import (
	"encoding/binary"
	"net/netip"

	"github.com/goroce/roce/internal/pcap"
	"github.com/goroce/roce/packet"
)

var be = binary.BigEndian

const (
	udpLen      = 8
	protocolUDP = 17
)

// A capturePoint is the place where a frame was seen. A packet that crosses a bridge
// or a VLAN device is captured at several.
type capturePoint struct {
	iface  uint32 // the interface's number in the capture file
	device uint32 // in a capture on Linux's "any": SLL2's interface index, or SLL's packet type
}

// A datagram is the UDP layer of a frame.
type datagram struct {
	src, dst netip.AddrPort
	ident    packet.Ident
	ip       []byte // the IP packet as far as it was captured
	payload  []byte // as far as it was captured
	length   int    // of the payload on the wire
}

// stripLink returns a frame's IP packet, or nil if it has none. The result known is false if the link type is
// not supported.
func stripLink(f pcap.Frame) (ip []byte, at capturePoint, known bool) {
	b := f.Data
	at.iface = f.Interface
	switch f.Link {
	case pcap.LinkRaw, pcap.LinkRawLegacy, pcap.LinkIPv4, pcap.LinkIPv6:
		ip = b
	case pcap.LinkNull, pcap.LinkLoop:
		ip = b[min(4, len(b)):]
	case pcap.LinkEthernet:
		if len(b) >= 14 {
			ip = stripTags(be.Uint16(b[12:]), b[14:])
		}
	case pcap.LinkSLL:
		if len(b) >= 16 {
			ip, at.device = stripTags(be.Uint16(b[14:]), b[16:]), uint32(be.Uint16(b))
		}
	case pcap.LinkSLL2:
		if len(b) >= 20 {
			ip, at.device = stripTags(be.Uint16(b), b[20:]), be.Uint32(b[4:])
		}
	default:
		return nil, at, false
	}
	return ip, at, true
}

func stripTags(etherType uint16, b []byte) []byte {
	const ipv4, ipv6, vlan, outerVLAN, oldOuterVLAN = 0x0800, 0x86DD, 0x8100, 0x88A8, 0x9100
	for len(b) >= 4 && (etherType == vlan || etherType == outerVLAN || etherType == oldOuterVLAN) {
		etherType, b = be.Uint16(b[2:]), b[4:]
	}
	if etherType != ipv4 && etherType != ipv6 {
		return nil
	}
	return b
}

// parseUDP parses an IP packet that holds UDP. It takes the length from the UDP header, in order to leave out
// whatever trails the packet: Ethernet padding, a frame check sequence or a switch's time stamp.
func parseUDP(ip []byte) (d datagram, ok bool) {
	const dontFragment, moreFragments, fragmentOffset = 0x4000, 0x2000, 0x1FFF
	var src, dst netip.Addr
	var udp int
	switch {
	case len(ip) >= 20 && ip[0]>>4 == 4 && ip[0]&0xF >= 5 && ip[9] == protocolUDP:
		flags := be.Uint16(ip[6:])
		if flags&fragmentOffset != 0 {
			return d, false
		}
		src, dst, udp = netip.AddrFrom4([4]byte(ip[12:])), netip.AddrFrom4([4]byte(ip[16:])), int(ip[0]&0xF)*4
		d.ident = packet.Ident{ID: be.Uint16(ip[4:]), MayFragment: flags&dontFragment == 0}
		if flags&moreFragments != 0 {
			ip = ip[:min(len(ip), int(be.Uint16(ip[2:])))]
		}
	case len(ip) >= 40 && ip[0]>>4 == 6 && ip[6] == protocolUDP:
		src, dst, udp = netip.AddrFrom16([16]byte(ip[8:])), netip.AddrFrom16([16]byte(ip[24:])), 40
	default:
		return d, false
	}
	if len(ip) < udp+udpLen {
		return d, false
	}
	d.src, d.dst = netip.AddrPortFrom(src, be.Uint16(ip[udp:])), netip.AddrPortFrom(dst, be.Uint16(ip[udp+2:]))
	d.length = max(int(be.Uint16(ip[udp+4:]))-udpLen, 0)
	d.ip = ip[:min(len(ip), udp+udpLen+d.length)]
	d.payload = d.ip[udp+udpLen:]
	return d, true
}
