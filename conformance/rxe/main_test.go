package rxe

import (
	"net"
	"net/netip"
	"strings"
	"testing"

	"github.com/goroce/roce/conformance/rxe/lab"
)

func TestMain(m *testing.M) { lab.Main(m, lab.Options{}) }

// TestLab checks what the other tests take for granted, so that a broken lab is
// not mistaken for a broken engine.
func TestLab(t *testing.T) {
	l := lab.Shared(t)
	for _, addr := range []netip.Addr{l.Host.IPv4, l.Host.IPv6} {
		conn, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(addr, 0)))
		if err != nil {
			t.Fatalf("the test is not inside the namespace: %v", err)
		}
		conn.Close()
	}
	if user := l.Nobody.Run(t, "id", "-un"); user != "nobody\n" {
		t.Errorf("Nobody runs as %q", user)
	}
	if release := l.Guest.Run(t, "uname", "-r"); !strings.HasPrefix(release, l.Kernel+".") {
		t.Errorf("the guest runs Linux %s, want %s", release, l.Kernel)
	}
	if _, err := l.Guest.Start(t, "false").Result(); err == nil {
		t.Error("a guest's exit status is lost")
	}
}
