// Package path is the way out to a remote device: it measures the round trip, limits and paces what is
// in flight, and batches packets. Every packet to that device leaves through its [Path].
//
// A queue pair holds its path through a [Flow]. In a step it asks the flow for a
// [Turn]. The path decides how much the queue pair may send (share.go), and then
// pulls that many packets from it into a batch (turn.go). A short batch may wait in
// the path's outbox until other queue pairs have added theirs (outbox.go).
//
// Packets are copied into the batch within the step, so the path never refers to the
// application's memory. No lock of this package is held while they are copied, so a
// queue pair that stalls there holds up no other.
package path

import (
	"net/netip"
	"time"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/sched"
)

// An Exit is the way from a device to the network.
type Exit interface {
	// Leaving is shown each batch once, with its ICRCs, just before it is sent.
	Leaving(*link.Batch)

	// Send is [link.Socket.Send], on the socket for the batch's source.
	Send(*link.Batch) error

	// Left is told how the sending of a batch ended.
	Left(*link.Batch, error)

	// SourcePorts returns the ports from which a local address can send, the listening one first.
	SourcePorts(local netip.Addr) []uint16
}

// A Device is the near end of all its paths, and has what they have in common. It does not change once it has one.
type Device struct {
	Clock       sched.Clock
	Exit        Exit
	GSO         bool          // the sockets can make segmented sends
	MaxInFlight int           // what this device can take in one burst
	HostPause   time.Duration // is [congestion.Controller.HostPause]
	Overhead    int           // bytes that the exit adds to each datagram
	NoICRC      bool          // nobody would read it

	// Open returns the path with a key. The caller releases it.
	Open func(Key) *Path
}

// segments returns how many packets of a size one send can carry.
func (d *Device) segments(size int) int { return link.Segments(size + d.Overhead) }

// A Key tells remote devices apart.
type Key struct {
	Addr netip.AddrPort // at which the device listens
	From uint16         // our own port, since a forwarded address may lead to another device from each
}

// KeyOf returns the key of the device that a route leads to. A link-local address means
// another device on each interface, and it is the source that names the interface.
func KeyOf(e link.Envelope) Key {
	if ip := e.Dst.Addr(); ip.IsLinkLocalUnicast() {
		e.Dst = netip.AddrPortFrom(ip.WithZone(e.Src.Addr().Zone()), e.Dst.Port())
	}
	return Key{e.Dst, e.Src.Port()}
}
