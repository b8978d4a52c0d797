package protocol

import (
	"fmt"
	"time"

	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/packet"
)

// This file explains failures, from what the machine has noticed on its way to them.

// surelyFits is the largest payload that passes on any link fit for IPv6.
const surelyFits = 1024

// evidence is what a requester has noticed.
type evidence struct {
	largest int // payload that is known to have crossed the path

	answered    bool // a response has come while the oldest packet was answeredAt
	answeredAt  Seq
	laterResult bool // among those was the result of a later READ or atomic
	stray       bool // a response named strayPSN, which was never sent
	strayPSN    packet.PSN

	testDue, tested bool // see sendSizeTest
}

// noteResponse takes a response to packet s, and the ends of the outstanding READs and atomics.
func (e *evidence) noteResponse(p *packet.Packet, s Seq, f *flight, reads []Seq) {
	plain, positive := p.Opcode == packet.RCAcknowledge, p.AETH.Syndrome.IsACK()
	e.laterResult = len(reads) > 0 && s >= reads[0] && !plain || e.laterResult && e.answeredAt == f.unacked
	e.answered, e.answeredAt = true, f.unacked
	if plain && !positive && s > f.unacked && s < f.high {
		e.answeredAt = s
	}
	// Until it has executed a request, rxe acknowledges a duplicate with the PSN before 0.
	if (s >= f.high || s < -1 || s == -1 && !positive) && (!e.tested || p.PSN != packet.MaxPSN) {
		e.stray, e.strayPSN = true, p.PSN
	}
}

// stuckSize returns the payload of the packet, or response, that is not getting through. A short first
// packet stands for the one after it.
func (r *Requester) stuckSize() int {
	w := r.host.Request(r.head)
	if w.Kind != SendOrWrite && !w.isRead() {
		return 0
	}
	return max(r.sizeOf(w, r.flight.unacked), r.sizeOf(w, r.flight.unacked+1))
}

// sendSizeTest sends an empty WRITE that looks like a duplicate, which a live peer answers and does
// not execute.
func (r *Requester) sendSizeTest(t *turn) {
	p := t.compose(r.PeerQPN, packet.RCWriteOnly, r.psnOf(r.flight.unacked-1))
	p.AckReq, p.RETH = true, packet.RETH{}
	t.add(0)
	r.evidence.testDue, r.evidence.tested = false, true
}

// A Silence is the cause of [RetryExceeded], for the host to complete with what it knows.
//
//nolint:errname // it names what was observed
type Silence struct {
	PSN    packet.PSN // that went unacknowledged
	Large  bool       // its packet may be too large for a link
	Reason string     // the likely one, provided that the peer has ever been heard
}

func (s *Silence) Error() string { return s.Reason }

func (r *Requester) explainSilence() *Silence {
	e, unacked, size := &r.evidence, r.flight.unacked, r.stuckSize()
	s := &Silence{PSN: r.psnOf(unacked), Large: size > surelyFits}
	takesSlot := !r.host.Request(r.head).isRead() || r.recovery.readFlags(r, unacked) == 0
	switch {
	case unacked == 0 && e.stray:
		s.Reason = fmt.Sprintf("the peer answered for PSN %v, which was never sent; the first PSN is wrong at one end", e.strayPSN)
	case !e.answered || e.answeredAt != unacked:
		s.Reason = "the peer stopped answering; it has exited, its QP has failed, or the path is down"
	case e.laterResult && r.reads.ends.Len() > 1 && takesSlot:
		s.Reason = fmt.Sprintf("the peer answered later READs or atomics, but will not repeat this response; InitiatorDepth %d is likely above its ResponderDepth",
			r.InitiatorDepth)
	case size > max(e.largest, surelyFits/2):
		s.Reason = fmt.Sprintf("small packets pass but those with %d bytes of payload do not; a link on the path likely has too small an MTU for path MTU %d", size, r.MTU)
	default:
		s.Reason = "the peer answers, but this packet or its response keeps being lost"
	}
	return s
}

// explainNAK returns the error for a fatal NAK of the oldest request.
func (r *Requester) explainNAK(syndrome packet.Syndrome) *Error {
	w, status := r.host.Request(r.head), statusFor(syndrome)
	hint := "the message is longer than its receive"
	switch {
	case status == BadResponse:
		hint = "RC has no such NAK"
	case status == RemoteAccessError:
		hint = fmt.Sprintf("rkey %v is unknown or revoked there, lacks the right, or does not cover the range at %#x; the peer's log says which", w.Key, w.Addr)
	case status == RemoteOperationError && w.Opcode.Operation() != packet.OpSend:
		hint = fmt.Sprintf("its memory at %#x has failed, as when a file is truncated or a store returns an error; the peer's log says why", w.Addr)
	case status == RemoteOperationError:
		hint = "its receive buffer or its memory is unusable; rxe also answers so to a SEND that is longer than the receive"
	case w.Kind == ReadOrAtomic && !w.isRead() && w.Opcode != packet.RCFlush && w.Addr%WordSize != 0:
		hint = fmt.Sprintf("the address %#x is not a multiple of 8", w.Addr)
	case w.Kind == ReadOrAtomic:
		hint = "its QP does not allow the operation, or has too low a ResponderDepth"
	case w.Opcode.Operation() == packet.OpWrite:
		hint = "its QP does not allow WRITEs"
	case w.Opcode == packet.RCSendOnlyInv:
		hint = "the key cannot be invalidated, or " + hint
	}
	if status == RemoteInvalidRequest && w.Kind == SendOrWrite && r.flight.unacked == w.first && r.stuckSize() > max(r.evidence.largest, path.MinMTU) {
		hint += fmt.Sprintf(", or the two ends use different path MTUs (this one %d)", r.MTU)
	}
	return errorf(status, "the peer refused %v of %d bytes with a %v: %s", w, w.Length, syndrome, hint)
}

// explainBadResponse returns the error for p, which should have answered w with size bytes.
func (r *Requester) explainBadResponse(p *packet.Packet, w *Request, size int) *Error {
	if w.isRead() && p.Opcode.Operation() == packet.OpReadResponse && len(p.Payload) != size {
		return errorf(BadResponse, "a READ response has %d bytes instead of %d; the two ends likely use different path MTUs (this one %d)",
			len(p.Payload), size, r.MTU)
	}
	return errorf(BadResponse, "the peer answered %v at PSN %v with %v", w, p.PSN, p.Opcode)
}

// repeats is the latest time in which the responder has had only requests that it had answered before.
type repeats struct {
	firstAt      time.Duration // when it carried out its first request
	expected     Seq
	began, until time.Duration
}

func (r *repeats) note(expected Seq, now time.Duration) {
	if r.expected != expected {
		r.expected, r.began = expected, now
	}
	r.until = now
}

// Answered reports whether the peer has ever responded to a request.
func (r *Requester) Answered() bool { return r.probe.answered }

// SeemsUnheard reports whether none of the queue pair's packets may have arrived, for some time. That
// shows from its first packets on, so trouble in one that has worked for a while has another cause.
func (m *Machine) SeemsUnheard(wait time.Duration) bool {
	const provenAfter = 2 * time.Second
	req, resp := &m.Requester, &m.Responder.repeats
	return !req.Answered() &&
		(req.flight.high > 0 && m.now-req.probe.beganAt > wait || resp.began-resp.firstAt < provenAfter && resp.until-resp.began > wait)
}
