package qp

import (
	"time"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/packet"
)

const (
	initialWindow = 128 << 10

	// minPackets leaves enough behind a lost packet to draw a NAK.
	minPackets = 3

	// After a loss, a window grows by a packet in a round trip of shortTrip, and by
	// more in a shorter one. That cannot hide much of a queue, so its losses are
	// likely random.
	shortTrip = 150 * time.Microsecond

	// waryRounds is for how many round trips a loss is remembered.
	waryRounds = 128

	// cnpSpacing is the least time between two CNPs, as on common NICs.
	cnpSpacing = 50 * time.Microsecond
)

// A window is congestion control: how much may be in flight. It doubles each
// round trip up to a threshold, then changes once in each.
//
// A full queue drops the packets of slow senders at least as often as those of
// fast ones, so losses alone would never even them out. For a while after a loss,
// therefore, a window that is standing in a queue leaks a fixed part of itself,
// which all senders' windows make up for at the same size.
type window struct {
	size, threshold int
	least, most     int
	packet          int // the weight of a full one
	credit          int // acknowledged in this round trip
	wary            int // round trips left of waryRounds
	calmFrom        seq // CNPs count again once this is acknowledged
}

func newWindow(mtu, most int) window {
	weight := max(mtu, minWeight)
	return window{size: min(initialWindow, most), threshold: most, least: min(minPackets*weight, most), most: most, packet: weight}
}

func (w *window) grow(acknowledged int, t *rtt) {
	switch {
	case w.size == w.most:
	case w.size < w.threshold:
		w.size = min(w.size+acknowledged, w.threshold)
	default:
		if w.credit += acknowledged; w.credit >= w.size {
			w.credit, w.wary = w.credit-w.size, max(0, w.wary-1)
			w.size = min(w.size+w.step(t), w.most)
			w.threshold = min(w.threshold, w.size)
		}
	}
}

// step returns the change for one round trip.
func (w *window) step(t *rtt) int {
	if w.wary == 0 {
		return w.packet/4 + w.size/128
	}
	trip := min(max(t.smoothed, shortTrip/3), shortTrip*3/2)
	step := int(time.Duration(w.packet) * shortTrip / trip)
	if t.queued() || w.size < 2*initialWindow { // a latecomer has never seen the queue empty
		step -= w.size / 14
	}
	// A loss wastes a whole window, since the responder discards what follows it.
	// Growing by a small part keeps several round trips between two losses.
	return min(step, w.size/12)
}

// lose answers a loss.
func (w *window) lose() {
	w.wary = waryRounds
	w.shrink(w.least)
}

// mark answers a CNP. Marks reach all senders alike, and need no room for NAKs.
func (w *window) mark() {
	w.wary = 0
	w.shrink(2 * w.packet)
}

func (w *window) shrink(least int) {
	if w.size < w.threshold {
		w.size /= 2 // it has doubled since the packet in question was sent
	} else {
		w.size -= w.size / 4
	}
	w.size = max(w.size, least)
	w.threshold, w.credit = w.size, 0
}

// collapse answers a time-out.
func (w *window) collapse() {
	w.threshold = max(w.threshold/2, w.size/2, w.least)
	w.size = w.least
}

// pause answers an RNR NAK: the path is fine, but a full window would be wasted.
func (w *window) pause() {
	w.threshold = max(w.threshold, w.size)
	w.size = w.least
}

// receiveCongestion handles a CNP, at most one for each window of packets.
func (m *machine) receiveCongestion() {
	m.port.Count(func(c *engine.Counters) { c.CNPsReceived++ })
	m.slowDown()
}

func (m *machine) slowDown() {
	if r := &m.req; r.share != nil && r.unacked >= r.window.calmFrom {
		r.window.calmFrom = r.high + 1
		r.window.mark()
	}
}

// notifyCongestion answers the packet just handled, which a router had marked.
func (m *machine) notifyCongestion() {
	op, state := m.in.Opcode.Operation(), m.state.get()
	if m.typ != RC || state < RTR || state == Err || op == packet.OpCongestion || op == packet.OpAcknowledge {
		return
	}
	if op == packet.OpReadResponse {
		m.slowDown() // it is this end that sets the pace of those
	}
	if m.now >= m.resp.nextCNP {
		m.resp.nextCNP = m.now + cnpSpacing
		p := m.compose(packet.CongestionNotification, 0)
		p.BECN = true
		m.emit(p, 0)
		m.port.Count(func(c *engine.Counters) { c.CNPsSent++ })
	}
}
