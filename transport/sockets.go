package transport

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet"
)

// sockets are a device's, one for each address family that it serves.
type sockets struct {
	addr   netip.AddrPort
	v4, v6 link.Socket
}

func listen(network link.Network, addr netip.AddrPort, opts link.Options) (s *sockets, err error) {
	// A free IPv4 port may be taken on IPv6.
	const tries = 16
	for range tries {
		s, err = listenOnce(network, addr, opts)
		if addr.Port() != 0 || !errors.Is(err, link.ErrAddrInUse) {
			break
		}
	}
	if errors.Is(err, link.ErrAddrInUse) {
		holder := "another program"
		if addr.Port() == packet.Port {
			holder = "the kernel's rdma_rxe module or another device"
		}
		err = fmt.Errorf("UDP port %d is taken, perhaps by %s; choose another, or :0 for a free one: %w", addr.Port(), holder, err)
	}
	return s, err
}

func listenOnce(network link.Network, addr netip.AddrPort, opts link.Options) (*sockets, error) {
	s, port := new(sockets), addr.Port()
	ips := []netip.Addr{addr.Addr()}
	if addr.Addr() == netip.IPv6Unspecified() {
		ips = []netip.Addr{netip.IPv4Unspecified(), addr.Addr()}
	}
	var missing error // a host may lack one of the two families
	for _, ip := range ips {
		socket, err := network.Listen(netip.AddrPortFrom(ip, port), opts)
		switch {
		case errors.Is(err, link.ErrAddrInUse):
			return nil, errors.Join(err, s.close())
		case err != nil:
			missing = err
			continue
		case ip.Is4():
			s.v4 = socket
		default:
			s.v6 = socket
		}
		s.addr = socket.Info().Addr
		port = s.addr.Port()
	}
	if !s.addr.IsValid() {
		return nil, missing
	}
	return s, nil
}

// forFamily returns the socket for addresses like ip, or nil.
func (s *sockets) forFamily(ip netip.Addr) link.Socket {
	if ip.Is4() {
		return s.v4
	}
	return s.v6
}

func (s *sockets) all() (all []link.Socket) {
	for _, socket := range []link.Socket{s.v4, s.v6} {
		if socket != nil {
			all = append(all, socket)
		}
	}
	return all
}

// info returns what all the sockets have, and their overflows together.
func (s *sockets) info() link.Info {
	all := s.all()
	info := all[0].Info()
	for _, socket := range all[1:] {
		other := socket.Info()
		info.GSO, info.GRO = info.GSO && other.GSO, info.GRO && other.GRO
		info.Overflows += other.Overflows
	}
	return info
}

func (s *sockets) close() (err error) {
	for _, socket := range s.all() {
		err = errors.Join(err, socket.Close())
	}
	return err
}

// engineSockets is a device as its engine sees it: an engine.Sockets.
type engineSockets struct {
	sockets   *sockets
	addresses *addresses
}

func (s engineSockets) Addr() (netip.AddrPort, int) {
	return s.sockets.addr, s.addresses.table.Port().MTU
}

func (s engineSockets) Has(addr netip.Addr) bool { return s.addresses.has(addr) }

func (s engineSockets) Route(from, dst netip.Addr) (netip.Addr, int, error) {
	return s.addresses.route(from, dst)
}

func (s engineSockets) Socket(local netip.Addr) link.Socket { return s.sockets.forFamily(local) }
