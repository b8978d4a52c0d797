package qp

import (
	"cmp"
	"time"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/internal/verbs"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
)

// cnpSpacing is the least time between two CNPs, as on common NICs.
const cnpSpacing = 50 * time.Microsecond

// A responder is the receiving half of a queue pair. This file puts requests in order and
// acknowledges them. The others carry them out (execute.go), answer READs and atomics
// (replies.go), and serve UC and UD (unreliable.go).
//
// It never sends as it receives. It notes what it owes, and the path pulls that later.
type responder struct {
	*common
	rq      *recvQueue
	recvDMA *mr.DMA // the shared receive queue's, or else the queue pair's own
	rings   Rings   // if set, receives come from there

	psn      packet.PSN // expected next
	expected seq        // the same packet
	msn      uint32

	// The message under way, if any.
	operation packet.Operation
	target    mr.Remote // what is left of a WRITE
	placed    int64     // bytes so far
	recv      recvWQE
	claimed   bool // recv is taken

	// See batching.go.
	batching     bool // the memory of the message under way takes batches
	behind       staging
	behindAt     int
	behindTarget mr.Remote
	ahead        readAhead

	pushed  seq // the packet after the latest of a SEND or WRITE
	owed    owed
	silent  bool   // a NAK has told what is expected
	fatal   *fault // ends the queue pair once earlier replies are out
	replies replies

	gaps
	windDown
	firstAt time.Duration // when it carried out its first request
	rut     rut

	cnpOwed  bool
	cnpClass uint8
	nextCNP  time.Duration
	grh      []byte // scratch for the header area of a UD receive
}

func (r *responder) reset() {
	r.forgetEarly()
	*r = responder{common: r.common, rq: r.rq, recvDMA: r.recvDMA, rings: r.rings}
}

func (r *responder) sharesQueue() bool { return r.recvDMA != r.dma }

// flush ends all that the responder has to do, because the queue pair has failed.
func (r *responder) flush() {
	r.wrapUp()
	r.dropWork(r.cause)
}

// dropWork ends the queue pair's own receives and its replies. An ACK that is owed still goes,
// unless it would vouch for a reply that never will.
func (r *responder) dropWork(cause error) {
	r.forgetEarly()
	if r.replies.pending > 0 {
		r.owed = owed{}
	}
	r.fatal, r.replies, r.cnpOwed = nil, replies{}, false
	var err *Error
	// The limit is for rings, which their program could fill as fast as they are emptied.
	for left := r.slot.Engine.Limits.QueueDepth; r.claimed || left >= 0 && !r.sharesQueue() && r.claim(); left-- {
		if err == nil {
			err = &Error{Status: Flushed, Cause: cause}
		}
		r.completeReceive(Completion{Op: CompletedRecv}, false, err)
	}
}

// owed is the acknowledgement to send once the replies before it are out.
type owed struct {
	any      bool
	syndrome packet.Syndrome
	psn      packet.PSN
	due      time.Duration // 0 if it was asked for; see leisure.go
}

func (r *responder) owe(syndrome packet.Syndrome, psn packet.PSN) {
	r.owed = owed{any: true, syndrome: syndrome, psn: psn}
	if !syndrome.IsACK() {
		r.forgetEarly() // the requester will send it all again, or fail
	}
}

// A fault is a request that cannot be carried out.
type fault struct {
	*verbs.Refusal
	syndrome packet.Syndrome
	status   Status // of the receive, if one is claimed
	psn      packet.PSN
}

// errNoReceive is the one fault that a retry can cure.
var errNoReceive = &fault{Refusal: verbs.NotReady}

func invalid[E, A any](summary string, expected E, actual A) *fault {
	refusal := verbs.Refuse(packet.DropInvalidRequest, summary, expected, actual)
	return &fault{Refusal: refusal, syndrome: packet.NAKInvalidRequest, status: RemoteInvalidRequest}
}

// denied turns a refusal by the memory, if there is one, into a fault.
func denied(refusal *verbs.Refusal) *fault {
	switch {
	case refusal == nil:
		return nil
	case refusal == verbs.NotReady:
		return errNoReceive
	case refusal.Reason == packet.DropMemoryFailed:
		return &fault{Refusal: refusal, syndrome: packet.NAKRemoteOperation, status: LocalOperationError}
	}
	return &fault{Refusal: refusal, syndrome: packet.NAKRemoteAccess, status: LocalAccessError}
}

func (r *responder) countFault(f *fault) {
	peer := r.set.route.Dst
	if r.arrival != nil {
		peer = r.arrival.Src
	}
	r.slot.Drop(packet.Drop{Reason: f.Reason, Peer: peer, Expected: f.Expected, Actual: f.Actual})
}

// receiveRequest handles a request on RC.
func (r *responder) receiveRequest(p *packet.Packet, datagram []byte) {
	slotless := r.isExtendedRead(p, datagram)
	switch ahead := seq(p.PSN.Sub(r.psn)); {
	case r.fatal != nil || r.state == Err || ahead != 0 && r.ignores(p):
		drop(r.common, packet.DropQPState, RTS, Err)
	case slotless && len(r.replies.slotless) >= maxSlotless:
		drop(r.common, packet.DropInboxFull, maxSlotless, len(r.replies.slotless)+1)
	case ahead > 0:
		r.receiveEarly(p, datagram, r.expected+ahead)
	case ahead < 0:
		if !r.set.isConnection || !p.AckReq { // or else it is a probe, which is answered
			drop(r.common, packet.DropDuplicate, r.psn, p.PSN)
		}
		r.rut.noteDuplicate(r.expected, r.now)
		if !slotless || -ahead > r.expected {
			r.receiveDuplicate(p, r.expected+ahead)
		} else if r.reread(p, r.expected+ahead) {
			r.receiveRequest(p, datagram)
		}
	case r.comesTooLate(p):
		r.turnDown(p.PSN, errNoReceive) // silence would make the peer think us dead
	default:
		r.receiveExpected(p, slotless)
	}
}

// mustReplyBefore reports whether the pending replies must be pulled before p is received.
// The standard lets a request overtake the replies to earlier READs, but programs
// written for rxe may not expect that, so it happens only behind a very long READ.
func (r *responder) mustReplyBefore(p *packet.Packet) bool {
	if r.replies.pending == 0 || r.fatal != nil || p.PSN != r.psn || p.Opcode.IsResponse() {
		return false
	}
	return p.Opcode.Operation() != packet.OpRead || r.replies.isFull(r.set.responderDepth)
}

func (r *responder) receiveExpected(p *packet.Packet, slotless bool) {
	op := p.Opcode.Operation()
	packets, f := r.execute(p, slotless)
	if f != nil {
		r.turnDown(p.PSN, f)
		return
	}
	r.noteExecuted(p)
	if r.expected == 0 {
		r.firstAt = r.now
	}
	r.psn, r.expected, r.silent = r.psn.Add(int(packets)), r.expected+packets, false
	if op != packet.OpSend && op != packet.OpWrite {
		r.owed = owed{} // the reply says as much
		return
	}
	r.pushed = r.expected
	switch {
	case p.AckReq || r.owed.any && r.owed.due == 0 || r.kept != nil:
		r.owe(packet.ACK, p.PSN)
	case r.leisurely:
		r.owed = owed{any: true, syndrome: packet.ACK, psn: p.PSN, due: cmp.Or(r.owed.due, r.now+ackDelay)}
	}
}

// turnDown answers a request that could not be carried out.
func (r *responder) turnDown(psn packet.PSN, f *fault) {
	r.countFault(f)
	r.silent = true
	if f == errNoReceive {
		r.owe(packet.RNRNAK(r.set.rnrDelay), psn)
		return
	}
	f.psn, r.fatal = psn, f
	if r.replies.pending == 0 {
		r.refuse(f)
	}
}

// receiveDuplicate answers request s again, without executing it.
func (r *responder) receiveDuplicate(p *packet.Packet, s seq) {
	r.retell()
	switch op := p.Opcode.Operation(); {
	case r.expected == 0:
		// The peer began with the wrong PSN. An ACK would report success for data
		// that was never placed.
		if !r.silent {
			r.giveUpOnGap()
		}
	case op != packet.OpSend && op != packet.OpWrite:
		r.replay(p, s)
	case !r.owed.any || r.owed.due != 0: // what is owed says at least as much
		r.owe(packet.ACK, r.psnOf(max(s, r.pushed-1)))
	}
}

func (r *responder) psnOf(s seq) packet.PSN {
	return r.psn.Add(int((s - r.expected) & seq(packet.MaxPSN)))
}

// owesACK reports whether an acknowledgement can be sent now.
func (r *responder) owesACK() bool { return r.owed.any && r.replies.pending == 0 }

// canDelayACK reports whether what is owed can wait a little.
func (r *responder) canDelayACK() bool {
	return r.owed.syndrome == packet.ACK && r.state != Err && r.kept == nil
}

// pullACK adds the acknowledgement that is owed to a turn.
func (r *responder) pullACK(granted *path.Turn) {
	t := &turn{Turn: granted}
	if r.selective && r.kept != nil {
		r.putSelectiveACK(t)
	} else {
		r.putAcknowledge(t, r.owed.syndrome, r.owed.psn)
	}
	r.owed = owed{}
}

func (r *responder) putAcknowledge(t *turn, syndrome packet.Syndrome, psn packet.PSN) {
	p := t.compose(r.set.peer.QPN, packet.RCAcknowledge, psn)
	p.AETH.Syndrome, p.AETH.MSN = syndrome, r.msn
	t.add(0)
	switch {
	case syndrome.IsRNR():
		r.slot.Count(verbs.RNRNAKsSent, 1)
	case !syndrome.IsACK():
		r.slot.Count(verbs.NAKsSent, 1)
	}
}

// oweCNP has the peer told that its packets met congestion, unless it just was.
// Without a traffic class of its own, the CNP takes that of the marked packet.
func (r *responder) oweCNP() {
	if r.now >= r.nextCNP {
		r.nextCNP, r.cnpOwed = r.now+cnpSpacing, true
		r.cnpClass = cmp.Or(r.set.trafficClass&^link.ECNMask, r.arrival.TrafficClass&^link.ECNMask)
	}
}

func (r *responder) putCNP(t *turn) {
	route := r.set.route.Envelope
	route.TrafficClass = r.cnpClass
	t.Aim(route)
	p := t.compose(r.set.peer.QPN, packet.CongestionNotification, 0)
	p.BECN = true
	t.add(0)
	t.Aim(r.set.route.Envelope)
	r.cnpOwed = false
	r.slot.Count(verbs.CNPsSent, 1)
}

// refuse fails the queue pair, and leaves the NAK for f as its last packet.
func (r *responder) refuse(f *fault) {
	r.fatal, r.replies = nil, replies{}
	r.owe(f.syndrome, f.psn)
	err := failure(f.status, "refused the peer's request at PSN %v: %w", f.psn, f.Refusal)
	claimed := r.claimed
	if claimed {
		r.completeReceive(Completion{Op: CompletedRecv}, false, err)
	}
	if claimed && f.syndrome != packet.NAKRemoteAccess {
		r.fail(err)
	} else {
		r.failWith(eventFor(statusFor(f.syndrome)), err)
	}
}

// statusFor returns the status that a fatal NAK gives the requester.
func statusFor(syndrome packet.Syndrome) Status {
	switch syndrome {
	case packet.NAKInvalidRequest:
		return RemoteInvalidRequest
	case packet.NAKRemoteAccess:
		return RemoteAccessError
	case packet.NAKRemoteOperation:
		return RemoteOperationError
	}
	return BadResponse
}

// eventFor returns the responder's event for a request that ends with status.
func eventFor(status Status) EventType {
	switch status {
	case RemoteInvalidRequest:
		return EventQPRequestError
	case RemoteAccessError:
		return EventQPAccessError
	}
	return EventQPFatal
}
