package link

import "github.com/goroce/roce/packet"

// PermissiveLID is the LID that Linux's connection manager sends on RoCE.
const PermissiveLID = 0xFFFF

// PortInLID returns the UDP port that a peer's LID stands for. RoCE has no use for
// that field, so it carries a port other than 4791.
func PortInLID(lid uint16) uint16 {
	if lid == 0 || lid == PermissiveLID {
		return packet.Port
	}
	return lid
}
