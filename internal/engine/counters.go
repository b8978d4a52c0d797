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
func (e *Engine) Counters() Counters {
	c := e.tally.snapshot()
	c.PacketsSent, c.BytesSent = e.traffic.packetsSent.Load(), e.traffic.bytesSent.Load()
	c.PacketsReceived, c.BytesReceived = e.traffic.packetsReceived.Load(), e.traffic.bytesReceived.Load()
	return c
}

// InUse returns how many queue pairs, and regions and windows, exist.
func (e *Engine) InUse() (qps, regions int) {
	e.mu.RLock()
	defer e.mu.RUnlock()
	return len(e.slots), int(e.regions.Load())
}

// Counters returns what was counted on s, which leaves out its traffic.
func (s *Slot) Counters() Counters { return s.tally.snapshot() }

// Count applies add to the counters of s and of its device.
func (s *Slot) Count(add func(*Counters)) {
	s.tally.count(add)
	s.Engine.tally.count(add)
}

// Drop is [Engine.Drop] for a packet of s's.
func (s *Slot) Drop(d packet.Drop) {
	d.QPN = s.QPN
	s.tally.drop(d.Reason)
	s.Engine.Drop(d)
}

// Drop counts, logs and reports a packet that is dropped or refused.
func (e *Engine) Drop(d packet.Drop) {
	e.tally.drop(d.Reason)
	if e.OnDrop != nil {
		e.OnDrop(d)
	}
	if entry := e.Log.Check(levelFor(d.Reason), "packet dropped"); entry != nil && e.logged.allow(d.Reason, e.Clock.Now()) {
		entry.Write(zap.String("reason", string(d.Reason)), zap.Stringer("peer", d.Peer), zap.Stringer("qp", d.QPN),
			zap.String("expected", d.Expected), zap.String("actual", d.Actual))
	}
}

// Detail fills in d's expected and actual values, if anybody will read them.
func Detail[E, A any](e *Engine, d packet.Drop, expected E, actual A) packet.Drop {
	if e.wantsDetail(d.Reason) {
		d.Expected, d.Actual = fmt.Sprint(expected), fmt.Sprint(actual)
	}
	return d
}

func (e *Engine) wantsDetail(reason packet.DropReason) bool {
	return e.OnDrop != nil || e.Log.Core().Enabled(levelFor(reason))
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
