package engine

import (
	"fmt"
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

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

// traffic is counted apart from the tally, which takes a lock.
type traffic struct {
	packetsSent, bytesSent, packetsReceived, bytesReceived atomic.Uint64
}

// A tally counts what is rare.
type tally struct {
	mu       sync.Mutex
	counters Counters
}

func (t *tally) count(add func(*Counters)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	add(&t.counters)
}

func (t *tally) drop(reason packet.DropReason) {
	t.count(func(c *Counters) {
		if c.Drops == nil {
			c.Drops = make(map[packet.DropReason]uint64)
		}
		c.Drops[reason]++
	})
}

func (t *tally) snapshot() Counters {
	t.mu.Lock()
	defer t.mu.Unlock()
	c := t.counters
	c.Drops = maps.Clone(c.Drops)
	return c
}

// Counters returns the totals of the device, past queue pairs included.
func (h *Host) Counters() Counters {
	c := h.tally.snapshot()
	c.PacketsSent, c.BytesSent = h.traffic.packetsSent.Load(), h.traffic.bytesSent.Load()
	c.PacketsReceived, c.BytesReceived = h.traffic.packetsReceived.Load(), h.traffic.bytesReceived.Load()
	return c
}

// InUse returns how many queue pairs, and regions and windows, exist.
func (h *Host) InUse() (qps, regions int) {
	h.mu.RLock()
	defer h.mu.RUnlock()
	return len(h.ports), int(h.regions.Load())
}

// Counters returns what was counted on p, which leaves out its traffic.
func (p *Port) Counters() Counters { return p.tally.snapshot() }

// Count applies add to the counters of p and of its device.
func (p *Port) Count(add func(*Counters)) {
	p.tally.count(add)
	p.Host.tally.count(add)
}

// Drop is [Host.Drop] for a packet of p's.
func (p *Port) Drop(d packet.Drop) {
	d.QPN = p.QPN
	p.tally.drop(d.Reason)
	p.Host.Drop(d)
}

// Drop counts, logs and reports a packet that is dropped or refused.
func (h *Host) Drop(d packet.Drop) {
	h.tally.drop(d.Reason)
	if h.OnDrop != nil {
		h.OnDrop(d)
	}
	if entry := h.Log.Check(levelFor(d.Reason), "packet dropped"); entry != nil && h.logged.allow(d.Reason, h.Now()) {
		entry.Write(zap.String("reason", string(d.Reason)), zap.Stringer("peer", d.Peer), zap.Stringer("qp", d.QPN),
			zap.String("expected", d.Expected), zap.String("actual", d.Actual))
	}
}

// Detail fills in d's expected and actual values, if anybody will read them.
func Detail[E, A any](h *Host, d packet.Drop, expected E, actual A) packet.Drop {
	if h.wantsDetail(d.Reason) {
		d.Expected, d.Actual = fmt.Sprint(expected), fmt.Sprint(actual)
	}
	return d
}

func (h *Host) wantsDetail(reason packet.DropReason) bool {
	return h.OnDrop != nil || h.Log.Core().Enabled(levelFor(reason))
}

// levelFor keeps the ordinary aftermath of loss and teardown out of warnings.
func levelFor(reason packet.DropReason) zapcore.Level {
	switch reason {
	case packet.DropOutOfSequence, packet.DropDuplicate, packet.DropStaleResponse,
		packet.DropNoReceive, packet.DropQPState, packet.DropUnknownQP:
		return zap.DebugLevel
	default:
		return zap.WarnLevel
	}
}

// A logLimiter lets each reason into the log once a second.
type logLimiter struct {
	mu   sync.Mutex
	next map[packet.DropReason]time.Duration
}

func (l *logLimiter) allow(reason packet.DropReason, now time.Duration) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if now < l.next[reason] {
		return false
	}
	if l.next == nil {
		l.next = make(map[packet.DropReason]time.Duration)
	}
	l.next[reason] = now + time.Second
	return true
}
