// Package udp carries batches of datagrams over the host's UDP sockets.
//
// The portable path moves one datagram per call through the standard library.
// On Linux a batched path adds sendmmsg, recvmmsg, GSO, GRO and reads that do not wait. Sockets
// are never connected, because only then is the IPv4 ID, which the ICRC covers,
// known beforehand.
package udp

import (
	"fmt"
	"net"
	"net/netip"

	"github.com/goroce/roce/internal/link"
)

// Network is the host's own network. The zero value is ready for use.
type Network struct{}

var _ link.Network = Network{}

// Listen implements [link.Network].
func (Network) Listen(addr netip.AddrPort, opts link.Options) (link.Socket, error) {
	ip := addr.Addr().Unmap()
	if !ip.IsValid() || ip.IsMulticast() {
		return nil, fmt.Errorf("listen on %v: %w", addr, link.ErrNoSource)
	}
	conn, err := bind(ip, addr.Port())
	if err != nil {
		return nil, fmt.Errorf("listen on %v: %w", addr, cause(err))
	}
	s, err := newSocket(conn, ip, opts)
	if err != nil {
		_ = conn.Close()
		return nil, fmt.Errorf("listen on %v: %w", addr, err)
	}
	return s, nil
}

// Route implements [link.Network].
func (Network) Route(from, dst netip.Addr) (src netip.Addr, mtu int, err error) {
	src, mtu, err = route(from.Unmap(), dst.Unmap())
	if err != nil {
		return netip.Addr{}, 0, fmt.Errorf("route to %v: %w", dst, err)
	}
	return src, mtu, nil
}

// routePort only makes an address that a socket can be connected to.
const routePort = 4791

// route asks the kernel by connecting a UDP socket, which sends nothing.
func route(from, dst netip.Addr) (src netip.Addr, mtu int, err error) {
	if !dst.IsValid() || dst.IsUnspecified() || from.IsValid() && from.Is4() != dst.Is4() {
		return src, 0, link.ErrNoRoute
	}
	if from.IsUnspecified() {
		from = netip.Addr{}
	}
	var local *net.UDPAddr
	if from.IsValid() {
		if dst.IsMulticast() { // leaves by the source's interface, whatever the routes say
			mtu, err = interfaceMTU(from)
			return from, mtu, err
		}
		local, dst = udpAddr(from, 0), inZoneOf(dst, from)
	}
	conn, err := net.DialUDP(family(dst), local, udpAddr(dst, routePort))
	if err != nil {
		return src, 0, pathCause(err, from)
	}
	defer func() { _ = conn.Close() }()
	src = localAddr(conn).Addr()
	mtu, err = pathMTU(conn, src, dst)
	return src, mtu, err
}

func interfaceMTU(local netip.Addr) (int, error) {
	address, err := new(addressCache).owner(local)
	return address.MTU, err
}

// inZoneOf gives a link-local destination the zone of the source, if that has one.
// Its own is missing if it came from a GID, and another host's if from an endpoint.
func inZoneOf(dst, src netip.Addr) netip.Addr {
	if src.Zone() != "" && dst.IsLinkLocalUnicast() {
		return dst.WithZone(src.Zone())
	}
	return dst
}

// bind opens a socket of ip's family alone: "udp6" sets IPV6_V6ONLY.
func bind(ip netip.Addr, port uint16) (*net.UDPConn, error) {
	return net.ListenUDP(family(ip), udpAddr(ip, port))
}

func family(ip netip.Addr) string {
	if ip.Is4() {
		return "udp4"
	}
	return "udp6"
}

func udpAddr(ip netip.Addr, port uint16) *net.UDPAddr {
	return net.UDPAddrFromAddrPort(netip.AddrPortFrom(ip, port))
}

func localAddr(conn *net.UDPConn) netip.AddrPort {
	addr := conn.LocalAddr().(*net.UDPAddr).AddrPort()
	return netip.AddrPortFrom(addr.Addr().Unmap(), addr.Port())
}
