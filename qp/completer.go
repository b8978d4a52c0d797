package qp

import (
	"encoding/binary"
	"slices"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/packet"
)

// receiveResponse handles an ACK, a NAK, or the result of a fetch.
func (m *machine) receiveResponse(p *packet.Packet) {
	r := &m.req
	s := r.unacked + seq(p.PSN.Sub(m.psnOf(r.unacked)))
	m.seen.noteResponse(p, s, r)
	if s < r.unacked || s >= r.high {
		drop(m, packet.DropStaleResponse, m.psnOf(r.unacked), p.PSN)
		return
	}
	plain, syndrome := p.Opcode == packet.RCAcknowledge, p.AETH.Syndrome
	if plain && !syndrome.IsACK() && !syndrome.IsRNR() {
		m.port.Count(func(c *engine.Counters) { c.NAKsReceived++ })
	}

	// Any response vouches for the SENDs and WRITEs before it, an ACK for its own too.
	through, probed := s, r.probing && s == r.unacked
	if plain && syndrome.IsACK() {
		through++
	}
	if !m.acknowledged(through) {
		if m.state.get() != Err {
			drop(m, packet.DropOutOfSequence, m.psnOf(r.unacked), p.PSN)
			m.repair()
		}
		return
	}
	switch {
	case !plain:
		m.receiveResult(p, m.sq.at(r.head))
	case syndrome.IsACK():
		// The peer has no more than the probe, so what came after that was lost.
		if probed && r.unacked < r.next {
			m.lost()
		}
	case syndrome.IsRNR():
		m.receiverNotReady(syndrome.RNRDelay())
	case syndrome == packet.NAKSequence:
		m.repair()
	default:
		m.failHead(m.explainNAK(syndrome))
	}
}

// acknowledged takes the packets before end as delivered. It reports false if a
// fetch among them still lacks its result, or the queue pair has failed.
func (m *machine) acknowledged(end seq) bool {
	r := &m.req
	for r.unacked < end && r.head < r.started {
		w := m.sq.at(r.head)
		if w.class == classFetch {
			return false
		}
		m.advance(w, min(end, w.end))
	}
	return m.state.get() != Err
}

// advance moves unacked up to end, within w, which is the oldest request.
func (m *machine) advance(w *sendWQE, end seq) {
	r := &m.req
	weight := int(min(end, r.next)-r.unacked) * int(w.weight)
	r.inFlight, r.forgiven = r.inFlight-weight, max(0, r.forgiven-weight)
	r.window.grow(weight, &r.rtt)
	m.seen.largest = max(m.seen.largest, int(min(w.length, uint32(m.set.mtu))))
	r.unacked, r.next = end, max(r.next, end)
	if len(r.fetches) > 0 && r.fetches[0] <= end {
		r.fetches = slices.Delete(r.fetches, 0, 1)
	}
	m.progressed()
	m.retire()
}

// receiveResult handles the response that w, the oldest request, is waiting for.
func (m *machine) receiveResult(p *packet.Packet, w *sendWQE) {
	r := &m.req
	data, offset := p.Payload, uint32(r.unacked-w.first)*uint32(m.set.mtu)
	want, size := packet.OpReadResponse, 0
	switch w.op {
	case Read:
		size = int(min(w.length-offset, uint32(m.set.mtu)))
	case CompareSwap, FetchAdd:
		want = packet.OpAtomicAcknowledge
		data = binary.NativeEndian.AppendUint64(r.word[:0], p.AtomicAckETH.Original)
	}
	// A resumed READ may start over with a First, or go on with a Middle.
	if w.class != classFetch || p.Opcode.Operation() != want || !p.AETH.Syndrome.IsACK() ||
		len(p.Payload) != size || p.Opcode.IsLast() != (r.unacked+1 == r.fetches[0]) {
		drop(m, packet.DropBadResponse, w.op, p.Opcode)
		m.failHead(m.explainBadResponse(p, w, size))
		return
	}
	if !w.abandoned {
		if err := m.dma.Scatter(w.sgl.spans, int(offset), data); err != nil {
			m.failHead(&Error{Status: LocalProtectionError, Cause: err})
			return
		}
	}
	m.advance(w, r.unacked+1)
}

// retire completes the requests that are done, in order.
func (m *machine) retire() {
	r := &m.req
	for r.head < r.started {
		switch w := m.sq.at(r.head); {
		case w.err != nil:
			m.failHead(w.err)
		case w.end > r.unacked:
			return
		case w.doomed:
			m.failHead(&Error{Status: Status(w.rare.fault.Status), Cause: errInjected})
		default:
			m.completeHead(nil)
		}
	}
}

// failHead fails the oldest request, and with it the send queue.
func (m *machine) failHead(err *Error) {
	if w := m.sq.at(m.req.head); w.doomed && w.rare.fault.Struck != nil {
		w.rare.fault.Struck()
	}
	err.Sent = m.headWasSent()
	m.completeHead(err)
	if m.typ == RC {
		m.fail(err)
		return
	}
	m.state.set(SQE)
	m.cause = err
	m.flushSends()
}

// wasSent reports whether any packet of w, the request at index, has left.
func (r *requester) wasSent(index uint64, w *sendWQE) bool {
	return index < r.started && w.first < min(w.end, r.high)
}

func (m *machine) headWasSent() bool { return m.req.wasSent(m.req.head, m.sq.at(m.req.head)) }

// completeHead ends the oldest request, with success if err is nil.
func (m *machine) completeHead(err *Error) {
	r := &m.req
	w := m.sq.at(r.head)
	if c := w.call; c != nil {
		c.sent = c.sent || m.headWasSent()
		if c.err == nil {
			c.err = err
		}
		if c.pending--; c.pending == 0 {
			m.results.calls, m.results.any = append(m.results.calls, c), true
		}
	} else if !w.abandoned && (err != nil || w.flags&Signaled != 0) {
		m.report(&m.results.sends, Completion{ID: w.id, Op: opcodes[w.op].completion, Len: int(w.length)}, false, err)
	}
	w.release()
	r.head++
	r.cursor, r.started = max(r.cursor, r.head), max(r.started, r.head)
}

// flushSends ends every posted request, because of m.cause.
func (m *machine) flushSends() {
	r := &m.req
	for r.head < r.posted {
		m.completeHead(&Error{Status: Flushed, Sent: m.headWasSent(), Cause: m.cause})
	}
	r.unacked, r.next, r.fetches = r.high, r.high, nil
	r.inFlight, r.forgiven, r.unaskedWeight, r.rnrUntil, r.draining = 0, 0, 0, 0, false
}
