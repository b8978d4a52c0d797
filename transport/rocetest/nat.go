package rocetest

import (
	"net/netip"
)

// Masquerade puts the host behind NAT. What it sends to other hosts, except in answer to them,
// then comes from a random port of public, an IP address that no host has. Several may share it.
func (h *Host) Masquerade(public string) {
	h.net.t.Helper()
	h.sim.Masquerade(h.net.parse([]string{public})[0])
}

// Forward makes addr, which is IP:UDPPORT, a published port or a service address. The packets from
// each new address and port go to the next of servers, which have the same form.
func (n *Network) Forward(addr string, servers ...string) {
	n.t.Helper()
	var all []netip.AddrPort
	for _, text := range append([]string{addr}, servers...) {
		parsed, err := netip.ParseAddrPort(text)
		n.check("Forward", err)
		all = append(all, parsed)
	}
	if len(servers) == 0 {
		n.t.Fatalf("rocetest: Forward of %s needs a server", addr)
	}
	n.sim.Forward(all[0], all[1:])
}

// ForgetMappings has every NAT lose its state, as one does that restarts.
func (n *Network) ForgetMappings() { n.sim.ForgetMappings() }
