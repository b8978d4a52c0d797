package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/udp"
	"github.com/goroce/roce/transport"
)

// openClient opens a client's device, and chooses the address and port that cfg.Addr leaves out. The result
// displaced is true if the standard UDP port was taken and the server is on another host. That matters
// because such a server may answer only to the standard port.
func (f *deviceFlags) openClient(ctx context.Context, cfg transport.Config, server string) (dev *transport.Device, displaced bool, err error) {
	source, peer, err := routeTo(ctx, boundIP(cfg.Addr), server)
	if err == nil && cfg.Addr == "" {
		source, err = f.chooseSource(source, peer)
	}
	if err != nil {
		return nil, false, err
	}
	// A server at our own address needs the standard port, even if it has yet to start.
	if cfg.Addr = cmp.Or(cfg.Addr, source.String()); cfg.Addr == peer.String() {
		cfg.Addr = onFreePort(cfg.Addr)
	}
	dev, displaced, err = openPreferringStandardPort(cfg)
	return dev, displaced && source != peer && !peer.IsLoopback(), err
}

// chooseSource returns the address that a stock tool's flags ask for, among the addresses of the interface
// that has source. The flags ask for an IPv6 address, or for GID index 0. On Linux that index is the
// link-local address, which is used here only if the peer is on the same link.
func (f *deviceFlags) chooseSource(source, peer netip.Addr) (netip.Addr, error) {
	if !f.ipv6GID && !f.linkLocalGID {
		return source, nil
	}
	addrs, err := udp.Network{}.Addresses()
	own := slices.IndexFunc(addrs, func(a link.Address) bool { return a.IP == source })
	if err != nil || own < 0 {
		return source, err
	}
	addrs = slices.DeleteFunc(slices.Clone(addrs), func(a link.Address) bool { return a.Index != addrs[own].Index || a.IP.Is4() })
	global := slices.IndexFunc(addrs, func(a link.Address) bool { return !a.IP.IsLinkLocalUnicast() })
	local := slices.IndexFunc(addrs, func(a link.Address) bool { return a.IP.IsLinkLocalUnicast() })
	switch {
	case f.linkLocalGID && local >= 0 && isNeighbour(peer):
		return addrs[local].IP, nil
	case f.linkLocalGID || source.Is6():
		return source, nil
	case global >= 0:
		return addrs[global].IP, nil
	case local >= 0:
		return addrs[local].IP, nil
	}
	return source, fmt.Errorf("--ipv6: the interface that has %v has no IPv6 address", source)
}

// isNeighbour reports whether peer is another host in one of this host's subnets.
func isNeighbour(peer netip.Addr) (near bool) {
	addrs, _ := net.InterfaceAddrs() // on failure, no peer counts as a neighbour
	for _, addr := range addrs {
		if subnet, ok := addr.(*net.IPNet); ok && subnet.Contains(peer.AsSlice()) {
			if near = true; subnet.IP.Equal(peer.AsSlice()) {
				return false
			}
		}
	}
	return near
}

// boundIP returns the address in a value of --bind, or zero if that names none.
func boundIP(bind string) netip.Addr {
	if host, _, err := net.SplitHostPort(bind); err == nil {
		bind = host
	}
	ip, _ := netip.ParseAddr(unbracket(bind)) // a bad address is reported when the device is opened
	return ip.Unmap()
}

// openPreferringStandardPort opens a device. If the standard UDP port is taken and cfg names no port, it uses
// a free port instead, and reports that as displaced.
func openPreferringStandardPort(cfg transport.Config) (dev *transport.Device, displaced bool, err error) {
	dev, err = transport.Open(cfg)
	if displaced = errors.Is(err, transport.ErrPortTaken) && !hasPort(cfg.Addr); displaced {
		cfg.Addr = onFreePort(cfg.Addr)
		dev, err = transport.Open(cfg)
	}
	return dev, displaced, err
}

func hasPort(bind string) bool {
	_, _, err := net.SplitHostPort(bind)
	return err == nil
}

func onFreePort(ip string) string { return net.JoinHostPort(unbracket(ip), "0") }

func unbracket(host string) string { return strings.TrimSuffix(strings.TrimPrefix(host, "["), "]") }

// resolve returns the addresses of host, those of IPv4 first.
func resolve(ctx context.Context, host string) ([]netip.Addr, error) {
	if ip, err := netip.ParseAddr(unbracket(host)); err == nil {
		return []netip.Addr{ip.Unmap()}, nil
	}
	ips, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	for i := range ips {
		ips[i] = ips[i].Unmap()
	}
	slices.SortStableFunc(ips, func(a, b netip.Addr) int { return a.BitLen() - b.BitLen() })
	return ips, err
}

// resolveIPv6 replaces the host in server, which is HOST or HOST+UDPPORT, with its first IPv6 address.
func resolveIPv6(ctx context.Context, server string) (string, error) {
	host, _, _ := strings.Cut(server, "+")
	ips, err := resolve(ctx, host)
	if i := slices.IndexFunc(ips, netip.Addr.Is6); i >= 0 {
		return ips[i].String() + server[len(host):], nil
	}
	return "", cmp.Or(err, fmt.Errorf("--ipv6-addr: %s has no IPv6 address", host))
}

// routeTo returns the first address of host that has a route, and the local address on that route. It prefers
// a route from the bound address, because RDMA must use that address. Only the TCP handshake can use another.
func routeTo(ctx context.Context, bound netip.Addr, host string) (source, peer netip.Addr, err error) {
	ips, err := resolve(ctx, host)
	for _, from := range []netip.Addr{bound, {}} {
		for _, peer = range ips {
			if source, _, err = (udp.Network{}).Route(from, cmp.Or(loopbackFor(peer), peer)); err == nil {
				return source, cmp.Or(loopbackFor(peer), peer), nil
			}
		}
	}
	return source, peer, fmt.Errorf("cannot reach %s: %w", host, err)
}

// loopbackFor returns the loopback address that a wildcard stands for when it is dialled. For any other
// address it returns the zero Addr.
func loopbackFor(ip netip.Addr) netip.Addr {
	return map[netip.Addr]netip.Addr{netip.IPv4Unspecified(): netip.MustParseAddr("127.0.0.1"), netip.IPv6Unspecified(): netip.IPv6Loopback()}[ip]
}
