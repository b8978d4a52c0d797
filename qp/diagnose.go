package qp

import (
	"fmt"
	"net/netip"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet"
)

// surelyFits is the largest payload that passes on any link fit for IPv6.
const surelyFits = 1024

// evidence is what a queue pair has noticed, kept to explain a failure.
type evidence struct {
	heard    bool          // an acceptable packet has come from the peer
	stranger link.Envelope // of the latest packet with the wrong addresses
	badICRCs uint64        // the count before this connection
	largest  int           // payload that is known to have crossed the path

	answered    bool // a response has come while unacked was answeredAt
	answeredAt  seq
	laterResult bool // among those was the result of a later READ or atomic
	stray       bool // a response named strayPSN, which was never sent
	strayPSN    packet.PSN

	testedSmall bool // sendSmallTest has sent its packet
}

func (r *requester) noteResponse(p *packet.Packet, s seq) {
	e := &r.seen
	later := len(r.fetches) > 0 && s >= r.fetches[0] && p.Opcode != packet.RCAcknowledge
	e.laterResult = later || e.laterResult && e.answeredAt == r.unacked
	e.answered, e.answeredAt = true, r.unacked
	if p.Opcode == packet.RCAcknowledge && !p.AETH.Syndrome.IsACK() && s > r.unacked && s < r.high {
		e.answeredAt = s
	}
	// Until it has executed a request, rxe acknowledges a duplicate with the PSN before 0.
	if e.testedSmall && p.PSN == packet.MaxPSN {
		return
	}
	if s >= r.high || s < -1 || s == -1 && !p.AETH.Syndrome.IsACK() {
		e.stray, e.strayPSN = true, p.PSN
	}
}

// noteSizePassed records the size of w's first packet, or response, if that has crossed the path.
func (r *requester) noteSizePassed(w *sendWQE) {
	if min(r.unacked, w.end) > w.first {
		r.seen.largest = max(r.seen.largest, int(min(w.length, uint32(r.set.mtu))))
	}
}

// stuckSize returns the payload of the packet, or response, that is not getting through.
func (r *requester) stuckSize() int {
	w := r.sq.at(r.head)
	if w.class != classPush && w.op != Read {
		return 0
	}
	return int(min(w.length-uint32(r.unacked-w.first)*uint32(r.set.mtu), uint32(r.set.mtu)))
}

// planSmallTest tells a dead peer from a path that loses large packets, before the last
// retry. The test is an empty WRITE that looks like a duplicate, which a live peer
// answers and does not execute.
func (r *requester) planSmallTest() {
	if r.retriesLeft == 0 && r.stuckSize() > max(r.seen.largest, surelyFits) {
		r.smallTestDue = true
		r.repairing = true // the answer may be a NAK
	}
}

func (r *requester) sendSmallTest(t *turn) {
	p := t.compose(r.set.peer.QPN, packet.RCWriteOnly, r.psnOf(r.unacked-1))
	p.AckReq, p.RETH = true, packet.RETH{}
	t.add(0)
	r.smallTestDue, r.seen.testedSmall = false, true
}

// explainSilence returns the likely reason why the retries ran out.
func (r *requester) explainSilence() error {
	e, peer := &r.seen, r.set.peer
	what := fmt.Sprintf("PSN %v to QP %v at %v went unacknowledged through %d retries", r.psnOf(r.unacked), peer.QPN, peer.Addr, r.set.retries)
	badICRCs := r.slot.Counters().Drops[packet.DropBadICRC] - e.badICRCs
	sendErr := r.sendErr()
	alive := e.answered && e.answeredAt == r.unacked
	switch size := r.stuckSize(); {
	case !e.heard && badICRCs > 0:
		return fmt.Errorf("%s: every packet from the peer (%d) failed its ICRC; NAT or a proxy is likely rewriting addresses or ports", what, badICRCs)
	case !e.heard && e.stranger.Src.IsValid():
		return fmt.Errorf("%s: packets came from an unexpected address, %v instead of %v; pin the peer's source address, or connect to that one",
			what, origin(e.stranger), direction{r.set.route.Dst, r.set.route.Src})
	case r.unacked == 0 && e.stray:
		return fmt.Errorf("%s: the peer answered for PSN %v, which was never sent; the first PSN is wrong at one end", what, e.strayPSN)
	case alive && e.laterResult && len(r.fetches) > 1 && (!r.selective || r.sq.at(r.head).op != Read): // an extended READ takes no slot
		return fmt.Errorf("%s: the peer answered later READs or atomics, but will not repeat this response; InitiatorDepth %d is likely above its ResponderDepth",
			what, r.set.initiatorDepth)
	case alive && size > max(e.largest, surelyFits/2):
		return fmt.Errorf("%s: small packets pass but those with %d bytes of payload do not; a link on the path likely has too small an MTU for path MTU %d",
			what, size, r.set.mtu)
	case !e.heard && sendErr != nil:
		return fmt.Errorf("%s: sending failed: %w", what, sendErr)
	case !e.heard && size > surelyFits:
		return fmt.Errorf("%s: the peer never answered; check that it is running, its address, UDP port and QP number, that its QP is connected, for firewalls and NAT, and that path MTU %d fits every link", what, r.set.mtu)
	case !e.heard:
		return fmt.Errorf("%s: the peer never answered; check that it is running, its address, UDP port and QP number, that its QP is connected, and for firewalls and NAT", what)
	case alive:
		return fmt.Errorf("%s: the peer answers, but this packet or its response keeps being lost", what)
	}
	return fmt.Errorf("%s: the peer stopped answering; it has exited, its QP has failed, or the path is down", what)
}

// giveUpOnMTU ends a connection whose own packets the route refuses for their size. Retries
// cannot help, since the path MTU is fixed for its life.
func (m *machine) giveUpOnMTU() {
	if m.state == Err {
		return
	}
	cause := fmt.Errorf("packets at path MTU %d no longer fit the route (%w); lower the MTU", m.set.mtu, m.req.sendErr())
	if m.req.head < m.req.started {
		m.req.failHead(&Error{Status: RetryExceeded, Cause: cause})
	} else {
		m.failWith(EventQPFatal, cause)
	}
}

// explainNAK returns the error for a fatal NAK of the oldest request.
func (r *requester) explainNAK(syndrome packet.Syndrome) *Error {
	w, status := r.sq.at(r.head), statusFor(syndrome)
	var hint string
	switch {
	case status == BadResponse:
		hint = "RC has no such NAK"
	case status == RemoteAccessError:
		hint = fmt.Sprintf("rkey %v is unknown or revoked there, lacks the right, or does not cover the range at %#x; the peer's log says which", w.key, w.addr)
	case status == RemoteOperationError:
		hint = "its receive buffer or its memory is unusable; rxe also answers so to a SEND that is longer than the receive"
	case w.op.isAtomic() && w.addr%wordSize != 0:
		hint = fmt.Sprintf("the address %#x is not a multiple of 8", w.addr)
	case w.class == classFetch:
		hint = "its QP does not allow the operation, or has too low a ResponderDepth"
	case opcodes[w.op].remote:
		hint = "its QP does not allow WRITEs"
	case w.op == SendInvalidate:
		hint = "the key cannot be invalidated, or the message is longer than its receive"
	default:
		hint = "the message is longer than its receive"
	}
	if status == RemoteInvalidRequest && w.class == classPush && r.unacked == w.first && r.stuckSize() > max(r.seen.largest, 256) {
		hint += fmt.Sprintf(", or the two ends use different path MTUs (this one %d)", r.set.mtu)
	}
	return failure(status, "the peer refused %v of %d bytes with a %v: %s", w.op, w.length, syndrome, hint)
}

// explainBadResponse returns the error for p, which should have answered w with
// size bytes.
func (r *requester) explainBadResponse(p *packet.Packet, w *sendWQE, size int) *Error {
	if w.op == Read && p.Opcode.Operation() == packet.OpReadResponse && len(p.Payload) != size {
		return failure(BadResponse, "a READ response has %d bytes instead of %d; the two ends likely use different path MTUs (this one %d)",
			len(p.Payload), size, r.set.mtu)
	}
	return failure(BadResponse, "the peer answered %v at PSN %v with %v", w.op, p.PSN, p.Opcode)
}

// direction prints the IP addresses of a packet.
type direction struct{ from, to netip.AddrPort }

func (d direction) String() string { return fmt.Sprintf("%v to %v", d.from.Addr(), d.to.Addr()) }

// An origin prints where a packet has come from that is not the peer's.
type origin link.Envelope

func (o origin) String() string {
	text := direction{o.Src, o.Dst}.String()
	if o.Session == nil {
		return text
	}
	if doubt := o.Session.Doubt(); doubt != nil {
		return fmt.Sprintf("%s (unverified: %v)", text, doubt)
	}
	return fmt.Sprintf("%s (in another session or a stale one, from UDP port %d)", text, o.Src.Port())
}

// datagramSummary prints a packet that could not be decoded.
type datagramSummary struct {
	opcode  packet.Opcode
	version uint8
	length  int
}

func (s datagramSummary) String() string {
	return fmt.Sprintf("%v, version %d, %d bytes", s.opcode, s.version, s.length)
}
