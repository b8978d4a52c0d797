package qp

import (
	"cmp"
	"time"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/sched"
	"github.com/goroce/roce/internal/verbs"
	"github.com/goroce/roce/packet"
)

// A machine is the protocol of one queue pair: a requester, which sends requests and
// takes their responses, and a responder, which serves the peer's. It has no goroutine,
// clock or socket. A step (step.go) hands it the time, the new posts and the packets
// that have arrived, has the path pull packets from its two halves, and collects its
// results.
type machine struct {
	common
	req  requester
	resp responder

	flushed bool // the entry to ERR has been dealt with
}

// reset returns to RESET. Nothing may be outstanding.
func (m *machine) reset() {
	m.set, m.flushed, m.selective = defaultSettings(m.slot.Engine), false, false
	m.shown.reset(m.set)
	m.setState(Reset, nil)
	m.req.reset()
	m.resp.reset()
}

// enter makes a checked transition to a state other than RESET and ERR.
func (m *machine) enter(to State, next settings) {
	from := m.state
	m.flush()
	m.set = next
	m.shown.setSettings(next)
	m.setState(to, nil)
	if to == RTR {
		m.resp.psn = next.peer.PSN
	}
	if to == SQD && from == RTS {
		m.req.draining = true
	}
	if m.req.unacked == m.req.high {
		m.req.refillRetries()
	}
}

// flush ends the requests that the state does not allow to run: the sends in SQE, and
// everything in ERR. It follows whatever may have caused a failure.
func (m *machine) flush() {
	if m.state == SQE || m.state == Err {
		m.req.flush()
	}
	if m.state != Err {
		return
	}
	m.resp.flush()
	if !m.flushed && m.resp.sharesQueue() && !m.results.discard {
		m.raise(EventLastWQE, nil)
	}
	m.flushed = true
}

// expire acts on the deadlines that have passed.
func (m *machine) expire() {
	m.req.expire()
	m.resp.expire()
}

// deadline returns when the machine next needs a step.
func (m *machine) deadline() time.Duration {
	return min(m.req.deadline(), m.resp.deadline(), cmp.Or(m.resp.ackDue(), sched.Never))
}

// end lets go of every request, with completions unless discard is set.
func (m *machine) end(cause error, discard bool) {
	m.results.discard = discard
	m.fail(cause)
	m.flush()
	m.results.discard = false
	m.dma.UnbindAll()
}

// accept decodes a datagram into p, and reports whether it is this queue pair's business.
func (m *machine) accept(p *packet.Packet, datagram []byte, fromPeer bool) bool {
	c := &m.common
	switch reason := engine.Decode(p, datagram); {
	case reason == packet.DropBadPKey:
		drop(c, reason, packet.DefaultPKey, p.PKey)
	case reason != "":
		drop(c, reason, "a whole packet of version 0 with a known opcode", datagramSummary{p.Opcode, p.Version, len(datagram)})
	case m.state == Err && m.set.isConnection && fromPeer: // which has yet to hear of the end
	case m.state < RTR || m.state == Err || m.state == RTR && p.Opcode.IsResponse():
		drop(c, packet.DropQPState, RTS, m.state)
	case !fromPeer:
		m.req.seen.stranger = m.arrival.Envelope
		drop(c, packet.DropWrongAddress, direction{m.set.route.Dst, m.set.route.Src}, origin(m.arrival.Envelope))
	case p.Opcode.Transport() != m.typ.transport() && (p.Opcode != packet.CongestionNotification || m.typ != RC):
		drop(c, packet.DropWrongTransport, m.typ, p.Opcode)
	default:
		if m.state == RTR && !m.req.seen.heard && m.typ != UD {
			m.raise(EventEstablished, nil)
		}
		m.req.seen.heard = true
		return true
	}
	return false
}

// dispatch hands the packet that was accepted to the half that it is for.
func (m *machine) dispatch(p *packet.Packet, datagram []byte) {
	switch {
	case m.typ == UD:
		m.resp.receiveDatagram(p, datagram)
	case m.typ == UC:
		m.resp.receiveUnreliable(p)
	case p.Opcode.IsResponse():
		m.req.receiveResponse(p, datagram)
	case p.Opcode == packet.CongestionNotification:
		m.slot.Count(verbs.CNPsReceived, 1)
		m.req.news.Marked = true
	default:
		m.resp.receiveRequest(p, datagram)
	}
}

// noteCongestion answers a router's mark on a packet of a live RC connection.
func (m *machine) noteCongestion(op packet.Operation) {
	if op == packet.OpCongestion || op == packet.OpAcknowledge {
		return
	}
	if op == packet.OpReadResponse {
		m.req.news.Marked = true // it is this end that sets the pace of those
	}
	m.resp.oweCNP()
}
