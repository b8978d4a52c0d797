package transport

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/goroce/roce/gid"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/qp"
)

// addresses keeps a device's IP addresses in step with the host, and the GID table that lists them
// as far as it has room. With its sockets, it is the device as the engine sees it: an engine.Sockets.
type addresses struct {
	network link.Network
	*sockets
	bound    netip.Addr // invalid on a wildcard device
	table    *gid.Table
	overhead int // bytes that encryption adds to a packet

	served atomic.Pointer[served]

	mu      sync.Mutex
	pending change // what has changed since the last refresh
}

// served is the addresses of a device at one time. It never changes.
type served struct {
	zoned    map[netip.Addr]netip.Addr // by their form without a zone
	loopback bool                      // all of 127.0.0.0/8, of which hosts list only one address
	linkMTU  int                       // the largest
}

// A change is what the device must act on after a refresh.
type change struct {
	gone   []netip.Addr
	events []qp.EventType
}

func newAddresses(network link.Network, s *sockets, overhead int) *addresses {
	a := &addresses{network: network, sockets: s, overhead: overhead, table: gid.NewTable(0)}
	a.served.Store(new(served))
	if ip := s.addr.Addr(); !ip.IsUnspecified() {
		a.bound = ip
	}
	return a
}

// Has reports whether ip is one of the device's. It takes no lock.
func (a *addresses) Has(ip netip.Addr) bool {
	s := a.served.Load()
	return s.loopback && ip.Is4() && ip.IsLoopback() || s.zoned[ip.WithZone("")].IsValid()
}

// Addr returns the device's address, and the largest path MTU of its port.
func (a *addresses) Addr() (netip.AddrPort, int) { return a.addr, a.table.Port().MTU }

// Route is [link.Network.Route], kept to the device's own addresses.
func (a *addresses) Route(from, dst netip.Addr) (src netip.Addr, linkMTU int, err error) {
	switch {
	case a.forFamily(dst) == nil || from.IsValid() && from.Is4() != dst.Is4():
		return src, 0, fmt.Errorf("the device is at %v, of the other IP version", cmp.Or(from, a.addr.Addr()))
	case a.bound.IsValid() && from.IsValid() && from.WithZone("") != a.bound.WithZone(""):
		return src, 0, fmt.Errorf("%v is not the device's address, %v", from, a.bound)
	}
	if src, linkMTU, err = a.network.Route(cmp.Or(a.bound, a.zoned(from)), dst); err != nil {
		return src, 0, err
	}
	if !a.Has(src) {
		// The notice of a new address may still be on its way.
		if err = a.update(); err == nil && !a.Has(src) {
			err = fmt.Errorf("%v: %w", src, link.ErrNoSource)
		}
	}
	// A peer on this host is reached by loopback, whose MTU may be larger than the one that the
	// peer was told, so the port's MTU bounds the result.
	return src, min(linkMTU, a.served.Load().linkMTU), err
}

// zoned adds the zone to a link-local address of the device, since neither a GID nor a packet's
// header has one. It returns any other address as it is.
func (a *addresses) zoned(ip netip.Addr) netip.Addr { return cmp.Or(a.served.Load().zoned[ip], ip) }

// refresh updates the table, and returns what has changed since the last call.
func (a *addresses) refresh() (change, error) {
	err := a.update()
	a.mu.Lock()
	defer a.mu.Unlock()
	c := a.pending
	a.pending = change{}
	return c, err
}

func (a *addresses) update() error {
	a.mu.Lock()
	defer a.mu.Unlock()
	current, err := a.list()
	if err != nil {
		return err
	}
	before, changed := a.served.Load().zoned, a.fillTable(current)
	a.serve(current)
	for _, ip := range before {
		if !a.Has(ip) {
			a.pending.gone = append(a.pending.gone, ip)
		}
	}
	if changed && before != nil { // the first listing is no news
		a.pending.events = append(a.pending.events, qp.EventGIDChange)
		if len(before) == 0 {
			a.pending.events = append(a.pending.events, qp.EventPortActive)
		} else if len(current) == 0 {
			a.pending.events = append(a.pending.events, qp.EventPortError)
		}
	}
	return nil
}

// list returns the host's addresses that the device serves.
func (a *addresses) list() ([]link.Address, error) {
	all, err := a.network.Addresses()
	if !a.bound.IsValid() {
		return slices.DeleteFunc(all, func(addr link.Address) bool { return a.forFamily(addr.IP) == nil }), err
	}
	for _, addr := range all {
		if addr.IP == a.bound || addr.IP.Is4() && addr.IP.IsLoopback() && a.bound.Is4() && a.bound.IsLoopback() {
			addr.IP = a.bound
			return []link.Address{addr}, nil
		}
	}
	return nil, err
}

// fillTable makes the GID table list current, as far as it has room. An entry that stays keeps its index.
func (a *addresses) fillTable(current []link.Address) (changed bool) {
	entries, missing := make([]gid.Entry, len(current)), make(map[gid.Entry]bool, len(current))
	for i, addr := range current {
		entries[i] = gid.Entry{GID: gid.FromAddr(addr.IP), Type: gid.RoCEv2, Interface: addr.Index, VLAN: addr.VLAN, MAC: addr.MAC}
		missing[entries[i]] = true
	}
	for index, entry := range a.table.All() {
		changed = !missing[entry] && a.table.Delete(index) == nil || changed
		delete(missing, entry)
	}
	for _, entry := range slices.DeleteFunc(entries, func(e gid.Entry) bool { return !missing[e] }) {
		_, err := a.table.Add(entry)
		if changed = changed || err == nil; errors.Is(err, gid.ErrFull) {
			break
		}
	}
	return changed
}

// serve makes current the device's addresses, and has the port describe them.
func (a *addresses) serve(current []link.Address) {
	s, pathMTU, state := &served{zoned: make(map[netip.Addr]netip.Addr, len(current))}, 0, gid.PortDown
	for _, addr := range slices.Backward(current) { // so that the first interface with an address has it
		s.zoned[addr.IP.WithZone("")], s.loopback = addr.IP, s.loopback || addr.IP.Is4() && addr.IP.IsLoopback()
		s.linkMTU, pathMTU, state = max(s.linkMTU, addr.MTU), max(pathMTU, path.LargestMTU(addr.IP, addr.MTU-a.overhead)), gid.PortActive
	}
	a.served.Store(s)
	a.table.SetPort(pathMTU, state)
}
