package udp

import (
	"cmp"
	"encoding/binary"
	"net"
	"net/netip"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"
)

// ampleMTU fits the longest packet that a device sends.
const ampleMTU = 4205

// pathMTU returns the MTU of a connected socket's route. It leaves out what the kernel has learned
// from ICMP, since anybody can teach it that.
func pathMTU(conn *net.UDPConn, src, dst netip.Addr) (int, error) {
	s := &socket{addr: netip.AddrPortFrom(src, 0)}
	s.raw, _ = conn.SyscallConn() // fails only for a nil conn
	mtu, err := s.get(s.ip().level, s.ip().routeMTU)
	if err != nil {
		return interfaceMTU(src)
	}
	if mtu < ampleMTU {
		mtu = max(mtu, configuredMTU(src, dst))
	}
	return mtu, nil
}

// configuredMTU returns the MTU that a route would have without what the kernel has learned. It
// returns 0 if the kernel has learned nothing, or does not say.
func configuredMTU(src, dst netip.Addr) int {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err != nil {
		return 0
	}
	defer unix.Close(fd)
	inForce := lookUpRoute(fd, src, dst, 0)
	if routeMTU(inForce) == 0 {
		return 0
	}
	configured := routeMTU(lookUpRoute(fd, src, dst, unix.RTM_F_FIB_MATCH))
	ifi, err := net.InterfaceByIndex(nativeInt(attribute(inForce, unix.RTA_OIF)))
	if err != nil || configured == routeMTU(inForce) {
		return 0
	}
	return min(ifi.MTU, cmp.Or(configured, ifi.MTU))
}

// lookUpRoute is "ip route get". It returns the route's attributes, or nil.
func lookUpRoute(fd int, src, dst netip.Addr, flags uint32) []byte {
	order := binary.NativeEndian
	request := make([]byte, unix.SizeofNlMsghdr+unix.SizeofRtMsg)
	add := func(kind uint16, value []byte) {
		request = append(order.AppendUint16(order.AppendUint16(request, uint16(unix.SizeofRtAttr+len(value))), kind), value...)
	}
	add(unix.RTA_SRC, src.AsSlice())
	add(unix.RTA_DST, dst.AsSlice())
	if zone := cmp.Or(dst.Zone(), src.Zone()); zone != "" {
		if ifi, err := net.InterfaceByName(zone); err == nil {
			add(unix.RTA_OIF, order.AppendUint32(nil, uint32(ifi.Index)))
		}
	}
	order.PutUint32(request, uint32(len(request)))   // nlmsg_len
	order.PutUint16(request[4:], unix.RTM_GETROUTE)  // nlmsg_type
	order.PutUint16(request[6:], unix.NLM_F_REQUEST) // nlmsg_flags
	route := request[unix.SizeofNlMsghdr:]
	route[0], route[1], route[2] = unix.AF_INET6, byte(dst.BitLen()), byte(src.BitLen()) // rtm_family and the prefix lengths
	if dst.Is4() {
		route[0] = unix.AF_INET
	}
	order.PutUint32(route[8:], flags) // rtm_flags

	var reply [2048]byte
	if _, err := unix.Write(fd, request); err != nil {
		return nil
	}
	n, _, err := unix.Recvfrom(fd, reply[:], unix.MSG_DONTWAIT) // the kernel has answered within the write
	if err != nil {
		return nil
	}
	messages, _ := syscall.ParseNetlinkMessage(reply[:n])
	if len(messages) == 0 || messages[0].Header.Type != unix.RTM_NEWROUTE || len(messages[0].Data) < unix.SizeofRtMsg {
		return nil
	}
	return slices.Clone(messages[0].Data[unix.SizeofRtMsg:])
}

func routeMTU(route []byte) int {
	return nativeInt(attribute(attribute(route, unix.RTA_METRICS), unix.RTAX_MTU))
}
