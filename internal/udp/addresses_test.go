package udp

import (
	"net"
	"net/netip"
	"testing"

	"github.com/goroce/roce/internal/link"
)

// The inputs are what package net makes of each system's answers.
func TestInterfacesOfOtherSystems(t *testing.T) {
	subnet := func(ip string) net.Addr { return &net.IPNet{IP: net.ParseIP(ip)} }
	ip := netip.MustParseAddr
	for name, c := range map[string]struct {
		addr net.Addr
		ifi  net.Interface
		want link.Address
	}{
		"Windows loopback":   {subnet("127.0.0.1"), net.Interface{MTU: -1, Flags: net.FlagLoopback}, link.Address{IP: ip("127.0.0.1"), MTU: 65535}},
		"Windows tunnel":     {subnet("fd00::1"), net.Interface{MTU: -1, HardwareAddr: make([]byte, 8)}, link.Address{IP: ip("fd00::1"), MTU: 1280}},
		"Windows link-local": {subnet("fe80::1"), net.Interface{Name: "Ethernet 2", MTU: 1500}, link.Address{IP: ip("fe80::1%Ethernet 2"), Interface: "Ethernet 2", MTU: 1500}},
		"Windows, no DHCP":   {subnet("169.254.3.4"), net.Interface{Name: "Wi-Fi", MTU: 1500}, link.Address{IP: ip("169.254.3.4"), Interface: "Wi-Fi", MTU: 1500}},
		"Windows anycast":    {&net.IPAddr{IP: net.ParseIP("fd00::")}, net.Interface{MTU: 1500}, link.Address{}},
		"macOS loopback":     {subnet("::1"), net.Interface{MTU: 16384, Flags: net.FlagLoopback}, link.Address{IP: ip("::1"), MTU: 16384}},
		"macOS, no MTU":      {subnet("10.0.0.1"), net.Interface{}, link.Address{IP: ip("10.0.0.1"), MTU: 1280}},
	} {
		if got, unicast := describe(c.addr, c.ifi); got != c.want || unicast != c.want.IP.IsValid() {
			t.Errorf("%s: got %+v", name, got)
		}
	}
}
