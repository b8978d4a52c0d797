package mad

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
)

// IPHeaderLen is the length of an encoded [IPHeader].
const IPHeaderLen = 36

// ErrIPHeader reports private data that does not start with an [IPHeader].
var ErrIPHeader = errors.New("mad: private data has no IP header of version 0")

// An IPHeader starts the private data of a [REQ] or [SIDRREQ] for a service in
// [SpaceTCP] or [SpaceUDP]. The application's data follows it.
type IPHeader struct {
	Src netip.AddrPort // the port is in the service's space
	Dst netip.Addr     // of the same family; its port is in the service ID
}

// ParseIPHeader decodes the start of private.
func ParseIPHeader(private []byte) (IPHeader, error) {
	if len(private) < IPHeaderLen || private[0] != 0 {
		return IPHeader{}, ErrIPHeader
	}
	var src, dst netip.Addr
	switch private[1] >> 4 {
	case 4:
		src, dst = netip.AddrFrom4([4]byte(private[16:])), netip.AddrFrom4([4]byte(private[32:]))
	case 6:
		src, dst = netip.AddrFrom16([16]byte(private[4:])), netip.AddrFrom16([16]byte(private[20:]))
	default:
		return IPHeader{}, ErrIPHeader
	}
	return IPHeader{Src: netip.AddrPortFrom(src, binary.BigEndian.Uint16(private[2:])), Dst: dst}, nil
}

// Append appends the encoded header to b.
func (h IPHeader) Append(b []byte) []byte {
	src, dst, version := h.Src.Addr().As16(), h.Dst.As16(), byte(6)
	if h.Dst.Is4() {
		// Here an IPv4 address has only zeros before it, whereas in a GID it has ::ffff.
		clear(src[:12])
		clear(dst[:12])
		version = 4
	}
	b = binary.BigEndian.AppendUint16(append(b, 0, version<<4), h.Src.Port())
	return append(append(b, src[:]...), dst[:]...)
}

// describeRequest shows a request's IP header, if it has one, and the rest of
// its private data.
func describeRequest(service ServiceID, private []byte) string {
	h, err := ParseIPHeader(private)
	if space := service.Space(); err != nil || space != SpaceTCP && space != SpaceUDP {
		return describePrivate(private)
	}
	return fmt.Sprintf(" src=%v dst=%v%s", h.Src, h.Dst, describePrivate(private[IPHeaderLen:]))
}
