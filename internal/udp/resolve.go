package udp

import (
	"context"
	"net"
	"net/netip"
)

// Resolve returns the addresses of a host name, from the system's resolver.
func (Network) Resolve(ctx context.Context, host string) ([]netip.Addr, error) {
	return net.DefaultResolver.LookupNetIP(ctx, "ip", host)
}
