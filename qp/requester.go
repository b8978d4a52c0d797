package qp

import (
	"errors"
	"time"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet"
)

const (
	wordSize = 8

	// minWeight is the least that a packet counts in a window, since even an empty
	// one takes room in the peer's socket.
	minWeight = 512
)

// A requester is the sending half of a queue pair.
//
// In the send queue, head <= cursor <= started <= posted: the oldest request that
// has not completed, the one that next belongs to, and the first not yet given
// its packet numbers. Among packets, unacked <= next <= high: the oldest not
// acknowledged, the one to send now, and the first never sent.
type requester struct {
	head, cursor, started, posted uint64
	unacked, next, high           seq

	// fetches holds the end of each outstanding READ, atomic or FLUSH packet. A
	// long READ is asked for in pieces, and a retry must keep to their bounds.
	fetches []seq

	inFlight int // the weight of the packets from unacked to next
	forgiven int // the part of that no longer charged to the peer's budget
	window   window
	share    *engine.Share
	joined   bool           // the peer's packets come in large batches, and the window is small
	draining bool           // EventSQDrained is owed
	word     [wordSize]byte // the result of an atomic, on its way to the SGL

	// Sent since an ACK was last asked for.
	unaskedWeight, unaskedMessages int

	recovery
}

func (m *machine) startRequester() {
	if m.typ == RC {
		m.req.window = newWindow(m.set.mtu, m.port.Host.Window)
		m.req.share = m.port.Share(m.set.route.Dst)
	}
}

func (m *machine) psnOf(s seq) packet.PSN { return m.set.sendPSN.Add(int(s & seq(packet.MaxPSN))) }

// A pass is what one call of sendRequests may still send.
type pass struct {
	limit  int // on inFlight
	budget int // in bytes
	resent uint64
}

// sendRequests sends from the cursor until something holds it back, and reports
// whether that was just the end of its turn.
func (m *machine) sendRequests() (more bool) {
	r := &m.req
	if r.cursor < r.posted || r.share != nil {
		p := pass{limit: m.allowance(), budget: burst}
		for !m.turnIsOver(p.budget) && m.sendNext(&p) {
		}
		more = m.turnIsOver(p.budget)
		m.endPass(&p)
	}
	if r.draining && r.head == r.started {
		r.draining = false
		m.raise(EventSQDrained, nil)
	}
	return more
}

// allowance returns how much may be in flight now.
func (m *machine) allowance() int {
	r := &m.req
	if m.typ != RC {
		return burst
	}
	want := r.inFlight
	if m.now >= r.rnrUntil {
		end := r.posted
		if m.state.get() == SQD {
			end = r.started
		}
		for i := r.cursor; i < end && want < r.window.size; i++ {
			// Twice the length covers rounding up to whole packets, and minWeight.
			want += 2*int(min(m.sq.at(i).length, uint32(r.window.size))) + minWeight
		}
		want = min(want, r.window.size)
	}
	return r.forgiven + r.share.Request(r.inFlight-r.forgiven, max(0, want-r.forgiven))
}

func (m *machine) endPass(p *pass) {
	r := &m.req
	if p.resent > 0 {
		m.port.Count(func(c *engine.Counters) { c.Retransmitted += p.resent })
	}
	if r.unaskedWeight > 0 {
		m.askForACK()
	}
	m.retire()
	if r.share != nil {
		r.share.Settle(r.inFlight - r.forgiven)
	}
}

// askForACK marks the last packet of a pass, since nothing may follow for a while.
func (m *machine) askForACK() {
	r := &m.req
	r.unaskedWeight, r.unaskedMessages = 0, 0
	if datagram := m.out.Last(); datagram != nil {
		link.SetAckReq(datagram)
		r.asked(r.next-1, m.now)
		return
	}
	// It left when the next packet was begun, and the request at the cursor then
	// failed. Those before that one still need their answer.
	for i := r.cursor; i > r.head; i-- {
		w := m.sq.at(i - 1)
		if w.class == classFetch || w.class == classPush && m.putRequest(w, w.end-1, w.end, true) {
			return
		}
	}
}

// sendNext takes one step at the cursor, and reports whether it could.
func (m *machine) sendNext(p *pass) bool {
	r := &m.req
	if r.cursor == r.posted || m.now < r.rnrUntil {
		return false
	}
	w := m.sq.at(r.cursor)
	if r.cursor == r.started && !m.start(w, p) {
		return false
	}
	if w.err != nil {
		return false
	}
	for r.next < w.end {
		if m.turnIsOver(p.budget) || !m.sendPacket(w, p) {
			return false
		}
	}
	r.cursor++
	return true
}

// start gives w its packet numbers, or carries it out if it is local. It reports
// false if w must wait.
func (m *machine) start(w *sendWQE, p *pass) bool {
	r := &m.req
	switch {
	case m.state.get() == SQD && !w.withdrawn():
		return false
	case w.flags&Fence != 0 && len(r.fetches) > 0 && !w.withdrawn():
		return false
	case w.class == classFetch && len(r.fetches) >= max(1, m.set.initiatorDepth):
		return false
	case w.class != classLocal && !r.fits(1, p):
		return false // it can still be withdrawn
	}
	r.started++
	w.first, w.end, w.weight = r.high, r.high, minWeight
	if w.withdrawn() {
		return true
	}
	if w.err = m.vet(w); w.err != nil || w.class == classLocal {
		return true
	}
	w.end++
	if m.typ != UD && (w.class == classPush || w.op == Read) {
		w.end = w.first + m.packetsFor(w.length)
		w.weight = max(minWeight, int32(min(w.length, uint32(m.set.mtu))))
		if w.op == Read && r.joined {
			// The window allows for lone datagrams, which take twice their size in a socket.
			w.weight -= w.weight / 3
		}
	}
	return true
}

func (w *sendWQE) withdrawn() bool { return w.abandoned && w.class == classLocal }

// fits reports whether weight more may be sent. Whatever is allowed at all is
// enough for one packet, or a small window would never move.
func (r *requester) fits(weight int, p *pass) bool {
	return r.inFlight+weight <= p.limit || r.inFlight == 0 && p.limit > 0
}

// vet returns the error that w fails with before any of it is sent.
func (m *machine) vet(w *sendWQE) *Error {
	if intercept := m.port.Host.Intercept; intercept != nil {
		if err := m.intercept(w, intercept); err != nil {
			return err
		}
	}
	var (
		status Status
		err    error
	)
	switch {
	case w.op == BindWindow:
		status, err = WindowBindError, m.dma.Bind(&w.rare.bind)
	case w.op == LocalInvalidate:
		status, err = LocalOperationError, m.dma.Invalidate(packet.RKeyFromUint32(w.imm))
	case w.op.isAtomic() && w.length != wordSize:
		return failure(LocalLengthError, "%v needs a local buffer of 8 bytes, not %d", w.op, w.length)
	case w.class == classFetch && m.set.initiatorDepth == 0:
		return failure(LocalOperationError, "%v needs an InitiatorDepth above 0", w.op)
	case m.typ == UD && w.length > uint32(w.rare.to.route.MTU):
		return failure(LocalLengthError, "a datagram of %d bytes is over the path MTU of %d", w.length, w.rare.to.route.MTU)
	case w.class == classPush && len(w.sgl.spans) > 1:
		status, err = LocalProtectionError, m.dma.Check(w.sgl.spans, engine.MayWait)
	}
	if err != nil {
		return &Error{Status: status, Cause: err}
	}
	return nil
}

var errInjected = errors.New("injected by the test network")

func (m *machine) intercept(w *sendWQE, ask func(engine.Request) engine.Fault) *Error {
	peer := m.set.peer
	if m.typ == UD {
		peer.Addr, peer.QPN = w.rare.to.route.Dst, w.rare.to.qpn
	}
	fault := ask(engine.Request{QPN: m.port.QPN, ID: w.id, Op: uint8(w.op), Peer: peer.Addr, PeerQPN: peer.QPN})
	if fault.Status == 0 {
		return nil
	}
	w.needRare().fault, w.doomed = fault, true
	if fault.After {
		return nil
	}
	return &Error{Status: Status(fault.Status), Cause: errInjected}
}

// sendPacket sends packet next, which belongs to w, if it may.
func (m *machine) sendPacket(w *sendWQE, p *pass) bool {
	r := &m.req
	end, ask := r.next+1, true
	if w.class == classFetch {
		if end = m.fetchEnd(w, p); end == r.next {
			return false
		}
	}
	weight := int(end-r.next) * int(w.weight)
	if !r.fits(weight, p) {
		return false
	}
	endsMessage := 0
	if end == w.end {
		endsMessage = 1
	}
	if w.class == classPush {
		// An ACK must come well before the window or the send queue runs dry.
		ask = m.typ == RC && (2*(r.unaskedWeight+weight) >= r.window.size || 2*uint64(r.unaskedMessages+endsMessage) >= m.sq.depth)
	}
	if !m.putRequest(w, r.next, end, ask) {
		return false
	}
	p.budget -= int(w.weight)
	if m.typ != RC {
		r.unacked, r.next, r.high = end, end, end
		return true
	}
	r.unaskedWeight, r.unaskedMessages = r.unaskedWeight+weight, r.unaskedMessages+endsMessage
	if ask {
		r.asked(r.next, m.now)
	}
	if r.next < r.high {
		p.resent++
	} else if r.high = end; w.class == classFetch {
		r.fetches = append(r.fetches, end)
	}
	if r.next == r.unacked {
		r.waitFrom(m.now)
	}
	r.next, r.inFlight = end, r.inFlight+weight
	return true
}

// fetchEnd returns the end of the piece of w that starts at next, or next itself
// if none may be asked for yet.
func (m *machine) fetchEnd(w *sendWQE, p *pass) seq {
	r := &m.req
	if r.next < r.high {
		return r.pieceEnd(r.next)
	}
	if len(r.fetches) >= m.set.initiatorDepth {
		return r.next
	}
	// Two pieces to a window, so that one is asked for while the other arrives.
	size := min(p.limit, r.window.size/min(2, m.set.initiatorDepth))
	n := max(1, size/int(w.weight))
	// A batch has one size of packet, so the First goes with one Middle and the Last
	// alone. The Middles between had best fill their batches.
	const apart = 3
	full := link.Segments(packet.RCReadResponseMiddle.Len(m.set.mtu))
	if r.joined && n > apart+full && seq(n) < w.end-r.next {
		n -= (n - apart) % full
	}
	return min(w.end, r.next+seq(n))
}

// pieceEnd returns the end of the outstanding fetch that covers s.
func (r *requester) pieceEnd(s seq) seq {
	for _, end := range r.fetches {
		if end > s {
			return end
		}
	}
	return s
}

// putRequest emits the packet of w that is numbered s and reaches up to end. If
// its data cannot be read, it sets w.err and reports false.
func (m *machine) putRequest(w *sendWQE, s, end seq, ackReq bool) bool {
	info, mtu := &opcodes[w.op], m.set.mtu
	offset := uint32(s-w.first) * uint32(mtu)
	op, size, last := info.only, 0, end == w.end
	switch {
	case w.op == AtomicWrite:
		size = wordSize
	case w.class == classFetch:
	case last && s == w.first:
		size = int(w.length)
	case last:
		op, size = info.last, int(w.length-offset)
	case s == w.first:
		op, size = info.first, mtu
	default:
		op, size = info.middle, mtu
	}
	p := m.compose(op|packet.Opcode(m.typ.transport()), m.psnOf(s))
	p.AckReq = ackReq
	if last || s == w.first || w.class == classFetch {
		m.describe(p, w, offset, end)
	}
	if err := m.dma.Gather(m.emit(p, size), w.sgl.spans, int(offset), engine.MayWait); err != nil {
		m.retract(p, size)
		w.err = &Error{Status: LocalProtectionError, Cause: err}
		return false
	}
	if w.op == Flush && s < m.req.high {
		m.out.RepeatAsRxe() // the first may have gone unanswered because the peer is rxe
	}
	return true
}

// describe fills in whichever extension headers p has.
func (m *machine) describe(p *packet.Packet, w *sendWQE, offset uint32, end seq) {
	p.RETH.Addr, p.RETH.RKey, p.RETH.Length = w.addr, w.key, w.length
	p.ImmDt.Value, p.IETH.RKey = w.imm, packet.RKeyFromUint32(w.imm)
	switch w.op {
	case Read:
		if end < w.end {
			p.RETH.Length = uint32(end-w.first) * uint32(m.set.mtu)
		}
		p.RETH.Addr, p.RETH.Length = w.addr+uint64(offset), p.RETH.Length-offset
	case CompareSwap, FetchAdd:
		p.AtomicETH = packet.AtomicETH{Addr: w.addr, RKey: w.key, SwapAdd: w.operand, Compare: w.compare}
	case Flush:
		p.FETH = packet.FETH{Placement: w.placement, Selectivity: w.selectivity}
	case WriteImm, Send, SendImm, SendInvalidate:
		p.Solicited = w.flags&Solicited != 0 && end == w.end
	}
	if m.typ == UD {
		m.addressDatagram(p, &w.rare.to)
	}
}

// asked notes that packet s will be answered, and times it if it is a fresh one.
func (r *requester) asked(s seq, now time.Duration) {
	r.unaskedWeight, r.unaskedMessages = 0, 0
	if !r.rtt.timing && s >= r.ambiguous {
		r.rtt.start(s, now)
	}
}
