package udp

import (
	"net/netip"
	"syscall"

	"golang.org/x/sys/windows"
)

// A handle is a socket as package syscall takes it.
type handle = syscall.Handle

const (
	errAddrInUse        = windows.WSAEADDRINUSE
	errAddrNotAvailable = windows.WSAEADDRNOTAVAIL
	errMessageSize      = windows.WSAEMSGSIZE
	errNoBuffers        = windows.WSAENOBUFS
)

var errsUnreachable = []syscall.Errno{
	windows.WSAENETUNREACH, windows.WSAEHOSTUNREACH, windows.WSAENETDOWN, windows.WSAEINVAL,
	windows.ERROR_NETWORK_UNREACHABLE, windows.ERROR_HOST_UNREACHABLE, errAddrNotAvailable,
}

// From ws2ipdef.h. The first two have the same number in both families.
const (
	optHopLimit     = 21 // IP_HOPLIMIT, IPV6_HOPLIMIT
	optReceiveClass = 40 // IP_RECVTOS, IPV6_RECVTCLASS
	optTrafficClass = 39 // IPV6_TCLASS
)

func (s *socket) configure(askDestination bool) error {
	level, destination := windows.IPPROTO_IP, windows.IP_PKTINFO
	if !s.is4() {
		level, destination = windows.IPPROTO_IPV6, windows.IPV6_PKTINFO
	}
	_, _ = s.set(level, optHopLimit, 1), s.set(level, optReceiveClass, 1) // older versions lack them
	if askDestination {
		return s.set(level, destination, 1)
	}
	return nil
}

func parseControl(control []byte) (a arrival) {
	const v4, v6 = windows.IPPROTO_IP, windows.IPPROTO_IPV6
	for kind, data := range cmsgs(control) {
		switch kind {
		case cmsgKind{v4, windows.IP_TOS}, cmsgKind{v6, optTrafficClass}:
			a.trafficClass = uint8(nativeInt(data))
		case cmsgKind{v4, windows.IP_TTL}, cmsgKind{v4, optHopLimit}, cmsgKind{v6, optHopLimit}:
			a.hopLimit = uint8(nativeInt(data))
		case cmsgKind{v4, windows.IP_PKTINFO}, cmsgKind{v6, windows.IPV6_PKTINFO}:
			if split := len(data) - 4; split > 0 {
				a.dst, _ = netip.AddrFromSlice(data[:split])
				a.ifindex = nativeInt(data[split:])
			}
		}
	}
	return a
}

func sourceControl(src netip.Addr, ifindex int) []byte {
	kind := cmsgKind{windows.IPPROTO_IP, windows.IP_PKTINFO}
	if src.Is6() {
		kind = cmsgKind{windows.IPPROTO_IPV6, windows.IPV6_PKTINFO}
	}
	return appendCmsg(nil, kind, putAddrAndIndex(new([20]byte), src.AsSlice(), ifindex))
}
