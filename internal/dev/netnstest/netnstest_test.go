package netnstest_test

import (
	"net"
	"testing"

	"github.com/goroce/roce/internal/dev/netnstest"
)

func TestEnter(t *testing.T) {
	t.Run("a name (with) [symbols]", func(t *testing.T) {
		if !netnstest.Enter(t) {
			return
		}
		netnstest.IP(t, "addr flush dev lo to 127.0.0.0/8", "addr add 192.0.2.1/24 dev lo")
		addrs, err := net.InterfaceAddrs()
		if err != nil || len(addrs) == 0 || len(addrs) > 2 || addrs[0].String() != "192.0.2.1/24" {
			t.Fatalf("addresses = %v, %v; want 192.0.2.1/24 and at most ::1", addrs, err)
		}
	})
}
