package udp

import (
	"encoding/binary"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/goroce/roce/internal/link"
)

// A marking is the portable send's room for control messages.
type marking struct{ control [controlSize]byte }

// mark returns the control messages that put a datagram on p. The caller holds
// s.writer.
func (s *socket) mark(p link.Envelope, ifindex int) ([]byte, error) {
	return s.appendControl(s.marking.control[:0], p, ifindex), nil
}

// appendControl adds a message for each part of p that the socket would not
// choose by itself.
func (s *socket) appendControl(control []byte, p link.Envelope, ifindex int) []byte {
	if s.wildcard() || ifindex != 0 {
		control = appendSource(control, p.Src.Addr(), ifindex)
	}
	var value [4]byte
	if p.TrafficClass != 0 {
		control = appendCmsg(control, cmsgKind{s.ip().level, s.ip().trafficClass}, binary.NativeEndian.AppendUint32(value[:0], uint32(p.TrafficClass)))
	}
	if p.HopLimit != 0 {
		control = appendCmsg(control, cmsgKind{s.ip().level, s.ip().hopLimit}, binary.NativeEndian.AppendUint32(value[:0], uint32(p.HopLimit)))
	}
	return control
}

func appendSource(control []byte, src netip.Addr, ifindex int) []byte {
	ip := src.As16()
	if src.Is6() {
		return appendCmsg(control, cmsgKind{unix.SOL_IPV6, unix.IPV6_PKTINFO}, putAddrAndIndex(new([20]byte), ip[:], ifindex))
	}
	var info [unix.SizeofInet4Pktinfo]byte // index, local address, header's destination
	binary.NativeEndian.PutUint32(info[:], uint32(ifindex))
	copy(info[4:], ip[12:])
	return appendCmsg(control, cmsgKind{unix.SOL_IP, unix.IP_PKTINFO}, info[:])
}

func parseControl(control []byte) (a arrival) {
	for kind, data := range cmsgs(control) {
		switch kind {
		case cmsgKind{unix.SOL_UDP, unix.UDP_GRO}:
			a.segmentSize = nativeInt(data)
		case cmsgKind{unix.SOL_IP, unix.IP_TOS}, cmsgKind{unix.SOL_IPV6, unix.IPV6_TCLASS}:
			a.trafficClass = uint8(nativeInt(data))
		case cmsgKind{unix.SOL_IP, unix.IP_TTL}, cmsgKind{unix.SOL_IPV6, unix.IPV6_HOPLIMIT}:
			a.hopLimit = uint8(nativeInt(data))
		case cmsgKind{unix.SOL_IP, unix.IP_PKTINFO}:
			if len(data) == unix.SizeofInet4Pktinfo {
				a.ifindex, a.dst = nativeInt(data[:4]), netip.AddrFrom4([4]byte(data[8:]))
			}
		case cmsgKind{unix.SOL_IPV6, unix.IPV6_PKTINFO}:
			if len(data) == unix.SizeofInet6Pktinfo {
				a.dst, a.ifindex = netip.AddrFrom16([16]byte(data)), nativeInt(data[16:])
			}
		}
	}
	return a
}
