package engine

import (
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
	e.setGroup(addr, g)
	return nil
}

// Leave takes s out of a multicast group.
func (s *Slot) Leave(addr netip.Addr) error {
	e := s.Engine
	e.groupsMu.Lock()
	defer e.groupsMu.Unlock()
	g := e.group(addr)
	i := slices.Index(g.members, s)
	if i < 0 {
		return fmt.Errorf("not attached to %v", addr)
	}
	g.members = slices.Delete(slices.Clone(g.members), i, i+1)
	e.setGroup(addr, g)
	if len(g.members) > 0 {
		return nil
	}
	return e.Sockets.Socket(netip.AddrPortFrom(g.local, 0)).Leave(addr, g.local)
}

// LeaveAll takes s out of every group.
func (s *Slot) LeaveAll() {
	var joined []netip.Addr
	for addr, g := range s.Engine.groups.all() {
		if slices.Contains(g.members, s) {
			joined = append(joined, addr)
		}
	}
	for _, addr := range joined {
		_ = s.Leave(addr) // s is out even if the socket objects
	}
}

func (e *Engine) group(addr netip.Addr) group {
	if g := e.groups.get(addr.WithZone("")); g != nil {
		return *g
	}
	return group{}
}

func (e *Engine) setGroup(addr netip.Addr, g group) {
	if len(g.members) == 0 {
		e.groups.remove(addr.WithZone(""))
	} else {
		e.groups.put(addr.WithZone(""), &g)
	}
}
