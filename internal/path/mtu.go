package path

import (
	"fmt"
	"net/netip"

	"github.com/goroce/roce/packet"
)

// The range of path MTUs; those between are powers of two.
const (
	MinMTU = 256
	MaxMTU = 4096
)

// ValidMTU reports whether n is a path MTU.
func ValidMTU(n int) bool { return n >= MinMTU && n <= MaxMTU && n&(n-1) == 0 }

// CheckMTU returns an error unless mtu is a path MTU, or 0 for none.
func CheckMTU(mtu int) error {
	if mtu != 0 && !ValidMTU(mtu) {
		return fmt.Errorf("path MTU %d is not 256, 512, 1024, 2048 or 4096", mtu)
	}
	return nil
}

// IPLen returns the length of the longest IP packet at a path MTU.
func IPLen(addr netip.Addr, mtu int) int { return HeadersLen(addr) + packet.RCWriteOnlyImm.Len(mtu) }

// HeadersLen returns the length of the IP and UDP headers.
func HeadersLen(addr netip.Addr) int {
	const ipv4, ipv6, udp = 20, 40, 8
	if addr.Is4() {
		return ipv4 + udp
	}
	return ipv6 + udp
}

// LargestMTU returns the largest path MTU that fits a link, or 0 if none does.
func LargestMTU(addr netip.Addr, linkMTU int) int {
	for mtu := MaxMTU; mtu >= MinMTU; mtu /= 2 {
		if IPLen(addr, mtu) <= linkMTU {
			return mtu
		}
	}
	return 0
}
