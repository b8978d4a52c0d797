package path

import (
	"net/netip"
	"testing"
)

func TestLargestMTU(t *testing.T) {
	v4, v6 := netip.MustParseAddr("10.0.0.1"), netip.MustParseAddr("fd00::1")
	for linkMTU, want := range map[int][2]int{300: {0, 0}, 1500: {1024, 1024}, 4160: {4096, 2048}, 4180: {4096, 4096}, 65536: {4096, 4096}} {
		if got := [2]int{LargestMTU(v4, linkMTU), LargestMTU(v6, linkMTU)}; got != want {
			t.Errorf("link MTU %d: got %v, want %v", linkMTU, got, want)
		}
	}
}
