//go:build linux && (amd64 || arm64)

package rdmacm

import (
	"cmp"
	"maps"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/goroce/roce/cmd/internal/exec/abi"
	"github.com/goroce/roce/cmd/internal/exec/status"
	"github.com/goroce/roce/internal/engine"
)

// A Port is one of the host's RDMA devices.
type Port struct {
	Engine *engine.Engine
	Addr   netip.Addr
	GUID   [8]byte // that of its uverbs device, since librdmacm pairs the two by it
	State  func() status.State
}

const portNumber = 1

func (p *Port) has(ip netip.Addr) bool { return ip.Unmap() == p.Addr.WithZone("") }

// present returns the ports that have not been removed.
func (d *Device) present() []*Port {
	return slices.DeleteFunc(slices.Clone(d.ports), func(p *Port) bool { return p.State() == status.Removed })
}

// Remove tells the IDs that are tied to a port that it is gone.
func (d *Device) Remove(p *Port) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, i := range d.sortedIDs() {
		if i.port != p || i.state == removed {
			continue
		}
		if x := i.exchange; x != nil {
			x.Abandon(net.ErrClosed)
			x.Disconnect(net.ErrClosed)
		}
		if i.listener != nil {
			i.closeListener()
		}
		i.state = removed
		i.raise(abi.DeviceRemoval, 0, nil)
	}
}

func (d *Device) sortedIDs() []*id {
	return slices.SortedFunc(maps.Values(d.ids), func(a, b *id) int { return cmp.Compare(a.handle, b.handle) })
}

// IDs lists those that are tied to a port, or listen at it.
func (d *Device) IDs(p *Port) (ids []status.ID) {
	// These are Linux's numbers for the states.
	const isIdle, isAddrResolved, isRouteResolved, isConnected, isDisconnected, isBound, isListening = 0, 2, 4, 5, 6, 7, 8
	numbers := map[state]uint8{
		idle: isIdle, bound: isBound, listening: isListening, addrResolved: isAddrResolved, routeResolved: isRouteResolved,
		asking: isConnected, answered: isConnected, requested: isConnected, accepted: isConnected, connected: isConnected, ended: isDisconnected,
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, i := range d.sortedIDs() {
		if i.port == p || i.state == listening && i.likeness(p) > 0 {
			o := status.Object{PID: i.channel.owner.PID, Program: i.channel.owner.Name, Number: uint32(i.handle)}
			ids = append(ids, status.ID{Object: o, Space: uint16(i.space), State: numbers[i.state], Src: i.src, Dst: i.dst})
		}
	}
	return ids
}

// Verbs returns the names of the calls that can be made to fail.
func Verbs() (names []string) {
	for _, c := range commands {
		if strings.HasPrefix(c.name, "rdma_") {
			names = append(names, c.name)
		}
	}
	slices.Sort(names)
	return names
}
