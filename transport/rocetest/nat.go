package rocetest

import (
	"net/netip"
)

// Masquerade puts the host behind NAT. The packets that it sends to other hosts, except in answer
// to them, then come from a random port of public, which must be an IP address that no host has.
// Several hosts may share one public address.
func (h *Host) Masquerade(public string) {
	h.net.t.Helper()
	h.sim.Masquerade(h.net.parse([]string{public})[0])
}

// Forward makes addr, which is IP:UDPPORT, lead to servers, which have the same form. It models a
// container's published port or a load balancer. Each new source address and port is assigned to
// the next server in turn.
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

// ForgetMappings makes every NAT lose its mappings, as if it had restarted.
func (n *Network) ForgetMappings() { n.sim.ForgetMappings() }
