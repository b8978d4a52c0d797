package transport

import (
	"iter"

	"github.com/goroce/roce/gid"
	"github.com/goroce/roce/qp"
)

// GIDs yields the entries of the device's GID table, with their indexes. A GID (global identifier)
// is RDMA's form of an IP address. The table lists up to 1,024 of the addresses that the device serves.
func (d *Device) GIDs() iter.Seq2[int, gid.Entry] { return d.addresses.table.All() }

// Port returns the port's cached attributes, without a system call. On a device
// with several interfaces, the MTU is the largest that any allows.
func (d *Device) Port() gid.Port { return d.addresses.table.Port() }

// Info describes the resources that a device has.
type Info struct {
	_ [0]func() // keyed literals only, and no ==

	Limits Limits // with the defaults filled in

	// These are the sizes of the socket buffers that the system granted, in bytes.
	ReceiveBuffer, SendBuffer int

	Queues int // as in [Config], with the default filled in

	Window int // the most bytes that may be in flight to one peer

	// These say whether the kernel splits large sends (GSO), joins arriving datagrams (GRO), and
	// takes several messages in one system call. If the route to a peer refuses GSO, the device
	// sends to that peer without it.
	GSO, GRO, Batched bool
}

// Info returns the device's limits, buffers and offloads.
func (d *Device) Info() Info {
	s := d.sockets.info()
	return Info{
		Limits: Limits(d.eng.Limits), ReceiveBuffer: s.ReceiveBuffer, SendBuffer: s.SendBuffer,
		Queues: d.sockets.queues(), Window: d.eng.MaxInFlight, GSO: s.GSO, GRO: s.GRO, Batched: s.Batched,
	}
}

// Stats is a snapshot of a device.
//
//nolint:revive // QPs is the plural of QP
type Stats struct {
	_ struct{} // keyed literals only

	// The counters cover all queue pairs, past and present, and the packets that reached none.
	qp.Counters

	SocketOverflows uint64 // datagrams that the kernel dropped for want of buffer
	QueueDrops      uint64 // datagrams that the kernel dropped on their way out; Linux only
	EventsLost      uint64 // pushed out of [Device.Events] unread

	QPs     int // queue pairs that exist now
	Regions int // regions and windows that exist now
}

// Stats returns the device's counters. It does not hold up traffic.
func (d *Device) Stats() Stats {
	sockets := d.sockets.info()
	s := Stats{
		Counters:        qp.Counters(d.eng.Counters()),
		SocketOverflows: sockets.Overflows,
		QueueDrops:      sockets.QueueDrops,
		EventsLost:      d.events.lost.Load(),
	}
	s.QPs, s.Regions = d.eng.InUse()
	return s
}
