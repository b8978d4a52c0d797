package link

import (
	"net/netip"

	"github.com/goroce/roce/packet"
)

// PermissiveLID is the LID that Linux's connection manager sends on RoCE.
const PermissiveLID = 0xFFFF

// irdmaLID is what Intel's driver reports for every port.
const irdmaLID = 1

// PortInLID returns the UDP port that a peer's LID stands for. RoCE has no use for
// that field, so it carries a port other than 4791.
func PortInLID(lid uint16) uint16 {
	if lid == 0 || lid == irdmaLID || lid == PermissiveLID {
		return packet.Port
	}
	return lid
}

// FollowLID aims the way back from a request at the port that its sender listens at, since a standard peer's
// source port says nothing about that. Our devices do send from there, so a privileged port in the LID counts only
// if it is the source. Otherwise it is some driver's own number.
func (e *Envelope) FollowLID(lid uint16) {
	const firstUnprivileged = 1024
	switch {
	case !e.IsStandard(), lid != 0 && lid < firstUnprivileged && lid == e.Dst.Port():
	case lid < firstUnprivileged:
		e.Dst = netip.AddrPortFrom(e.Dst.Addr(), packet.Port)
	default:
		e.Dst = netip.AddrPortFrom(e.Dst.Addr(), PortInLID(lid))
	}
}
