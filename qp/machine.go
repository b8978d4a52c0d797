package qp

import (
	"net/netip"
	"time"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
)

// A machine is the protocol of one queue pair. It has no goroutine, clock or
// socket: its driver sets now and req.posted, calls receive, expire and transmit,
// and collects packets from out and the rest from results.
//
// The requester (requester.go) sends requests, the completer (completer.go) takes
// their responses, and the responder (responder.go) serves the peer's.
type machine struct {
	typ          Type
	port         *engine.Port
	dma, recvDMA *mr.DMA
	sq           *sendQueue
	rq           *recvQueue

	state    atomicState
	persists bool  // the peer has asked for a persistent FLUSH, so later steps may wait for a disk
	cause    error // of ERR or SQE
	set      settings
	now      time.Duration
	req      requester
	resp     responder
	seen     evidence

	in, next packet.Packet // being handled, and being built
	from     *link.Path    // of in
	raw      []byte        // in, encoded
	scratch  []byte
	out      engine.Writer
	results  results

	packetsReceived, bytesReceived uint64
}

// results are what the machine has for the application.
type results struct {
	any             bool
	sends, receives completions
	calls           []*call
	events          []Event
	discard         bool // requests end without completions
}

type completions struct {
	list   []Completion
	urgent bool
}

func (c *completions) pushTo(cq *CQ) {
	if len(c.list) > 0 {
		cq.push(c.list, c.urgent)
		c.list, c.urgent = c.list[:0], false
	}
}

// report adds c to one of the two lists, as failed if err is set.
func (m *machine) report(to *completions, c Completion, solicited bool, err *Error) {
	if m.results.discard {
		return
	}
	if err != nil {
		c = Completion{ID: c.ID, Op: c.Op, Status: err.Status, Err: err}
	}
	c.QPN = m.port.QPN
	to.list, to.urgent = append(to.list, c), to.urgent || solicited || err != nil
	m.results.any = true
}

func (m *machine) raise(event EventType, cause error) {
	m.results.events, m.results.any = append(m.results.events, Event{Type: event, Err: cause}), true
}

// reset returns to RESET. Nothing may be outstanding.
func (m *machine) reset() {
	m.state.set(Reset)
	m.cause, m.out.Err, m.persists, m.set = nil, nil, false, defaultSettings(m.port.Host)
	n := m.req.posted
	m.req, m.resp = requester{head: n, cursor: n, started: n, posted: n}, responder{}
	m.seen = evidence{badICRCs: m.port.Counters().Drops[packet.DropBadICRC]}
}

// enter makes a checked transition to a state other than RESET and ERR.
func (m *machine) enter(to State, next settings) {
	from := m.state.get()
	if from == SQE {
		m.flushSends()
	}
	m.set, m.cause = next, nil
	m.state.set(to)
	m.out.SetPath(next.route.Path)
	switch {
	case to == RTR:
		m.resp.psn = next.peer.PSN
	case from == RTR:
		m.startRequester()
	case to == SQD:
		m.req.draining = m.req.draining || from == RTS
	}
	if m.req.unacked == m.req.high {
		m.req.refill(&m.set)
	}
}

// fail moves to ERR and flushes, unless the machine is there already.
func (m *machine) fail(cause error) {
	state := m.state.get()
	if state == Err {
		return
	}
	if m.owesACK() {
		m.acknowledge()
	}
	m.state.set(Err)
	m.cause, m.results.any = cause, true
	m.resp.stop()
	if m.req.share != nil {
		m.req.share.Close()
		m.req.share = nil
	}
	m.flushSends()
	m.flushReceives()
	if m.recvDMA != m.dma && !m.results.discard {
		m.raise(EventLastWQE, nil)
	}
}

// failWith is fail for a cause that no completion reports.
func (m *machine) failWith(event EventType, cause error) {
	if m.state.get() != Err {
		m.raise(event, cause)
		m.fail(cause)
	}
}

// end lets go of every request, with completions unless discard is set.
func (m *machine) end(cause error, discard bool) {
	m.results.discard = discard
	m.fail(cause)
	m.flushSends()
	m.flushReceives()
	m.results.discard = false
	m.dma.UnbindAll()
}

// receive handles a batch of intact datagrams.
func (m *machine) receive(b *link.Batch) {
	m.from = &b.Path
	m.bytesReceived += uint64(len(b.Buf))
	addressed := m.typ == UD || sameIP(b.Src, m.set.route.Dst) && sameIP(b.Dst, m.set.route.Src)
	for _, datagram := range b.All() {
		m.packetsReceived++
		m.raw = datagram
		if m.accept(datagram, addressed) {
			m.dispatch(&m.in)
		}
	}
	if addressed && len(b.Buf) > link.MaxBytes/2 && m.port.Host.Window < 2*burst {
		m.req.joined = true
	}
	if addressed && b.TrafficClass&link.ECNMask == link.ECNCongestion {
		m.notifyCongestion()
	}
	m.from, m.raw, m.in = nil, nil, packet.Packet{} // an idle queue pair pins no buffer
}

func sameIP(a, b netip.AddrPort) bool {
	return a.Addr() == b.Addr() || a.Addr().WithZone("") == b.Addr().WithZone("")
}

// accept decodes a datagram, and reports whether it is this queue pair's business.
func (m *machine) accept(datagram []byte, addressed bool) bool {
	p, state := &m.in, m.state.get()
	switch reason := engine.Decode(p, datagram); {
	case reason == packet.DropBadPKey:
		drop(m, reason, packet.DefaultPKey, p.PKey)
	case reason != "":
		drop(m, reason, "a whole packet of version 0 with a known opcode", datagramSummary{p.Opcode, p.Version, len(datagram)})
	case state < RTR || state == Err || state == RTR && p.Opcode.IsResponse():
		drop(m, packet.DropQPState, RTS, state)
	case !addressed:
		m.seen.stranger = *m.from
		drop(m, packet.DropWrongAddress, direction{m.set.route.Dst, m.set.route.Src}, direction{m.from.Src, m.from.Dst})
	case p.Opcode.Transport() != m.typ.transport() && (p.Opcode != packet.CongestionNotification || m.typ != RC):
		drop(m, packet.DropWrongTransport, m.typ, p.Opcode)
	default:
		if state == RTR && !m.seen.heard && m.typ != UD {
			m.raise(EventEstablished, nil)
		}
		m.seen.heard = true
		return true
	}
	return false
}

func (m *machine) dispatch(p *packet.Packet) {
	switch {
	case m.typ == UD:
		m.receiveDatagram(p)
	case m.typ == UC:
		m.receiveUnreliable(p)
	case p.Opcode.IsResponse():
		m.receiveResponse(p)
	case p.Opcode == packet.CongestionNotification:
		m.receiveCongestion()
	default:
		m.receiveRequest(p)
	}
}

// drop counts the packet being handled as dropped.
func drop[E, A any](m *machine, reason packet.DropReason, expected E, actual A) {
	m.port.Drop(engine.Detail(m.port.Host, packet.Drop{Reason: reason, Peer: m.from.Src}, expected, actual))
}

// burst is how many bytes each of the requester and the responder may send in
// one step: four full batches, which is little enough to stay responsive. It is
// also the most that goes by without a request for an ACK.
const burst = 240 << 10

// turnIsOver reports whether to stop with budget bytes of a burst left. It is best
// to stop between two batches, since half a batch costs nearly as much as a whole.
func (m *machine) turnIsOver(budget int) bool {
	return budget <= 0 || budget < burst/4 && m.out.Full()
}

// transmit sends what may be sent, apart from an ACK, and reports whether it
// stopped only to let others have a turn.
func (m *machine) transmit() (more bool) {
	switch m.state.get() {
	case RTS, SQD:
		more = m.sendRequests()
	case SQE:
		m.flushSends()
	case Err:
		m.flushSends()
		m.flushReceives()
	}
	return m.sendReplies(burst) || more
}

// compose starts the next packet.
func (m *machine) compose(op packet.Opcode, psn packet.PSN) *packet.Packet {
	p := &m.next
	p.Opcode, p.PKey, p.DestQP, p.PSN = op, packet.DefaultPKey, m.set.peer.QPN, psn
	p.Solicited, p.AckReq, p.BECN = false, false, false
	return p
}

// emit queues p with n bytes of payload, and returns the place for those.
func (m *machine) emit(p *packet.Packet, n int) []byte {
	return p.Frame(m.out.Add(p.Opcode.Len(n)), n)
}

// retract takes back the packet that was just emitted.
func (m *machine) retract(p *packet.Packet, n int) { m.out.Undo(p.Opcode.Len(n)) }

// packetsFor returns how many packets carry length bytes.
func (m *machine) packetsFor(length uint32) seq {
	if length <= uint32(m.set.mtu) {
		return 1
	}
	return seq((length-1)/uint32(m.set.mtu) + 1)
}
