package udp

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/goroce/roce/internal/link"
)

// An iface is an interface with its VLAN ID, or 0, and its addresses. Of its flags only Up is sure
// to be set on Linux.
type iface struct {
	net.Interface
	vlan  uint16
	addrs []net.Addr
}

// Addresses implements [link.Network]. Only Linux tells VLAN IDs.
func (Network) Addresses() ([]link.Address, error) {
	interfaces, err := listInterfaces()
	if err != nil {
		return nil, fmt.Errorf("list interfaces: %w", err)
	}
	var all []link.Address
	for _, ifi := range interfaces {
		if ifi.Flags&net.FlagUp == 0 {
			continue
		}
		for _, addr := range ifi.addrs {
			if address, ok := describe(addr, ifi.Interface); ok {
				address.VLAN = ifi.vlan
				all = append(all, address)
			}
		}
	}
	return all, nil
}

func describe(addr net.Addr, ifi net.Interface) (a link.Address, unicast bool) {
	subnet, ok := addr.(*net.IPNet)
	if !ok {
		return a, false
	}
	ip, ok := netip.AddrFromSlice(subnet.IP)
	ip = ip.Unmap()
	if !ok || ip.IsMulticast() || ip.IsUnspecified() {
		return a, false
	}
	if ip.IsLinkLocalUnicast() {
		ip = ip.WithZone(ifi.Name)
	}
	a = link.Address{IP: ip, Interface: ifi.Name, Index: ifi.Index, MTU: usableMTU(ifi)}
	if len(ifi.HardwareAddr) == len(a.MAC) {
		a.MAC = [6]byte(ifi.HardwareAddr)
	}
	return a, true
}

// usableMTU makes up for an interface that tells none. Windows gives -1 for its loopback.
func usableMTU(ifi net.Interface) int {
	const largest, leastOfIPv6 = 65535, 1280
	switch {
	case ifi.MTU > 0:
		return ifi.MTU
	case ifi.Flags&net.FlagLoopback != 0:
		return largest
	}
	return leastOfIPv6
}

// How long a listing may answer that an address exists, and that it does not.
// The second keeps a stream of misses from listing the interfaces for each.
const (
	trustHit  = 2 * time.Second
	trustMiss = 10 * time.Millisecond
)

// An addressCache finds the interface for link-local and multicast datagrams,
// without a system call or an allocation for each. The zero value is ready, and
// safe for concurrent use.
type addressCache struct {
	mu        sync.Mutex
	addresses []link.Address
	listed    time.Time
}

func (c *addressCache) find(match func(link.Address) bool) (link.Address, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	i := slices.IndexFunc(c.addresses, match)
	if age := time.Since(c.listed); age > trustHit || i < 0 && age > trustMiss {
		// If the host cannot be asked, the old addresses are the best that is known.
		if all, err := (Network{}).Addresses(); err == nil {
			c.addresses, i = all, slices.IndexFunc(all, match)
		}
		c.listed = time.Now()
	}
	if i < 0 {
		return link.Address{}, link.ErrNoSource
	}
	return c.addresses[i], nil
}

// owner returns the host's entry for ip, or ErrNoSource. Loopback's entry stands
// for every loopback address.
func (c *addressCache) owner(ip netip.Addr) (link.Address, error) {
	return c.find(func(a link.Address) bool {
		if ip.IsLoopback() {
			return a.IP.IsLoopback() && a.IP.Is4() == ip.Is4()
		}
		return a.IP == ip || a.IP.WithZone("") == ip
	})
}

// index returns the interface that a zone names or numbers, or 0.
func (c *addressCache) index(zone string) int {
	if a, err := c.find(func(a link.Address) bool { return a.Interface == zone }); err == nil {
		return a.Index
	}
	index, _ := strconv.ParseUint(zone, 10, 31)
	return int(index)
}

// zoned gives an IPv6 link-local address the interface's name as its zone, and
// returns any other as it is.
func (c *addressCache) zoned(ip netip.Addr, index int) netip.Addr {
	if index == 0 || !ip.Is6() || !ip.IsLinkLocalUnicast() {
		return ip
	}
	if a, err := c.find(func(a link.Address) bool { return a.Index == index }); err == nil {
		return ip.WithZone(a.Interface)
	}
	return ip.WithZone(strconv.Itoa(index))
}
