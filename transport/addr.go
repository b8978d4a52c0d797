package transport

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"

	"github.com/goroce/roce/packet"
)

// An Addr is one end of a connection, or a listener. It is a [net.Addr].
//
// Its string form is HOST:PORT, or HOST+UDPPORT:PORT if the device's UDP port
// is not 4791: "10.0.0.1:7471", "10.0.0.1+5000:7471", "[fd00::1+5000]:7471".
// [net.SplitHostPort] splits them all. Where a method takes such a string, HOST
// may also be a name, a wildcard or empty.
type Addr struct {
	Device netip.AddrPort // the IP address and UDP port
	Port   uint16         // the service port, which is unrelated to TCP and UDP ports
}

// Network returns "roce".
func (Addr) Network() string { return "roce" }

// String returns the form described at [Addr].
func (a Addr) String() string {
	var host string
	if ip := a.Device.Addr(); ip.IsValid() {
		host = ip.String()
	}
	if udp := a.Device.Port(); udp != 0 && udp != packet.Port {
		host += "+" + strconv.Itoa(int(udp))
	}
	return net.JoinHostPort(host, strconv.Itoa(int(a.Port)))
}

// A target is a parsed address string.
type target struct {
	host    string
	udpPort uint16 // 0 if not given
	port    uint16
}

func parseTarget(s string) (target, error) {
	host, service, err := net.SplitHostPort(s)
	if err != nil {
		return target{}, err
	}
	port, err := strconv.ParseUint(service, 10, 16)
	if err != nil {
		return target{}, fmt.Errorf("%q is not a service port", service)
	}
	var udpPort uint64
	host, udp, found := strings.Cut(host, "+")
	if found {
		if udpPort, err = strconv.ParseUint(udp, 10, 16); err != nil || udpPort == 0 {
			return target{}, fmt.Errorf("%q is not a UDP port", udp)
		}
		// A URL allows nothing but a zone after an IPv6 address, so "%" may precede the UDP port.
		host = strings.TrimSuffix(host, "%")
	}
	return target{host: host, udpPort: uint16(udpPort), port: uint16(port)}, nil
}

func (t target) isWildcard() bool {
	ip, err := netip.ParseAddr(t.host)
	return t.host == "" || err == nil && ip.Unmap().IsUnspecified()
}

// A resolver is a network that knows host names.
type resolver interface {
	Resolve(ctx context.Context, host string) ([]netip.Addr, error)
}

// Resolve returns the listeners that addr (see [Addr]) can mean, in the order in which
// [Device.Connect] tries them.
func (d *Device) Resolve(ctx context.Context, addr string) (_ []Addr, err error) {
	defer wrapCM(&err, "resolve", addr)
	t, err := parseTarget(addr)
	if err != nil {
		return nil, err
	}
	ips, err := d.resolve(ctx, t)
	var addrs []Addr
	for _, ip := range ips {
		addrs = append(addrs, Addr{Device: netip.AddrPortFrom(ip.Unmap(), cmp.Or(t.udpPort, packet.Port)), Port: t.port})
	}
	return addrs, err
}

// resolve returns the addresses that t's host stands for.
func (d *Device) resolve(ctx context.Context, t target) ([]netip.Addr, error) {
	if t.isWildcard() {
		return d.ownHost(), nil
	}
	if ip, err := netip.ParseAddr(t.host); err == nil {
		return []netip.Addr{ip.Unmap()}, nil
	}
	if r, ok := d.network.(resolver); ok {
		return r.Resolve(ctx, t.host)
	}
	if t.host == "localhost" {
		return d.ownHost(), nil
	}
	return nil, &net.DNSError{Err: "no such host", Name: t.host, IsNotFound: true}
}

// ownHost returns the addresses at which the device reaches a wildcard listener
// on its own host.
func (d *Device) ownHost() []netip.Addr {
	if ip := d.Addr().Addr(); !ip.IsUnspecified() {
		return []netip.Addr{ip}
	}
	var loopback, others []netip.Addr
	for _, entry := range d.GIDs() {
		if ip := entry.GID.Addr(); ip.IsLoopback() {
			loopback = append(loopback, ip)
		} else if ip.IsGlobalUnicast() {
			others = append(others, ip)
		}
	}
	if len(loopback) > 0 {
		return loopback
	}
	return others
}
