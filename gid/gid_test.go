package gid_test

import (
	"net/netip"
	"testing"

	"github.com/goroce/roce/gid"
)

func parse(s string) gid.GID { return gid.FromAddr(netip.MustParseAddr(s)) }

func TestGID(t *testing.T) {
	for _, c := range []struct {
		in, text, addr string
		prefix         uint64
	}{
		{"10.0.0.1", "::ffff:10.0.0.1", "10.0.0.1", 0},
		{"0000:0000:0000:0000:0000:ffff:0a00:0001", "::ffff:10.0.0.1", "10.0.0.1", 0},
		{"fe80::1", "fe80::1", "fe80::1", 0xFE80_0000_0000_0000},
		{"2001:db8:1:2::3", "2001:db8:1:2::3", "2001:db8:1:2::3", 0x2001_0DB8_0001_0002},
	} {
		var g gid.GID
		if err := g.UnmarshalText([]byte(c.in)); err != nil || g != parse(c.in) {
			t.Errorf("UnmarshalText(%q) = %v, %v", c.in, g, err)
		}
		text, err := g.MarshalText()
		if err != nil || string(text) != c.text || g.String() != c.text || g.Addr().String() != c.addr || g.SubnetPrefix() != c.prefix {
			t.Errorf("%+v: got text %q (%v), string %v, address %v, prefix %#x", c, text, err, g, g.Addr(), g.SubnetPrefix())
		}
	}
	if parse("fe80::1%eth0") != parse("fe80::1") || gid.FromAddr(netip.Addr{}) != (gid.GID{}) {
		t.Error("FromAddr must drop the zone and keep zero")
	}
	for _, bad := range []string{"", "host", "10.0.0.1:4791", "fe80::1%eth0"} {
		if new(gid.GID).UnmarshalText([]byte(bad)) == nil {
			t.Errorf("UnmarshalText accepts %q", bad)
		}
	}
}
