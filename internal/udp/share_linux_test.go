package udp

import (
	"net"
	"net/netip"
	"testing"

	"github.com/goroce/roce/internal/link"
)

func TestSocketsThatShareAPortEachGetWholeSources(t *testing.T) {
	const sockets, sources, each = 4, 64, 3
	first, err := Network{}.Listen(netip.MustParseAddrPort("127.0.0.1:0"), link.Options{})
	if err != nil {
		t.Fatal(err)
	}
	group := []link.Socket{first}
	for len(group) < sockets {
		other, err := first.(link.Sharer).Share(link.Options{})
		if err != nil {
			t.Fatal(err)
		}
		group = append(group, other)
	}
	type arrival struct {
		from netip.AddrPort
		at   int
	}
	arrivals := make(chan arrival, sources*each)
	for i, s := range group {
		defer func() { _ = s.Close() }()
		go func() {
			var batches link.Batches
			for r := s.Receiver(); ; {
				n, err := r.Receive(&batches)
				if err != nil {
					return
				}
				for _, b := range batches[:n] {
					arrivals <- arrival{b.Src, i}
				}
			}
		}()
	}
	used := make(map[int]bool)
	for range sources {
		conn, err := net.Dial("udp", first.Info().Addr.String())
		if err != nil {
			t.Fatal(err)
		}
		seen := make(map[arrival]bool)
		for range each {
			if _, err := conn.Write([]byte("x")); err != nil {
				t.Fatal(err)
			}
			a := <-arrivals
			seen[a], used[a.at] = true, true
		}
		if _ = conn.Close(); len(seen) != 1 {
			t.Errorf("one source arrived as %v", seen)
		}
	}
	if len(used) != sockets { // which chance does once in 25 million runs
		t.Errorf("%d of %d sockets got datagrams", len(used), sockets)
	}
}
