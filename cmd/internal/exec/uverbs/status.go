//go:build linux && (amd64 || arm64)

package uverbs

import (
	"cmp"
	"maps"
	"slices"
	"sync/atomic"

	"github.com/goroce/roce/cmd/internal/exec/abi"
	"github.com/goroce/roce/cmd/internal/exec/status"
	"github.com/goroce/roce/qp"
)

// This file tells what programs have on the device, and what they have done.

type counters struct {
	qps, regions, posted, failed        atomic.Uint64
	sends, receives                     atomic.Uint64
	retriesExceeded, rnrRetriesExceeded atomic.Uint64
	pastPackets                         atomic.Uint64 // of the queue pairs that are destroyed
}

func (n *counters) count(done []qp.Completion) {
	for i := range done {
		switch c := &done[i]; c.Status {
		case qp.Success:
			if c.Op >= qp.CompletedRecv {
				n.receives.Add(1)
			}
		case qp.Flushed:
		case qp.RetryExceeded:
			n.retriesExceeded.Add(1)
		case qp.RNRRetryExceeded:
			n.rnrRetriesExceeded.Add(1)
		default:
			n.failed.Add(1)
		}
	}
}

// Describe fills in the device's identity, state and counters, and if asked for its resources.
func (d *Device) Describe(s *status.Device, withResources bool) {
	s.GUID, s.Capabilities, s.State = d.GUID(), allFlags, d.State()
	n := &d.counters
	retries, rnrRetries := n.retriesExceeded.Load(), n.rnrRetriesExceeded.Load()
	s.Counters.Add(status.Counters{
		status.QueuePairsCreated: n.qps.Load(), status.RegionsRegistered: n.regions.Load(), status.RequestsPosted: n.posted.Load(),
		status.RequestsFailed: n.failed.Load() + retries + rnrRetries, status.RetriesExceeded: retries, status.RNRRetriesExceeded: rnrRetries,
		status.Sends: n.sends.Load(), status.Receives: n.receives.Load(), status.LinkDowned: d.downs.Load(),
	})
	if !withResources {
		return
	}
	for _, c := range d.openContexts() {
		c.list(&s.Resources)
	}
	s.Counters[status.QPPackets] = n.pastPackets.Load()
	for _, q := range s.QueuePairs {
		s.Counters[status.QPPackets] += q.PacketsSent + q.PacketsReceived
	}
}

func (d *Device) openContexts() []*context {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.SortedFunc(maps.Keys(d.contexts), func(a, b *context) int { return cmp.Compare(a.number, b.number) })
}

func (c *context) list(to *status.Resources) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	if c.released {
		return
	}
	describe := func(h abi.Handle, d *domain, users int) status.Object {
		o := status.Object{PID: c.owner.PID, Program: c.owner.Name, Number: uint32(h), Context: uint32(c.number), Users: users}
		if d != nil {
			o.PD = uint32(d.handle)
		}
		return o
	}
	to.Contexts = append(to.Contexts, describe(c.number, nil, 0))
	for _, h := range slices.Sorted(maps.Keys(c.objects)) {
		switch o := c.objects[h].(type) {
		case *domain:
			to.PDs = append(to.PDs, describe(h, nil, o.users))
		case *completionQueue:
			to.CQs = append(to.CQs, status.CQ{Object: describe(h, nil, o.users), Entries: o.size})
		case *sharedQueue:
			to.SRQs = append(to.SRQs, describe(h, o.domain, 0))
		case *region:
			to.Regions = append(to.Regions, status.Region{
				Object: describe(h, o.domain, 0), Key: o.key(), Addr: uint64(o.start), Length: o.Remote().Length, Access: o.access.String(),
			})
		case *queuePair:
			to.QueuePairs = append(to.QueuePairs, o.describe(describe(h, o.domain, 0)))
		}
	}
}

func (q *queuePair) describe(o status.Object) status.QP {
	state, stats := q.State(), q.Stats()
	s := status.QP{
		Object: o, QPN: q.QPN(), Type: q.typ.String(), TypeNumber: uint8(q.typ), State: state.String(), StateNumber: uint8(state),
		PeerQPN: q.shown.DestQPN, PacketsSent: stats.PacketsSent, PacketsReceived: stats.PacketsReceived,
	}
	if s.SendPSN, s.RecvPSN = q.psns(); q.shown.Dest.IsGlobal != 0 {
		s.Peer = q.shown.Dest.DGID.Addr()
	}
	return s
}
