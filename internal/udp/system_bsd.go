//go:build unix && !linux

package udp

import (
	"net/netip"
	"runtime"
	"unsafe"

	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"
)

// recvTOS is IP_RECVTOS, or 0. x/net lacks it, and x/sys has it on only some of
// the systems that this file builds for.
var recvTOS = map[string]int{"darwin": 27, "freebsd": 68}[runtime.GOOS]

func (s *socket) configure(askDestination bool) error {
	if !s.is4() {
		c := ipv6.NewPacketConn(s.conn)
		_ = c.SetControlMessage(ipv6.FlagTrafficClass|ipv6.FlagHopLimit, true)
		return c.SetControlMessage(ipv6.FlagDst|ipv6.FlagInterface, askDestination)
	}
	c := ipv4.NewPacketConn(s.conn)
	_ = c.SetControlMessage(ipv4.FlagTTL, true)
	if recvTOS != 0 {
		_ = s.set(unix.IPPROTO_IP, recvTOS, 1)
	}
	return c.SetControlMessage(ipv4.FlagDst|ipv4.FlagInterface, askDestination)
}

// parseControl merges both families' views: each skips the other's messages.
func parseControl(control []byte) (a arrival) {
	var v4 ipv4.ControlMessage
	var v6 ipv6.ControlMessage
	if v4.Parse(control) != nil || v6.Parse(control) != nil {
		return a
	}
	a.dst, _ = netip.AddrFromSlice(append(v4.Dst.To4(), v6.Dst...))
	a.ifindex, a.hopLimit = v4.IfIndex|v6.IfIndex, uint8(v4.TTL|v6.HopLimit)
	a.trafficClass = uint8(v6.TrafficClass)
	messages, _ := unix.ParseSocketControlMessage(control)
	for _, m := range messages {
		if m.Header.Level == unix.IPPROTO_IP && int(m.Header.Type) == recvTOS && len(m.Data) > 0 {
			a.trafficClass = m.Data[0]
		}
	}
	return a
}

func sourceControl(src netip.Addr, ifindex int) []byte {
	if src.Is6() {
		return (&ipv6.ControlMessage{Src: src.AsSlice(), IfIndex: ifindex}).Marshal()
	}
	if control := (&ipv4.ControlMessage{Src: src.AsSlice()}).Marshal(); len(control) > 0 {
		return control
	}
	// Where there is no IP_PKTINFO there is IP_SENDSRCADDR, which has the number
	// of IP_RECVDSTADDR.
	control := make([]byte, unix.CmsgSpace(4))
	header := (*unix.Cmsghdr)(unsafe.Pointer(&control[0]))
	header.Level, header.Type = unix.IPPROTO_IP, unix.IP_RECVDSTADDR
	header.SetLen(unix.CmsgLen(4))
	copy(control[unix.CmsgLen(0):], src.AsSlice())
	return control
}
