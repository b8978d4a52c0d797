package handshake

import (
	"errors"
	"net"
	"net/netip"

	"github.com/goroce/roce/gid"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/transport"
)

// LID returns the LID field of a record for a device on a UDP port. RoCE has no use for that field, so this
// project puts the UDP port in it, or 0 for the standard port, 4791.
func LID(udpPort uint16) uint16 {
	if udpPort == packet.Port {
		return 0
	}
	return udpPort
}

// PeerAddr returns the UDP address that the GID and LID of a record stand for. The argument local is the
// address at which the record arrived. A link-local peer is taken to be on the same link.
func PeerAddr(local netip.Addr, g gid.GID, lid uint16) (netip.AddrPort, error) {
	ip := g.Addr()
	if !ip.IsValid() || ip.IsUnspecified() || ip.IsMulticast() {
		return netip.AddrPort{}, errors.New("the peer sent no usable GID: give it a RoCEv2 GID index (-g, or -x for perftest)")
	}
	if ip.Is6() && ip.IsLinkLocalUnicast() {
		ip = ip.WithZone(interfaceOf(local))
	}
	return netip.AddrPortFrom(ip, link.PortInLID(lid)), nil
}

// Route returns the device's route to peer. The arguments near and far are the local and remote addresses of
// the TCP connection. If peer is far, a device with several addresses sends from near, which is the address
// that the peer dialled.
func Route(dev *transport.Device, near, far, peer netip.Addr) (transport.Route, error) {
	if dev.Addr().Addr().IsUnspecified() && peer == far {
		return dev.RouteFrom(near, peer)
	}
	return dev.Route(peer)
}

// interfaceOf returns the name of the interface that has ip, or "".
func interfaceOf(ip netip.Addr) string {
	if ip.Zone() != "" {
		return ip.Zone()
	}
	interfaces, _ := net.Interfaces()
	for _, in := range interfaces {
		addrs, _ := in.Addrs()
		for _, addr := range addrs {
			if subnet, ok := addr.(*net.IPNet); ok && subnet.IP.Equal(ip.AsSlice()) {
				return in.Name
			}
		}
	}
	return ""
}
