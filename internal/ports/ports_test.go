package ports

import (
	"errors"
	"net/netip"
	"testing"
)

var here, there = netip.MustParseAddrPort("10.0.0.1:4791"), netip.MustParseAddrPort("10.0.0.2:4791")

func TestEachPortIsGivenOnce(t *testing.T) {
	var table Table
	seen := make(map[uint16]Pair)
	for i := range lastPort + 1 - firstUnprivileged {
		wanted := Pair{Addr{here, FirstDynamic + uint16(7*i%Dynamic)}, Addr{there, 80}, true}
		got, err := table.Take(wanted)
		if _, again := seen[got.Client.Port]; err != nil || again || i < Dynamic && got != wanted {
			t.Fatalf("connection %d wants %v, and gets %v, %v", i, wanted, got, err)
		}
		seen[got.Client.Port] = got
	}
	if _, err := table.Take(seen[lastPort]); !errors.Is(err, ErrExhausted) {
		t.Errorf("with no port left: %v", err)
	}
	table.Release(seen[2000])
	if got, err := table.Take(seen[lastPort]); got != seen[2000] {
		t.Errorf("with one port left: %v, %v", got, err)
	}
	for _, p := range seen {
		table.Release(p)
	}
	if len(table.used) > 0 {
		t.Errorf("%d sets are left", len(table.used))
	}
}

func TestConnectionsInBothDirectionsDiffer(t *testing.T) {
	var table Table
	local, remote := Addr{here, 50000}, Addr{there, 50001}
	_, _ = table.Take(Pair{remote, local, false})
	if got, _ := table.Take(Pair{local, remote, true}); got.Client == local {
		t.Errorf("a dial gets %v, like the connection that was accepted", got)
	}
}
