package link

import "github.com/goroce/roce/packet"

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

// PortOfSender is PortInLID for a LID in a packet from a source port. Our devices send that from the port
// at which they listen, so a privileged port counts only then. Otherwise it is some driver's own number.
func PortOfSender(lid, source uint16) uint16 {
	const firstUnprivileged = 1024
	switch {
	case lid >= firstUnprivileged:
		return PortInLID(lid)
	case lid == source && lid != 0:
		return lid
	}
	return packet.Port
}
