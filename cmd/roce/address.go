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

	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/transport"
)

// openClient fills in what cfg.Addr leaves out. It reports whether it had to give
// up the standard port, which a server on another host may insist on.
func openClient(ctx context.Context, cfg transport.Config, server string) (dev *transport.Device, displaced bool, err error) {
	source, peer, err := routeTo(ctx, server)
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

// openPreferringStandardPort falls back to a free port, unless cfg names one.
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

// routeTo returns the first address of host that has a route, and the local
// address on that route.
func routeTo(ctx context.Context, host string) (source, peer netip.Addr, err error) {
	ips, err := resolve(ctx, host)
	for _, peer = range ips {
		var probe *net.UDPConn // connecting it sends nothing
		if probe, err = net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(peer, packet.Port))); err == nil {
			return probe.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap(), peer, probe.Close()
		}
	}
	return source, peer, fmt.Errorf("cannot reach %s: %w", host, err)
}
