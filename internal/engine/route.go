package engine

import (
	"fmt"
	"net/netip"

	"github.com/goroce/roce/internal/link"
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
func IPLen(addr netip.Addr, mtu int) int {
	const ipv4, ipv6, udp = 20, 40, 8
	n := udp + packet.RCWriteOnlyImm.Len(mtu)
	if addr.Is4() {
		return ipv4 + n
	}
	return ipv6 + n
}

// PathMTU returns the largest path MTU that fits a link, or 0 if none does.
func PathMTU(addr netip.Addr, linkMTU int) int {
	for mtu := MaxMTU; mtu >= MinMTU; mtu /= 2 {
		if IPLen(addr, mtu) <= linkMTU {
			return mtu
		}
	}
	return 0
}

// A Route is the way to a peer.
type Route struct {
	link.Path
	MTU     int // the largest path MTU
	LinkMTU int
}

// Route finds the way to dst, from the address from if that is valid. A port of
// 0 means the standard one.
func (h *Host) Route(from netip.Addr, dst netip.AddrPort) (Route, error) {
	ip, port := dst.Addr().Unmap(), dst.Port()
	if !ip.IsValid() || ip.IsUnspecified() {
		return Route{}, fmt.Errorf("%v is no peer's address; a wildcard device names its own with Route", ip)
	}
	if port == 0 {
		port = packet.Port
	}
	src, linkMTU, err := h.Wire.Route(from.Unmap(), ip)
	if err != nil {
		return Route{}, fmt.Errorf("route to %v: %w", ip, err)
	}
	own, _ := h.Wire.Addr()
	r := Route{MTU: PathMTU(ip, linkMTU), LinkMTU: linkMTU}
	r.Src, r.Dst = netip.AddrPortFrom(src, own.Port()), netip.AddrPortFrom(ip, port)
	if r.MTU == 0 {
		return Route{}, r.Fit(MinMTU)
	}
	return r, nil
}

// Fit returns an error if packets at a path MTU are too long for r.
func (r Route) Fit(mtu int) error {
	if mtu <= r.MTU {
		return nil
	}
	dst := r.Dst.Addr()
	return fmt.Errorf("path MTU %d needs IP packets of %d bytes, but the link to %v has MTU %d", mtu, IPLen(dst, mtu), dst, r.LinkMTU)
}
