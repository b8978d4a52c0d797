package transport

import (
	"errors"
	"fmt"
	"net/netip"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet"
)

const (
	maxQueues, maxDefaultQueues = 64, 8

	// A forwarded address, such as a load balancer's, leads all packets from one UDP port to the same server.
	// So the device dials such an address from further ports in turn, which it opens as they are needed.
	maxDiallingPorts = 32
)

// sockets holds a device's sockets, for each address family that it serves.
type sockets struct {
	addr   netip.AddrPort
	opts   link.Options
	v4, v6 *family
}

// A family is the sockets of one IP version.
type family struct {
	receiving []link.Socket // all at the device's port
	ports     []uint16      // from which its queues send; the first is the device's

	// sending has a socket for each of those ports, and then those for dialling. It is only added to.
	sending atomic.Pointer[[]sender]

	mu     sync.Mutex // guards what follows, and additions to sending
	dials  int
	closed bool
}

type sender struct {
	link.Socket
	port uint16
}

// addSender opens a socket at a free port.
func (f *family) addSender(network link.Network, opts link.Options) (sender, error) {
	socket, err := network.Listen(netip.AddrPortFrom(f.receiving[0].Info().Addr.Addr(), 0), opts)
	if err != nil {
		return sender{}, err
	}
	s := sender{socket, socket.Info().Addr.Port()}
	f.sending.Store(new(append(*f.sending.Load(), s)))
	return s, nil
}

// chooseSourcePort makes a route start at the next port for dialling, if its destination is known to be forwarded.
func (d *Device) chooseSourcePort(route *link.Envelope) {
	f, remote := d.sockets.forFamily(route.Src.Addr()), d.eng.Peers.Open(*route)
	defer remote.Release()
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.closed || !remote.Said().Forwarded {
		return
	}
	next := len(f.ports) + f.dials%maxDiallingPorts
	if next == len(*f.sending.Load()) {
		s, err := f.addSender(d.network, d.sockets.opts)
		if err != nil {
			return // the device's own port still reaches one of the servers
		}
		d.eng.StartReader(s.Receiver())
	}
	f.dials++
	route.Src = netip.AddrPortFrom(route.Src.Addr(), (*f.sending.Load())[next].port)
}

// listen opens a device's sockets. With 0 queues it chooses how many.
func listen(network link.Network, addr netip.AddrPort, opts link.Options, queues int) (s *sockets, err error) {
	if queues < 0 || queues > maxQueues {
		return nil, fmt.Errorf("the number of Queues is %d, outside 1 to %d", queues, maxQueues)
	}
	// A port that is free on IPv4 may be taken on IPv6, so choosing a free one can take several
	// tries.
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
	if err != nil {
		return nil, err
	}
	if queues == 0 && s.info().Batched {
		// A busy reader keeps a processor to itself, so half of them are left to the program.
		queues = min(runtime.GOMAXPROCS(0)/2, maxDefaultQueues)
	}
	for _, f := range s.families() {
		if err := f.grow(network, opts, queues); err != nil {
			return nil, errors.Join(err, s.close())
		}
	}
	return s, nil
}

func listenOnce(network link.Network, addr netip.AddrPort, opts link.Options) (*sockets, error) {
	s, port := &sockets{opts: opts}, addr.Port()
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
		}
		s.addr = socket.Info().Addr
		port = s.addr.Port()
		f := &family{receiving: []link.Socket{socket}, ports: []uint16{port}}
		f.sending.Store(&[]sender{{socket, port}})
		if ip.Is4() {
			s.v4 = f
		} else {
			s.v6 = f
		}
	}
	if !s.addr.IsValid() {
		return nil, missing
	}
	return s, nil
}

// grow adds sockets until f has so many queues. On a system where sockets cannot share a port, the
// added queues only send.
func (f *family) grow(network link.Network, opts link.Options, queues int) error {
	for len(f.ports) < queues {
		s, err := f.addSender(network, opts)
		if err != nil {
			return err
		}
		f.ports = append(f.ports, s.port)
		if sharer, ok := f.receiving[0].(link.Sharer); ok {
			receiver, err := sharer.Share(opts)
			if err != nil {
				return err
			}
			f.receiving = append(f.receiving, receiver)
		}
	}
	return nil
}

// forFamily returns the sockets for addresses like ip, or nil.
func (s *sockets) forFamily(ip netip.Addr) *family {
	if ip.Is4() {
		return s.v4
	}
	return s.v6
}

func (s *sockets) families() []*family {
	return slices.DeleteFunc([]*family{s.v4, s.v6}, func(f *family) bool { return f == nil })
}

func (s *sockets) receiving() (all []link.Socket) {
	for _, f := range s.families() {
		all = append(all, f.receiving...)
	}
	return all
}

func (s *sockets) queues() int { return len(s.families()[0].ports) }

// info returns the offloads that all the sockets have, and the totals of their drops.
func (s *sockets) info() link.Info {
	all := s.receiving()
	info := all[0].Info()
	for _, socket := range all[1:] {
		other := socket.Info()
		info.GSO, info.GRO = info.GSO && other.GSO, info.GRO && other.GRO
		info.Overflows += other.Overflows
	}
	info.QueueDrops = 0
	for _, f := range s.families() {
		for _, socket := range *f.sending.Load() {
			info.QueueDrops += socket.Info().QueueDrops
		}
	}
	return info
}

func (s *sockets) close() (err error) {
	for _, f := range s.families() {
		f.mu.Lock()
		f.closed = true
		f.mu.Unlock()
		for _, socket := range f.receiving[1:] {
			err = errors.Join(err, socket.Close())
		}
		for _, socket := range *f.sending.Load() {
			err = errors.Join(err, socket.Close())
		}
	}
	return err
}

func (s *sockets) SourcePorts(local netip.Addr) []uint16 { return s.forFamily(local).ports }

func (s *sockets) Socket(local netip.AddrPort) link.Socket {
	f := s.forFamily(local.Addr())
	for _, s := range *f.sending.Load() {
		if s.port == local.Port() {
			return s.Socket
		}
	}
	return f.receiving[0]
}
