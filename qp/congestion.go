package qp

import (
	"time"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/packet"
)

const (
	initialWindow = 128 << 10

	// minPackets leaves enough behind a lost packet to draw a NAK.
	minPackets = 4

	// cnpSpacing is the least time between two CNPs, as on common NICs.
	cnpSpacing = 50 * time.Microsecond
)

// A window is congestion control: how much may be in flight. It doubles each
// round trip up to a threshold, then grows slowly. A loss costs a whole window,
// since the responder discards what follows it, so growth is gentler than TCP's.
type window struct {
	size, threshold int
	least, most     int
	packet          int // the weight of a full one
	credit          int // acknowledged since the last slow growth
	calmFrom        seq // CNPs count again once this is acknowledged
}

func newWindow(mtu, most int) window {
	weight := max(mtu, minWeight)
	return window{size: min(initialWindow, most), threshold: most, least: min(minPackets*weight, most), most: most, packet: weight}
}

func (w *window) grow(acknowledged int) {
	switch {
	case w.size == w.most:
	case w.size < w.threshold:
		w.size = min(w.size+acknowledged, w.threshold)
	default:
		if w.credit += acknowledged; w.credit >= w.size {
			w.credit = 0
			w.size = min(w.size+w.packet/4+w.size/128, w.most)
		}
	}
}

// shrink answers a loss or a CNP.
func (w *window) shrink() {
	if w.size < w.threshold {
		w.size /= 2 // it has doubled since the packet in question was sent
	} else {
		w.size -= w.size / 4
	}
	w.size = max(w.size, w.least)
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
		r.window.shrink()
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
