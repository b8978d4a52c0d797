package engine

import (
	"cmp"
	"fmt"
	"net/netip"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/internal/seal"
	"github.com/goroce/roce/packet"
)

// A Route is the way to a peer.
type Route struct {
	link.Envelope
	MTU     int // the largest path MTU
	LinkMTU int

	overhead int
}

// Route finds the way to dst, from the address from if that is valid. A port of
// 0 means the standard one.
func (e *Engine) Route(from netip.Addr, dst netip.AddrPort) (Route, error) {
	ip, port := dst.Addr().Unmap(), cmp.Or(dst.Port(), packet.Port)
	if !ip.IsValid() || ip.IsUnspecified() {
		return Route{}, fmt.Errorf("%v is no peer's address; a wildcard device names its own with Route", ip)
	}
	if ip.IsMulticast() && e.Seal != nil {
		return Route{}, seal.ErrMulticast
	}
	src, linkMTU, err := e.Sockets.Route(from.Unmap(), ip)
	if err != nil {
		return Route{}, fmt.Errorf("route to %v: %w", ip, err)
	}
	own, _ := e.Sockets.Addr()
	r := Route{LinkMTU: e.Peers.LinkMTU(linkMTU, ip), overhead: Overhead(e.TLS)}
	r.MTU = path.LargestMTU(ip, r.LinkMTU-r.overhead)
	r.Src, r.Dst = netip.AddrPortFrom(src, own.Port()), netip.AddrPortFrom(ip, port)
	if r.MTU == 0 {
		return Route{}, r.Fit(path.MinMTU)
	}
	return r, nil
}

// Fit returns an error if packets at a path MTU are too long for r.
func (r Route) Fit(mtu int) error {
	if mtu <= r.MTU {
		return nil
	}
	dst := r.Dst.Addr()
	return fmt.Errorf("path MTU %d needs IP packets of %d bytes, but the link to %v has MTU %d", mtu, path.IPLen(dst, mtu)+r.overhead, dst, r.LinkMTU)
}
