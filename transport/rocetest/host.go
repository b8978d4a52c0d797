package rocetest

import (
	"net/netip"
	"slices"
	"sync"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/simnet"
	"github.com/goroce/roce/transport"
)

// A Host is a machine on a [Network], with one interface. There are no host
// names: reach it by [Host.Addr].
type Host struct {
	net *Network
	sim *simnet.Host

	mu      sync.Mutex
	devices []device
	faults  []Fault
}

type device struct {
	*transport.Device
	engine *engine.Engine
}

// NewHost adds a host with the given IPv4 and IPv6 addresses. Without any it
// gets one: 10.0.0.1 for the first such host, 10.0.0.2 for the next, and so on.
func (n *Network) NewHost(addrs ...string) *Host {
	n.t.Helper()
	ips := n.parse(addrs)
	n.mu.Lock()
	defer n.mu.Unlock()
	if len(ips) == 0 {
		ips = append(ips, n.freeAddr())
	}
	sim, err := n.sim.NewHost(ips...)
	n.check("NewHost", err)
	h := &Host{net: n, sim: sim}
	n.hosts = append(n.hosts, h)
	return h
}

func (n *Network) parse(addrs []string) []netip.Addr {
	n.t.Helper()
	ips := make([]netip.Addr, len(addrs))
	for i, addr := range addrs {
		var err error
		ips[i], err = netip.ParseAddr(addr)
		n.check("address", err)
	}
	return ips
}

func (n *Network) freeAddr() netip.Addr {
	for {
		n.lastAddr = n.lastAddr.Next()
		if n.sim.Owner(n.lastAddr) == nil {
			return n.lastAddr
		}
	}
}

// Addr returns the host's first address, or the zero Addr if it has none.
func (h *Host) Addr() netip.Addr {
	if list, _ := h.sim.Addresses(); len(list) > 0 {
		return list[0].IP
	}
	return netip.Addr{}
}

// SetAddrs replaces the host's addresses, as an administrator would. Its devices
// have seen the change when SetAddrs returns.
func (h *Host) SetAddrs(addrs ...string) {
	h.net.t.Helper()
	h.net.check("SetAddrs", h.sim.SetAddresses(h.net.parse(addrs)...))
}

// SetInbound describes the host's inbound link, which every packet for the host crosses after the
// link from its sender. With a Bandwidth it is a bottleneck that all senders share.
func (h *Host) SetInbound(l Link) {
	h.net.t.Helper()
	h.sim.SetInbound(h.net.faults(l))
}

// Open opens a device on the host, as [transport.Open] does on a real one. The
// device is closed when the test ends.
func (h *Host) Open(cfg transport.Config) *transport.Device {
	h.net.t.Helper()
	var seed [32]byte
	_, _ = h.sim.NewRand().Read(seed[:]) // never fails
	dev, eng, err := transport.OpenOn(engine.Env{Network: h.sim, Clock: h.sim.Clock(), Seed: &seed, Intercept: h.intercept}, cfg)
	h.net.check("Open", err)
	h.net.cleanup(func() { _ = dev.Close() })
	h.mu.Lock()
	defer h.mu.Unlock()
	h.devices = append(h.devices, device{dev, eng})
	return dev
}

// Crash simulates a loss of power: the host's devices close without telling their peers, and
// packets that are sent to the host are lost. Its pending faults are forgotten.
func (h *Host) Crash() {
	h.sim.Crash()
	h.mu.Lock()
	devices := h.devices
	h.devices, h.faults = nil, nil
	h.mu.Unlock()
	for _, dev := range devices {
		_ = dev.Close()
	}
}

// Restart brings a crashed host back, with its addresses and links and no devices. Devices that are
// opened afterwards choose new keys and numbers.
func (h *Host) Restart() { h.sim.Restart() }

// open returns the devices that have not been closed, oldest first.
func (h *Host) open() []device {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.devices = slices.DeleteFunc(h.devices, func(d device) bool {
		select {
		case <-d.engine.Done():
			return true
		default:
			return false
		}
	})
	return slices.Clone(h.devices)
}
