package transport

import (
	"net/netip"
	"time"
)

// PeerStats is a snapshot of the network path to one remote device.
//
//nolint:revive // QPs is the plural of QP
type PeerStats struct {
	_ struct{} // keyed literals only

	Addr netip.AddrPort
	QPs  int // the RC queue pairs that are connected to it

	RTT    time.Duration // smoothed; 0 until measured
	Window int           // bytes that congestion control allows in flight
	Loss   float64       // the share of those queue pairs' packets that were sent again
	MTU    int           // the lowest of their path MTUs

	// Rate is the bytes a second that the path has carried for this end, over its latest second or two
	// of traffic: this end's requests, its READs, and its responses to the peer's READs. A packet counts
	// as at least 512 bytes.
	Rate float64

	// Extensions names the protocol extensions in use, as docs/internals/extensions.md does: "selective
	// repeat", "roll call" and "packing".
	Extensions []string
}

// Peers returns a snapshot for each device to which an RC queue pair is connected, in the order of
// their addresses. It does not hold up traffic, but its cost grows with the number of queue pairs.
func (d *Device) Peers() []PeerStats {
	var all []PeerStats
	for _, p := range d.eng.Peers.Stats() {
		s := PeerStats{Addr: p.Addr, QPs: p.Members, RTT: p.RTT, Rate: p.Carried, Window: p.Window, MTU: p.MTU}
		s.Loss = float64(p.Resent) / float64(max(p.Sent, p.Resent, 1))
		if p.Info.SelectiveRepeat {
			s.Extensions = append(s.Extensions, "selective repeat")
		}
		if p.Info.RollCall {
			s.Extensions = append(s.Extensions, "roll call")
		}
		if p.Info.Packing {
			s.Extensions = append(s.Extensions, "packing")
		}
		all = append(all, s)
	}
	return all
}
