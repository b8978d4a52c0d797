package transport

import (
	"cmp"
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

// addresses keeps a device's GID table, which lists its IP addresses, in step with the host.
type addresses struct {
	network  link.Network
	sockets  *sockets
	bound    netip.Addr // invalid on a wildcard device
	table    *gid.Table
	overhead int // bytes that encryption adds to a packet

	linkMTU  atomic.Int64 // the largest among the entries
	loopback atomic.Bool  // 127.0.0.0/8 is served; hosts list only one address of it

	mu      sync.Mutex
	filled  bool
	entries map[gid.Entry]slot
	pending change // what has changed since the last refresh
}

type slot struct {
	index int
	addr  link.Address
}

// A change is what the device must act on after a refresh.
type change struct {
	gone   []netip.Addr
	events []qp.EventType
}

func newAddresses(network link.Network, s *sockets, overhead int) *addresses {
	a := &addresses{network: network, sockets: s, overhead: overhead, table: gid.NewTable(0), entries: make(map[gid.Entry]slot)}
	if ip := s.addr.Addr(); !ip.IsUnspecified() {
		a.bound = ip
	}
	return a
}

// has reports whether ip is one of the device's. It takes no lock.
func (a *addresses) has(ip netip.Addr) bool {
	_, ok := a.table.Find(gid.FromAddr(ip), gid.RoCEv2, 0)
	return ok || ip.Is4() && ip.IsLoopback() && a.loopback.Load()
}

// route is [engine.Wire.Route].
func (a *addresses) route(from, dst netip.Addr) (src netip.Addr, linkMTU int, err error) {
	switch {
	case a.sockets.forFamily(dst) == nil || from.IsValid() && from.Is4() != dst.Is4():
		return src, 0, fmt.Errorf("the device is at %v, of the other IP version", cmp.Or(from, a.sockets.addr.Addr()))
	case a.bound.IsValid() && from.IsValid() && from.WithZone("") != a.bound.WithZone(""):
		return src, 0, fmt.Errorf("%v is not the device's address, %v", from, a.bound)
	}
	if src, linkMTU, err = a.network.Route(cmp.Or(a.bound, a.zoned(from)), dst); err != nil {
		return src, 0, err
	}
	if !a.has(src) {
		// The notice of a new address may still be on its way.
		if err = a.update(); err == nil && !a.has(src) {
			err = fmt.Errorf("%v: %w", src, link.ErrNoSource)
		}
	}
	// A peer on this host is reached by loopback, whose MTU may be larger than the one that the
	// peer was told, so the port's MTU bounds the result.
	return src, min(linkMTU, int(a.linkMTU.Load())), err
}

// zoned adds the zone to a link-local address of the device, since neither a GID nor a packet's
// header has one. It returns any other address as it is.
func (a *addresses) zoned(ip netip.Addr) netip.Addr {
	if !ip.IsLinkLocalUnicast() || ip.Zone() != "" {
		return ip
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if index, ok := a.table.Find(gid.FromAddr(ip), gid.RoCEv2, 0); ok {
		entry, _ := a.table.Query(index) // cannot fail while the lock is held
		return a.entries[entry].addr.IP
	}
	return ip
}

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
	wasActive := len(a.entries) > 0
	gone, added := a.removeStale(current), a.addNew(current)
	a.updatePort()
	if a.filled && (added || len(gone) > 0) {
		a.pending.gone = append(a.pending.gone, slices.DeleteFunc(gone, a.has)...)
		a.pending.events = append(a.pending.events, qp.EventGIDChange)
		if active := len(a.entries) > 0; active && !wasActive {
			a.pending.events = append(a.pending.events, qp.EventPortActive)
		} else if wasActive && !active {
			a.pending.events = append(a.pending.events, qp.EventPortError)
		}
	}
	a.filled = true
	return nil
}

// list returns the host's addresses that the device serves.
func (a *addresses) list() ([]link.Address, error) {
	all, err := a.network.Addresses()
	if !a.bound.IsValid() {
		return slices.DeleteFunc(all, func(addr link.Address) bool { return a.sockets.forFamily(addr.IP) == nil }), err
	}
	for _, addr := range all {
		if addr.IP == a.bound || addr.IP.Is4() && addr.IP.IsLoopback() && a.bound.Is4() && a.bound.IsLoopback() {
			addr.IP = a.bound
			return []link.Address{addr}, nil
		}
	}
	return nil, err
}

func entryFor(addr link.Address) gid.Entry {
	return gid.Entry{GID: gid.FromAddr(addr.IP), Type: gid.RoCEv2, Interface: addr.Index, VLAN: addr.VLAN, MAC: addr.MAC}
}

func (a *addresses) removeStale(current []link.Address) (gone []netip.Addr) {
	keep := make(map[gid.Entry]bool, len(current))
	for _, addr := range current {
		keep[entryFor(addr)] = true
	}
	for entry, s := range a.entries {
		if !keep[entry] && a.table.Delete(s.index) == nil {
			delete(a.entries, entry)
			gone = append(gone, s.addr.IP)
		}
	}
	return gone
}

// addNew adds the addresses in current that the table has room for. The rest are not served.
func (a *addresses) addNew(current []link.Address) (added bool) {
	for _, addr := range current {
		entry := entryFor(addr)
		if s, ok := a.entries[entry]; ok {
			a.entries[entry] = slot{s.index, addr}
		} else if index, err := a.table.Add(entry); err == nil {
			a.entries[entry], added = slot{index, addr}, true
		}
	}
	return added
}

func (a *addresses) updatePort() {
	linkMTU, pathMTU, loopback, state := 0, 0, false, gid.PortDown
	for _, s := range a.entries {
		linkMTU, pathMTU = max(linkMTU, s.addr.MTU), max(pathMTU, path.LargestMTU(s.addr.IP, s.addr.MTU-a.overhead))
		loopback, state = loopback || s.addr.IP.Is4() && s.addr.IP.IsLoopback(), gid.PortActive
	}
	a.linkMTU.Store(int64(linkMTU))
	a.loopback.Store(loopback)
	a.table.SetPort(pathMTU, state)
}
