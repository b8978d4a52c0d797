package engine

import (
	"fmt"
	"net/netip"
	"slices"
)

// A group is a multicast group that the host has joined.
type group struct {
	local   netip.Addr
	members []*Port // replaced, never changed, so that delivery needs no lock
}

// Join adds p to a multicast group. The first member's local address picks the
// interface. Joining twice is joining once.
func (p *Port) Join(addr, local netip.Addr) error {
	h := p.Host
	h.groupsMu.Lock()
	defer h.groupsMu.Unlock()
	g := h.group(addr)
	if slices.Contains(g.members, p) {
		return nil
	}
	if len(g.members) == 0 {
		if err := h.Wire.Socket(local).Join(addr, local); err != nil {
			return err
		}
		g.local = local
	}
	g.members = append(slices.Clone(g.members), p)
	h.setGroup(addr, g)
	return nil
}

// Leave takes p out of a multicast group.
func (p *Port) Leave(addr netip.Addr) error {
	h := p.Host
	h.groupsMu.Lock()
	defer h.groupsMu.Unlock()
	g := h.group(addr)
	i := slices.Index(g.members, p)
	if i < 0 {
		return fmt.Errorf("not attached to %v", addr)
	}
	g.members = slices.Delete(slices.Clone(g.members), i, i+1)
	h.setGroup(addr, g)
	if len(g.members) > 0 {
		return nil
	}
	return h.Wire.Socket(g.local).Leave(addr, g.local)
}

// LeaveAll takes p out of every group.
func (p *Port) LeaveAll() {
	var joined []netip.Addr
	p.Host.mu.RLock()
	for addr, g := range p.Host.groups {
		if slices.Contains(g.members, p) {
			joined = append(joined, addr)
		}
	}
	p.Host.mu.RUnlock()
	for _, addr := range joined {
		_ = p.Leave(addr) // p is out even if the socket objects
	}
}

func (h *Host) group(addr netip.Addr) group {
	h.mu.RLock()
	defer h.mu.RUnlock()
	return h.groups[addr.WithZone("")]
}

func (h *Host) setGroup(addr netip.Addr, g group) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(g.members) == 0 {
		delete(h.groups, addr.WithZone(""))
	} else {
		h.groups[addr.WithZone("")] = g
	}
}
