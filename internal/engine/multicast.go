package engine

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
)

// A group is a multicast group that the device has joined.
type group struct {
	local   netip.Addr
	members []*Slot // replaced, never changed, so that delivery needs no lock
}

// Join adds s to a multicast group. The first member's local address picks the
// interface. Joining twice is joining once.
func (s *Slot) Join(addr, local netip.Addr) error {
	e := s.Engine
	e.groupsMu.Lock()
	defer e.groupsMu.Unlock()
	g := e.group(addr)
	if slices.Contains(g.members, s) {
		return nil
	}
	if len(g.members) == 0 {
		receiver, err := e.Sockets.Socket(netip.AddrPortFrom(local, 0)).Join(addr, local)
		if err != nil {
			return err
		}
		if receiver != nil {
			e.StartReader(receiver)
		}
		g.local = local
	}
	g.members = append(slices.Clone(g.members), s)
	e.groups.put(addr.WithZone(""), &g)
	return nil
}

// Leave takes s out of a multicast group.
func (s *Slot) Leave(addr netip.Addr) error {
	e := s.Engine
	e.groupsMu.Lock()
	defer e.groupsMu.Unlock()
	switch g := e.group(addr); {
	case !slices.Contains(g.members, s):
		return fmt.Errorf("not attached to %v", addr)
	case len(g.members) == 1:
		e.groups.remove(addr.WithZone(""))
		return e.Sockets.Socket(netip.AddrPortFrom(g.local, 0)).Leave(addr, g.local)
	default:
		g.members = slices.DeleteFunc(slices.Clone(g.members), func(other *Slot) bool { return other == s })
		e.groups.put(addr.WithZone(""), &g)
		return nil
	}
}

// leaveAll takes s out of every group.
func (s *Slot) leaveAll() {
	for addr, g := range s.Engine.groups.all() {
		if slices.Contains(g.members, s) {
			_ = s.Leave(addr) // s is out even if the socket objects
		}
	}
}

func (e *Engine) group(addr netip.Addr) group {
	return *cmp.Or(e.groups.get(addr.WithZone("")), &group{})
}
