package qp

import (
	"time"

	"github.com/goroce/roce/packet"
)

// Counters are totals since a queue pair or a device was made. Bytes are those of whole RoCE
// packets, without their IP and UDP headers. A NAK is a negative acknowledgement, an RNR NAK means
// "receiver not ready", and a CNP is a congestion notification packet.
type Counters struct {
	PacketsSent     uint64
	BytesSent       uint64
	PacketsReceived uint64
	BytesReceived   uint64
	Retransmitted   uint64 // requests and READ responses sent again, probes included
	Probes          uint64 // packets sent early to learn of a loss
	Timeouts        uint64
	NAKsSent        uint64 // other than RNR NAKs
	NAKsReceived    uint64 // other than RNR NAKs
	RNRNAKsSent     uint64 // times that a message found no receive here
	RNRWaits        uint64 // times that a message found no receive at the peer
	CNPsSent        uint64
	CNPsReceived    uint64

	Drops map[packet.DropReason]uint64 // holds only reasons that occurred
}

// Stats is a snapshot of a queue pair's traffic.
type Stats struct {
	_ struct{} // keyed literals only

	Counters
	RTT      time.Duration // smoothed; 0 until measured
	Window   int           // bytes that congestion control allows in flight
	InFlight int           // bytes sent or asked for, and not yet acknowledged
}

// Stats returns the queue pair's counters and its view of the path. RTT and Window describe the
// path to the peer's device, and so are the same for all RC queue pairs that go there.
func (q *QP) Stats() Stats {
	// Packets are counted as received after any of them are counted as dropped, and are
	// read here in the other order. So the difference never includes a dropped one.
	packets, bytes := q.shown.packetsReceived.Load(), q.shown.bytesReceived.Load()
	s := Stats{Counters: Counters(q.slot.Counters()), InFlight: int(q.shown.inFlight.Load())}
	s.PacketsReceived, s.BytesReceived = packets, bytes
	s.PacketsSent, s.BytesSent = q.flow.Sent()
	if p := q.shown.path.Load(); p != nil {
		view := p.View()
		s.RTT, s.Window = view.RTT, view.Window
	}
	return s
}
