//go:build linux && (amd64 || arm64)

package rdmacm

import (
	"cmp"
	"net/netip"
	"slices"
	"syscall"

	"go.uber.org/zap"

	"github.com/goroce/roce/cmd/internal/exec/abi"
	"github.com/goroce/roce/cmd/internal/exec/child"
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

// isAlias reports whether ip stands for the device although it is not the device's address. The addresses
// 127.0.0.1 and ::1 always do, because programs use them wherever the device is. A device on loopback also
// answers to the host's other addresses, since some libraries, such as libfabric, ignore loopback.
func (d *Device) isAlias(ip netip.Addr) bool {
	if ip.IsLoopback() || !d.addr.IsLoopback() {
		return ip == localhost || ip == netip.IPv6Loopback()
	}
	addrs, _ := d.eng.Network.Addresses() // on failure, the address is taken for no alias
	return slices.ContainsFunc(addrs, func(a link.Address) bool { return a.IP.WithZone("") == ip })
}

var localhost = netip.AddrFrom4([4]byte{127, 0, 0, 1})

func (i *id) bind(addr netip.AddrPort) error {
	ip := addr.Addr().Unmap()
	switch err := i.expect(idle); {
	case err != nil:
		return err
	case !ip.IsValid():
		return child.Refuse(syscall.EAFNOSUPPORT, "the address is neither IPv4 nor IPv6")
	case !ip.IsUnspecified() && ip != i.addr.WithZone("") && !i.isAlias(ip):
		return child.Refuse(syscall.ENODEV, "the device is at %v, not %v; give roce exec --bind %[2]v", i.addr, ip)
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
	return nil
}

// checkPort returns the error that Linux gives if i cannot have a port at ip beside the IDs that have it.
func (i *id) checkPort(s service, ip netip.Addr, reuses bool) error {
	isAny := func(ip netip.Addr) bool { return ip.IsUnspecified() || ip.IsLoopback() }
	for _, other := range i.bound[s] {
		switch theirs := other.src.Addr(); {
		case other == i || reuses && other.reuseAddr && other.state != listening:
		case ip.Is4() != theirs.Is4() && i.keepsToFamily(ip) && other.keepsToFamily(theirs):
		case isAny(ip) || isAny(theirs):
			return child.Refuse(syscall.EADDRNOTAVAIL, "port %d is taken at %v", s.port, theirs)
		case ip.Unmap() == theirs.Unmap():
			return child.Refuse(syscall.EADDRINUSE, "port %d is taken at %v", s.port, theirs)
		}
	}
	return nil
}

// keepsToFamily reports whether i, at ip, leaves its port free for the other IP version.
func (i *id) keepsToFamily(ip netip.Addr) bool { return *cmp.Or(i.oneFamily, new(ip.Is4())) }

func (i *id) freePort() uint16 {
	start := i.eng.Random() % ephemeralPorts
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
	route, err := i.eng.Route(i.addr, i.deviceFor(dst))
	if err != nil {
		i.eng.Log.Warn("rdma_resolve_addr has failed", zap.String("why", err.Error()))
		i.raise(abi.AddrError, -int32(syscall.ENETUNREACH), nil)
		return nil
	}
	i.route, i.dst, i.state = route, dst, addrResolved
	i.src = netip.AddrPortFrom(i.addr, i.src.Port())
	i.raise(abi.AddrResolved, 0, nil)
	return nil
}

// deviceFor returns the address of the device that a destination refers to. An alias of our device may also
// be the true address, or an alias, of another roce exec on this host. An alias therefore means our own
// device only if an ID here listens at the port, or if our device could not reach another one on loopback.
func (i *id) deviceFor(dst netip.AddrPort) netip.AddrPort {
	own, _ := i.eng.Sockets.Addr()
	ip, src := dst.Addr().Unmap(), i.src.Addr().Unmap()
	switch {
	case ip.IsUnspecified() || ip == i.addr.WithZone(""):
		return own
	case !i.isAlias(ip):
	case i.listeners[service{i.space, dst.Port()}] != nil || !i.addr.IsLoopback() || !i.addr.Is4():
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

// hasDevice reports whether i is tied to the device. As on Linux, an ID that is bound to a wildcard is not.
// Nor is an ID at a loopback address while the device is elsewhere, because libfabric would give that address
// to its peers.
func (i *id) hasDevice() bool {
	ip := i.src.Addr().Unmap()
	return ip.IsValid() && !ip.IsUnspecified() && (!ip.IsLoopback() || i.addr.IsLoopback())
}

func (i *id) queryRoute(r *request, in *abi.Question) error {
	// Give no device index. librdmacm has none for this device either, and so finds the device by its GUID.
	route := abi.Route{Src: abi.SockaddrOf(i.src), Dst: abi.SockaddrOf(i.dst), Device: ^uint32(0)}
	if i.hasDevice() {
		route.NodeGUID, route.Port = i.guid, port
		route.Path.SGID, route.Path.DGID, route.Path.PKey = i.addr.As16(), i.route.Dst.Addr().As16(), packet.DefaultPKey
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
	v := abi.AddressVector{IsGlobal: 1, Port: port}
	v.DGID, v.SGIDIndex, v.HopLimit, v.TrafficClass = to.Addr().As16(), 1, hopLimit, i.trafficClass&^link.ECNMask
	if to.Port() != packet.Port {
		v.DLID, v.PathBits = to.Port(), abi.LIDIsPort
	}
	return v
}
