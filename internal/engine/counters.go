package engine

import (
	"fmt"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/goroce/roce/internal/verbs"
	"github.com/goroce/roce/packet"
)

// Counters mirrors qp.Counters, which documents the fields.
type Counters struct {
	PacketsSent     uint64
	BytesSent       uint64
	PacketsReceived uint64
	BytesReceived   uint64
	Retransmitted   uint64
	Probes          uint64
	Timeouts        uint64
	NAKsSent        uint64
	NAKsReceived    uint64
	RNRNAKsSent     uint64
	RNRWaits        uint64
	CNPsSent        uint64
	CNPsReceived    uint64
	Drops           map[packet.DropReason]uint64
}

// incidents lists the fields in the order of [verbs.Incident].
func (c *Counters) incidents() [verbs.Incidents]*uint64 {
	return [...]*uint64{&c.Retransmitted, &c.Probes, &c.Timeouts, &c.NAKsSent, &c.NAKsReceived, &c.RNRNAKsSent, &c.RNRWaits, &c.CNPsSent, &c.CNPsReceived}
}

// Add adds all of other to c.
func (c *Counters) Add(other Counters) {
	c.PacketsSent, c.BytesSent = c.PacketsSent+other.PacketsSent, c.BytesSent+other.BytesSent
	c.PacketsReceived, c.BytesReceived = c.PacketsReceived+other.PacketsReceived, c.BytesReceived+other.BytesReceived
	for i, n := range other.incidents() {
		*c.incidents()[i] += *n
	}
	for reason, n := range other.Drops {
		c.addDrops(reason, n)
	}
}

func (c *Counters) addDrops(reason packet.DropReason, n uint64) {
	if c.Drops == nil {
		c.Drops = make(map[packet.DropReason]uint64)
	}
	c.Drops[reason] += n
}

type traffic struct {
	packetsSent, bytesSent, packetsReceived, bytesReceived atomic.Uint64
}

// A tally counts incidents and drops. It takes no lock, so that a flood of bad packets on one
// socket does not slow the readers of the others.
type tally struct {
	incidents [verbs.Incidents]atomic.Uint64
	drops     table[packet.DropReason, dropCount]
}

type dropCount struct {
	total atomic.Uint64
	log   gate
}

func (t *tally) drop(reason packet.DropReason) *dropCount {
	count := t.drops.get(reason)
	if count == nil {
		count = t.drops.getOrPut(reason, new(dropCount))
	}
	count.total.Add(1)
	return count
}

// A gate lets something happen at most once in some time.
type gate struct{ next atomic.Int64 }

func (g *gate) isOpen(now, gap time.Duration) bool {
	next := g.next.Load()
	return now >= time.Duration(next) && g.next.CompareAndSwap(next, int64(now+gap))
}

func (t *tally) snapshot() (c Counters) {
	for i, field := range c.incidents() {
		*field = t.incidents[i].Load()
	}
	for reason, count := range t.drops.all() {
		if n := count.total.Load(); n > 0 {
			c.addDrops(reason, n)
		}
	}
	return c
}

// Counters returns the totals of the device, past queue pairs included.
func (e *Engine) Counters() Counters {
	c := e.tally.snapshot()
	c.PacketsSent, c.BytesSent = e.traffic.packetsSent.Load(), e.traffic.bytesSent.Load()
	c.PacketsReceived, c.BytesReceived = e.traffic.packetsReceived.Load(), e.traffic.bytesReceived.Load()
	return c
}

// InUse returns how many queue pairs, and regions and windows, exist.
func (e *Engine) InUse() (qps, regions int) {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.slotCount, int(e.regions.Load())
}

// Counters returns what was counted on s, which leaves out its traffic.
func (s *Slot) Counters() Counters { return s.tally.snapshot() }

// Count counts n incidents of a kind, for s and for its device.
func (s *Slot) Count(kind verbs.Incident, n uint64) {
	s.tally.incidents[kind].Add(n)
	s.Engine.tally.incidents[kind].Add(n)
}

// Drop is [Engine.Drop] for a packet of s's.
func (s *Slot) Drop(d packet.Drop) {
	d.QPN = s.QPN
	s.tally.drop(d.Reason)
	s.Engine.Drop(d)
}

// Drop counts, logs and reports a packet that is dropped or refused.
func (e *Engine) Drop(d packet.Drop) {
	count := e.tally.drop(d.Reason)
	if e.OnDrop != nil {
		e.OnDrop(d)
	}
	if entry := e.Log.Check(levelFor(d.Reason), "packet dropped"); entry != nil && count.log.isOpen(e.Clock.Now(), time.Second) {
		entry.Write(zap.String("reason", string(d.Reason)), zap.Stringer("peer", d.Peer), zap.Stringer("qp", d.QPN),
			zap.String("expected", d.Expected), zap.String("actual", d.Actual))
	}
}

// Detail fills in d's expected and actual values, if anybody will read them.
func Detail[E, A any](e *Engine, d packet.Drop, expected E, actual A) packet.Drop {
	if e.WantsDetail(d.Reason) {
		d.Expected, d.Actual = fmt.Sprint(expected), fmt.Sprint(actual)
	}
	return d
}

// WantsDetail reports whether anybody will read the details of a drop.
func (e *Engine) WantsDetail(reason packet.DropReason) bool {
	return e.OnDrop != nil || e.Log.Core().Enabled(levelFor(reason))
}

// levelFor keeps the ordinary aftermath of loss and teardown out of warnings.
func levelFor(reason packet.DropReason) zapcore.Level {
	switch reason {
	case packet.DropOutOfSequence, packet.DropDuplicate, packet.DropStaleResponse,
		packet.DropNoReceive, packet.DropQPState, packet.DropUnknownQP, packet.DropUnknownSession, packet.DropReplayed:
		return zap.DebugLevel
	default:
		return zap.WarnLevel
	}
}
