package engine

import (
	"net/netip"
	"time"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/sched"
	"github.com/goroce/roce/packet"
)

// An Env is the world that a device runs in.
type Env struct {
	Network link.Network

	// Clock, if set, replaces the system's.
	Clock sched.Clock

	// NewGauge, if set, replaces [sched.NewGauge].
	NewGauge func() sched.Gauge

	// HostPause, if set, is how long the device may have to wait for a processor. Its windows cover that.
	HostPause time.Duration

	// Seed, if set, makes keys, bases, QP numbers and PSNs repeatable.
	Seed *[32]byte

	// Intercept, if set, is asked about each send request as it starts, within a step.
	Intercept func(Request) Fault
}

// A Request identifies a send request to [Env.Intercept].
type Request struct {
	QPN     packet.QPN
	ID      uint64
	Op      uint8 // a qp.Opcode
	Peer    netip.AddrPort
	PeerQPN packet.QPN
}

// A Fault makes a request fail. The zero Fault lets it be.
type Fault struct {
	Status uint8 // a qp.Status
	After  bool  // the request first takes effect at the peer

	// Struck, if set, is called within the step in which it fails.
	Struck func()
}
