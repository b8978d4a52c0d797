//go:build linux && (amd64 || arm64)

package rdmacm

import (
	"cmp"
	"errors"
	"math/rand/v2"
	"net/netip"
	"slices"
	"syscall"

	"go.uber.org/zap"

	"github.com/goroce/roce/cmd/internal/exec/abi"
	"github.com/goroce/roce/cmd/internal/exec/child"
	"github.com/goroce/roce/cmd/internal/exec/status"
	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet"
)

// This file handles an ID's addresses, port and route.

type service struct {
	space abi.PortSpace
	port  uint16
}

// An ID that names no port gets one from this range, which is Linux's default.
const firstEphemeral, ephemeralPorts = 32768, 28232

const hopLimit = 64

func (i *id) bindIP(_ *request, in *abi.BindIP) error { return i.bind(in.Addr.AddrPort()) }

// isAlias reports whether ip stands for a device although it is not the device's address. The addresses
// 127.0.0.1 and ::1 always do, because programs use them wherever the device is. A device on loopback also
// answers to the machine's other addresses, since some libraries, such as libfabric, ignore loopback.
func (p *Port) isAlias(ip netip.Addr) bool {
	if ip.IsLoopback() || !p.Addr.IsLoopback() {
		return ip == localhost || ip == netip.IPv6Loopback()
	}
	addrs, _ := p.Engine.Network.Addresses() // on failure, the address is taken for no alias
	return slices.ContainsFunc(addrs, func(a link.Address) bool { return a.IP.WithZone("") == ip })
}

// portAt returns the device that has an address, or else the first for which that is an alias, or nil.
func (d *Device) portAt(ip netip.Addr) *Port {
	present := d.present()
	for _, matches := range []func(*Port, netip.Addr) bool{(*Port).has, (*Port).isAlias} {
		if n := slices.IndexFunc(present, func(p *Port) bool { return matches(p, ip) }); n >= 0 {
			return present[n]
		}
	}
	return nil
}

var localhost = netip.AddrFrom4([4]byte{127, 0, 0, 1})

func (i *id) bind(addr netip.AddrPort) error {
	ip := addr.Addr().Unmap()
	at := i.portAt(ip)
	switch err := i.expect(idle); {
	case err != nil:
		return err
	case !ip.IsValid():
		return child.Refuse(syscall.EAFNOSUPPORT, "the address is neither IPv4 nor IPv6")
	case !ip.IsUnspecified() && at == nil:
		return child.Refuse(syscall.ENODEV, "no device of the host is at %v; give roce exec --bind %[1]v", ip)
	}
	s := service{i.space, addr.Port()}
	if s.port == 0 {
		s.port = i.freePort()
	}
	if s.port == 0 {
		return child.Refuse(syscall.EADDRNOTAVAIL, "every port is taken")
	}
	if err := i.checkPort(s, addr.Addr(), i.reuseAddr); err != nil {
		return err
	}
	i.bound[s] = append(i.bound[s], i)
	i.src, i.hasPort, i.state = netip.AddrPortFrom(addr.Addr(), s.port), true, bound
	// As on Linux, a wildcard ties an ID to no device. Nor does a loopback address while the device is elsewhere,
	// because libfabric would give that address to its peers.
	if at != nil && (!ip.IsLoopback() || at.Addr.IsLoopback()) {
		i.port = at
	}
	return nil
}

// checkPort returns the error that Linux gives if i cannot have a port at ip beside the IDs that have it.
func (i *id) checkPort(s service, ip netip.Addr, reuses bool) error {
	isAny := func(ip netip.Addr) bool { return ip.IsUnspecified() || ip.IsLoopback() }
	for _, other := range i.bound[s] {
		switch theirs := other.src.Addr(); {
		case other == i || reuses && other.reuseAddr && other.state != listening:
		case ip.Is4() != theirs.Is4() && i.keepsToFamily(ip) && other.keepsToFamily(theirs):
		case ip != theirs && i.isDevice(ip) && i.isDevice(theirs): // loopback stands for a real network here
		case isAny(ip) || isAny(theirs):
			return child.Refuse(syscall.EADDRNOTAVAIL, "port %d is taken at %v", s.port, theirs)
		case ip.Unmap() == theirs.Unmap():
			return child.Refuse(syscall.EADDRINUSE, "port %d is taken at %v", s.port, theirs)
		}
	}
	return nil
}

func (d *Device) isDevice(ip netip.Addr) bool {
	return slices.ContainsFunc(d.ports, func(p *Port) bool { return p.has(ip) })
}

// keepsToFamily reports whether i, at ip, leaves its port free for the other IP version.
func (i *id) keepsToFamily(ip netip.Addr) bool { return *cmp.Or(i.oneFamily, new(ip.Is4())) }

func (i *id) freePort() uint16 {
	start := rand.Uint64() % ephemeralPorts
	for n := range uint64(ephemeralPorts) {
		if port := uint16(firstEphemeral + (start+n)%ephemeralPorts); i.bound[service{i.space, port}] == nil {
			return port
		}
	}
	return 0
}

func (i *id) unbind() {
	if s := (service{i.space, i.src.Port()}); i.hasPort {
		if i.bound[s] = slices.DeleteFunc(i.bound[s], func(other *id) bool { return other == i }); len(i.bound[s]) == 0 {
			delete(i.bound, s)
		}
	}
}

// bindIfIdle binds an ID that the program has not bound. It uses src if that is valid, and otherwise a
// wildcard.
func (i *id) bindIfIdle(src netip.AddrPort) error {
	if i.state != idle {
		return i.expect(bound)
	}
	if !src.IsValid() {
		src = netip.AddrPortFrom(netip.IPv4Unspecified(), 0)
	}
	return i.bind(src)
}

func (i *id) resolveAddr(_ *request, in *abi.ResolveIP) error {
	dst := in.Dst.AddrPort()
	switch {
	case !dst.IsValid():
		return child.Invalid("the destination is neither IPv4 nor IPv6")
	case i.unread > 0:
		return child.Invalid("the result of the last attempt is still unread")
	}
	if err := i.bindIfIdle(in.Src.AddrPort()); err != nil {
		return err
	}
	port, route, err := i.findRoute(dst)
	if err != nil {
		i.log.Warn("rdma_resolve_addr has failed", zap.String("why", err.Error()))
		i.raise(abi.AddrError, -int32(syscall.ENETUNREACH), nil)
		return nil
	}
	if i.port == nil {
		i.src = netip.AddrPortFrom(port.Addr, i.src.Port())
	}
	i.port, i.route, i.dst, i.state = port, route, dst, addrResolved
	i.raise(abi.AddrResolved, 0, nil)
	return nil
}

// findRoute chooses a device unless i is tied to one: that which has the destination, or else the first that reaches it.
func (i *id) findRoute(dst netip.AddrPort) (_ *Port, route engine.Route, err error) {
	candidates := i.present()
	if own := slices.IndexFunc(candidates, func(p *Port) bool { return p.has(dst.Addr()) }); i.port != nil {
		candidates = []*Port{i.port}
	} else if own >= 0 {
		candidates = candidates[own:][:1]
	}
	err = errors.New("no port is active")
	for _, p := range candidates {
		if p.State() == status.Active {
			if route, err = p.Engine.Route(p.Addr, i.deviceFor(p, dst)); err == nil {
				return p, route, nil
			}
		}
	}
	return nil, route, err
}

// deviceFor returns the address of the device that a destination refers to, seen from p. An alias of p may also
// be the true address, or an alias, of another host's device. An alias therefore means p itself only if an ID
// here listens at the port, or if p could not reach another device on loopback. Where the other is of
// our job, whose hosts may all listen at one port, the ID must be bound to that very alias.
func (i *id) deviceFor(p *Port, dst netip.AddrPort) netip.AddrPort {
	own, _ := p.Engine.Sockets.Addr()
	ip, src := dst.Addr().Unmap(), i.src.Addr().Unmap()
	isAtAlias := func(other *id) bool { return other.state == listening && other.src.Addr().Unmap() == ip }
	switch {
	case ip.IsUnspecified() || p.has(ip):
		return own
	case i.isDevice(ip) || !p.isAlias(ip):
	case p.Addr.IsLoopback() && i.isInJob(ip) && !slices.ContainsFunc(i.bound[service{i.space, dst.Port()}], isAtAlias):
	case i.listeners[service{i.space, dst.Port()}] != nil || !p.Addr.IsLoopback() || !p.Addr.Is4():
		return own
	case ip == src || !ip.Is4(): // the peer's program has taken an alias for its address too
		ip = localhost
	}
	return netip.AddrPortFrom(ip, packet.Port)
}

func (i *id) resolveRoute(*request, *abi.Order) error {
	if err := i.expect(addrResolved); err != nil {
		return err
	}
	i.state = routeResolved
	i.raise(abi.RouteResolved, 0, nil)
	return nil
}

func (i *id) queryRoute(r *request, in *abi.Question) error {
	// Without a device index, librdmacm finds the device by its GUID.
	route := abi.Route{Src: abi.SockaddrOf(i.src), Dst: abi.SockaddrOf(i.dst), Device: ^uint32(0)}
	if i.port != nil {
		route.NodeGUID, route.Port = i.port.GUID, portNumber
		route.Path.SGID, route.Path.DGID, route.Path.PKey = i.port.Addr.As16(), i.route.Dst.Addr().As16(), packet.DefaultPKey
	}
	if i.state >= routeResolved {
		const exactly, tenGigabit = 2, 3
		p := &route.Path
		route.Paths, p.Paths, p.Reversible, p.HopLimit, p.TrafficClass = 1, 1, 1, hopLimit, i.trafficClass
		p.MTU, p.Rate, p.Life = uint32(abi.MTUOf(i.route.MTU)), tenGigabit, uint8(i.timeout()-min(i.timeout(), 1))
		p.MTUSelector, p.RateSelector, p.LifeSelector = exactly, exactly, exactly
	}
	return r.respond(in.Response, abi.Bytes(&route))
}

// vector returns the address vector for a device or a group.
func (i *id) vector(to netip.AddrPort) abi.AddressVector {
	v := abi.AddressVector{IsGlobal: 1, Port: portNumber}
	v.DGID, v.SGIDIndex, v.HopLimit, v.TrafficClass = to.Addr().As16(), 1, hopLimit, i.trafficClass&^link.ECNMask
	if to.Port() != packet.Port {
		v.DLID, v.PathBits = to.Port(), abi.LIDIsPort
	}
	return v
}
