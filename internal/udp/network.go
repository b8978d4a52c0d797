// Package udp carries batches of datagrams over the host's UDP sockets.
//
// The portable path moves one datagram per call through the standard library.
// On Linux a batched path adds sendmmsg, recvmmsg, GSO, GRO and reads that do not wait. Sockets
// are never connected, because only then is the IPv4 ID, which the ICRC covers,
// known beforehand.
package udp

import (
	"context"
	"net"
	"net/netip"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet"
)

// Network is the host's own network. The zero value is ready for use.
type Network struct{}

var _ link.Network = Network{}

// Listen implements [link.Network].
func (Network) Listen(addr netip.AddrPort, opts link.Options) (_ link.Socket, err error) {
	defer wrap(&err, "listen on %v", addr)
	ip := addr.Addr().Unmap()
	if !ip.IsValid() || ip.IsMulticast() {
		return nil, link.ErrNoSource
	}
	conn, err := bind(ip, addr.Port())
	if err != nil {
		return nil, err
	}
	return adopt(conn, ip, opts)
}

// adopt turns conn, which is bound to ip, into the kind of socket that opts ask for, or else closes it.
func adopt(conn *net.UDPConn, ip netip.Addr, opts link.Options) (link.Socket, error) {
	switch s, err := newSocket(conn, ip, opts.Buffer); {
	case err != nil:
		return nil, err
	case opts.Portable:
		return s, nil
	default:
		return batched(s, opts)
	}
}

// Resolve returns the addresses of a host name, from the system's resolver.
func (Network) Resolve(ctx context.Context, host string) ([]netip.Addr, error) {
	return net.DefaultResolver.LookupNetIP(ctx, "ip", host)
}

// Route implements [link.Network]. It asks the kernel by connecting a UDP socket, which sends nothing.
func (Network) Route(from, dst netip.Addr) (src netip.Addr, mtu int, err error) {
	defer wrap(&err, "route to %v", dst)
	from, dst = from.Unmap(), dst.Unmap()
	if !dst.IsValid() || dst.IsUnspecified() || from.IsValid() && from.Is4() != dst.Is4() {
		return src, 0, link.ErrNoRoute
	}
	var local *net.UDPAddr
	if from.IsValid() && !from.IsUnspecified() {
		if dst.IsMulticast() { // leaves by the source's interface, whatever the routes say
			mtu, err = interfaceMTU(from)
			return from, mtu, err
		}
		local, dst = udpAddr(from, 0), inZoneOf(dst, from)
	}
	conn, err := net.DialUDP(family(dst), local, udpAddr(dst, packet.Port))
	if err != nil {
		return src, 0, pathCause(err, from)
	}
	defer conn.Close()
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
