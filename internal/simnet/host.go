package simnet

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/sched"
	"github.com/goroce/roce/packet"
)

// Interface is the name of every host's one interface.
const Interface = "sim0"

var errDown = errors.New("host is down")

// A Host is a machine with one interface. It implements [link.Network].
type Host struct {
	net   *Network
	index int
	clock clock

	addrs   []netip.Addr // without zones
	sockets []*socket
	inbound wire
	streams int // handed out by NewRand
	down    bool

	watchTurn chan struct{} // holds a token while watchers are called or changed
	watchers  []*func()
}

// NewHost adds a host with the given addresses.
func (n *Network) NewHost(addrs ...netip.Addr) (*Host, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	h := &Host{net: n, index: len(n.hosts), watchTurn: make(chan struct{}, 1)}
	h.clock.Clock, h.clock.rand = sched.NewClock(), rand.New(n.stream(clockStream, h.index, 0))
	if err := h.claim(addrs); err != nil {
		return nil, err
	}
	h.inbound.rand = rand.New(n.stream(inboundStream, h.index, 0))
	n.hosts = append(n.hosts, h)
	return h, nil
}

// Owner returns the host that has an address, or nil.
func (n *Network) Owner(addr netip.Addr) *Host {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.owners[addr.WithZone("")]
}

// SetAddresses replaces the host's addresses, and returns once its watchers
// have been told.
func (h *Host) SetAddresses(addrs ...netip.Addr) error {
	h.net.mu.Lock()
	err := h.claim(addrs)
	h.net.mu.Unlock()
	if err == nil {
		h.withWatchers(func() {
			for _, changed := range h.watchers {
				(*changed)()
			}
		})
	}
	return err
}

func (h *Host) claim(addrs []netip.Addr) error {
	plain := make([]netip.Addr, len(addrs))
	for i, addr := range addrs {
		addr = addr.Unmap().WithZone("")
		if !addr.IsValid() || addr.IsUnspecified() || addr.IsMulticast() {
			return fmt.Errorf("%v is not a unicast address", addr)
		}
		if owner := h.net.owners[addr]; owner != nil && owner != h || slices.Contains(plain, addr) {
			return fmt.Errorf("%v: %w", addr, link.ErrAddrInUse)
		}
		plain[i] = addr
	}
	for _, addr := range h.addrs {
		delete(h.net.owners, addr)
	}
	for _, addr := range plain {
		h.net.owners[addr] = h
	}
	h.addrs = plain
	return nil
}

func (h *Host) has(addr netip.Addr) bool { return h.net.owners[addr.WithZone("")] == h }

// SetInbound sets the faults of the wire that everything sent to h shares.
func (h *Host) SetInbound(f Faults) {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	h.inbound.Faults = f
}

// NewRand returns the next of the host's random streams.
func (h *Host) NewRand() *rand.ChaCha8 {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	h.streams++
	return h.net.stream(hostStream, h.index, h.streams)
}

// Crash silences the host's sockets for good, and refuses new ones until
// Restart. Their owners still close them.
func (h *Host) Crash() {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	for _, s := range h.sockets {
		s.crashed = true
		s.drain()
	}
	h.sockets, h.down = nil, true
}

// Crashed reports whether the host is between Crash and Restart.
func (h *Host) Crashed() bool {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	return h.down
}

// Restart lets a crashed host open sockets again.
func (h *Host) Restart() {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	h.down = false
}

// Inject sends d from h exactly as it is, without computing its checksum (the ICRC), and from any
// source address.
func (h *Host) Inject(d packet.Datagram) {
	b := &link.Batch{
		Envelope: link.Envelope{Src: d.Src, Dst: d.Dst, TrafficClass: d.TrafficClass, HopLimit: d.HopLimit},
		Buf:      d.Payload,
	}
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	h.net.send(h, b, func(int) packet.Ident { return d.Ident })
}

// Addresses implements [link.Network].
func (h *Host) Addresses() ([]link.Address, error) {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	number := h.index + 1
	list := make([]link.Address, len(h.addrs))
	for i, addr := range h.addrs {
		list[i] = link.Address{
			IP: zoned(addr), Interface: Interface, Index: 1,
			MAC: [6]byte{0x02, 0, 0, byte(number >> 16), byte(number >> 8), byte(number)},
			MTU: h.mtuTo(nil),
		}
	}
	return list, nil
}

func zoned(addr netip.Addr) netip.Addr {
	if addr.IsLinkLocalUnicast() {
		return addr.WithZone(Interface)
	}
	return addr
}

// Watch implements [link.Network].
func (h *Host) Watch(changed func()) (stop func(), err error) {
	h.withWatchers(func() { h.watchers = append(h.watchers, &changed) })
	return func() {
		h.withWatchers(func() {
			h.watchers = slices.DeleteFunc(h.watchers, func(w *func()) bool { return w == &changed })
		})
	}, nil
}

// withWatchers runs f with exclusive use of the watchers. It uses a channel because a watcher may
// block, and waiting on a mutex would stop a synctest bubble's clock.
func (h *Host) withWatchers(f func()) {
	h.watchTurn <- struct{}{}
	defer func() { <-h.watchTurn }()
	f()
}

// Route implements [link.Network]. Like a default route, it reaches every
// address of a family that the host has, whether or not anybody is there.
func (h *Host) Route(from, dst netip.Addr) (src netip.Addr, mtu int, err error) {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	dst = dst.Unmap()
	switch {
	case !from.IsValid():
		from = h.sourceFor(dst)
	case !h.has(from):
		return netip.Addr{}, 0, fmt.Errorf("%v: %w", from, link.ErrNoSource)
	}
	if !from.IsValid() || from.BitLen() != dst.BitLen() {
		return netip.Addr{}, 0, fmt.Errorf("%v: %w", dst, link.ErrNoRoute)
	}
	return zoned(from), h.mtuTo(h.net.owners[dst.WithZone("")]), nil
}

// sourceFor returns the first address with the longest prefix in common with dst,
// in whole bytes.
func (h *Host) sourceFor(dst netip.Addr) netip.Addr {
	for bits := dst.BitLen(); bits >= 0; bits -= 8 {
		prefix := netip.PrefixFrom(dst, bits)
		if i := slices.IndexFunc(h.addrs, prefix.Contains); i >= 0 {
			return h.addrs[i]
		}
	}
	return netip.Addr{}
}

// mtuTo returns the MTU on the way to a host, or the MTU of h's default link if to is nil.
func (h *Host) mtuTo(to *Host) int {
	mtu := cmp.Or(h.net.faults(hop{h, to}).MTU, defaultMTU)
	if to != nil && to.inbound.MTU > 0 {
		return min(mtu, to.inbound.MTU)
	}
	return mtu
}
