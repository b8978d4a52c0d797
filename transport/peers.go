package transport

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/path"
)

// PeerStats is a snapshot of the network path to one remote device.
//
//nolint:revive // QPs is the plural of QP
type PeerStats struct {
	_ struct{} // keyed literals only

	Addr netip.AddrPort
	QPs  int // the RC queue pairs that are connected to it

	RTT    time.Duration // smoothed; 0 until measured
	Rate   float64       // the most bytes a second that the path has lately carried for this end
	Window int           // bytes that congestion control allows in flight
	Loss   float64       // the share of those queue pairs' packets that were sent again
	MTU    int           // the lowest of their path MTUs

	// Extensions names the protocol extensions in use, as docs/extensions.md does: "selective
	// repeat" and "roll call".
	Extensions []string
}

// Peers returns a snapshot for each device to which an RC queue pair is connected, in the order of
// their addresses. It does not hold up traffic, but its cost grows with the number of queue pairs.
func (d *Device) Peers() []PeerStats {
	byPath := make(map[*path.Path][]engine.Reading)
	for _, owner := range d.eng.Owners() {
		if p := owner.Path(); p != nil && !owner.Ended() {
			byPath[p] = append(byPath[p], owner.Reading())
		}
	}
	var peers []PeerStats
	for p, readings := range byPath {
		peers = append(peers, describePeer(p.View(), readings))
	}
	slices.SortFunc(peers, func(a, b PeerStats) int { return a.Addr.Compare(b.Addr) })
	return peers
}

func describePeer(view path.View, readings []engine.Reading) PeerStats {
	s := PeerStats{Addr: view.Addr, QPs: len(readings), RTT: view.RTT, Rate: view.Rate, Window: view.Window}
	var sent, resent uint64
	for _, r := range readings {
		sent, resent, s.MTU = sent+r.Sent, resent+r.Resent, min(r.MTU, cmp.Or(s.MTU, r.MTU))
		if r.Peer != nil && s.Extensions == nil {
			s.Extensions = r.Peer.Extensions()
		}
	}
	s.Loss = float64(resent) / float64(max(sent, resent, 1))
	return s
}
