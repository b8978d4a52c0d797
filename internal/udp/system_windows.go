package udp

import (
	"errors"
	"fmt"
	"net/netip"

	"golang.org/x/sys/windows"
)

// From ws2ipdef.h. The first two have the same number in both families.
const (
	optHopLimit     = 21 // IP_HOPLIMIT, IPV6_HOPLIMIT
	optReceiveClass = 40 // IP_RECVTOS, IPV6_RECVTCLASS
	optTrafficClass = 39 // IPV6_TCLASS
)

func (e *endpoint) configure(askDestination bool) error {
	level, destination := windows.IPPROTO_IP, windows.IP_PKTINFO
	if !e.is4() {
		level, destination = windows.IPPROTO_IPV6, windows.IPV6_PKTINFO
	}
	enable := func(name int) error {
		return e.withFD(func(fd uintptr) error { return windows.SetsockoptInt(windows.Handle(fd), level, name, 1) })
	}
	_, _ = enable(optHopLimit), enable(optReceiveClass) // older versions lack them
	if askDestination {
		if err := enable(destination); err != nil {
			return fmt.Errorf("ask for destination addresses: %w", err)
		}
	}
	return nil
}

func (e *endpoint) bufferSizes() (receive, send int, err error) {
	err = e.withFD(func(fd uintptr) error {
		var receiveErr, sendErr error
		receive, receiveErr = windows.GetsockoptInt(windows.Handle(fd), windows.SOL_SOCKET, windows.SO_RCVBUF)
		send, sendErr = windows.GetsockoptInt(windows.Handle(fd), windows.SOL_SOCKET, windows.SO_SNDBUF)
		return errors.Join(receiveErr, sendErr)
	})
	return receive, send, err
}

func parseControl(control []byte) (a arrival) {
	const v4, v6 = windows.IPPROTO_IP, windows.IPPROTO_IPV6
	for kind, data := range cmsgs(control) {
		switch kind {
		case cmsgKind{v4, windows.IP_TOS}, cmsgKind{v6, optTrafficClass}:
			a.trafficClass = uint8(cmsgInt(data))
		case cmsgKind{v4, windows.IP_TTL}, cmsgKind{v4, optHopLimit}, cmsgKind{v6, optHopLimit}:
			a.hopLimit = uint8(cmsgInt(data))
		case cmsgKind{v4, windows.IP_PKTINFO}, cmsgKind{v6, windows.IPV6_PKTINFO}:
			if split := len(data) - 4; split > 0 {
				a.dst, _ = netip.AddrFromSlice(data[:split])
				a.ifindex = cmsgInt(data[split:])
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
