package protocol

import (
	"github.com/goroce/roce/internal/verbs"
	"github.com/goroce/roce/packet"
)

// A Responder is the receiving half of a queue pair. This file puts requests in order. The others
// carry them out (execute.go), answer READs and atomics (replies.go), and serve UC and UD
// (unreliable.go).
//
// It never sends as it receives. It notes what it owes, and that is pulled later.
type Responder struct {
	*common

	psn      packet.PSN // expected next
	expected Seq        // the same packet
	dataEnd  Seq        // the packet after the latest of a SEND or WRITE
	msn      uint32

	silent bool   // a NAK has told what is expected
	fatal  *fault // ends the queue pair once earlier replies are out

	message  message
	replies  replies
	ack      pendingACK
	gap      gap
	activity activity
	repeats  repeats
}

// Expect sets the PSN of the peer's first request.
func (r *Responder) Expect(psn packet.PSN) { r.psn = psn }

// Expected returns the packet that is expected next, as a PSN and as a count.
func (r *Responder) Expected() (packet.PSN, Seq) { return r.psn, r.expected }

func (r *Responder) psnOf(s Seq) packet.PSN {
	return r.psn.Add(int((s - r.expected) & Seq(packet.MaxPSN)))
}

// A fault is a request that cannot be carried out.
type fault struct {
	*verbs.Refusal
	syndrome packet.Syndrome
	status   Status // of the receive, if one is taken
	psn      packet.PSN
}

// errNotReady is the one fault that a retry can cure: there is no receive for a message, or no room for it.
var errNotReady = &fault{Refusal: &verbs.Refusal{Reason: packet.DropNoReceive}}

func invalid[E, A any](summary string, expected E, actual A) *fault {
	refusal := verbs.Refuse(packet.DropInvalidRequest, summary, expected, actual)
	return &fault{Refusal: refusal, syndrome: packet.NAKInvalidRequest, status: RemoteInvalidRequest}
}

// denied turns a refusal by the host, if there is one, into a fault.
func denied(refusal *verbs.Refusal) *fault {
	switch {
	case refusal == nil:
		return nil
	case refusal.Reason == packet.DropBadReceive:
		return &fault{Refusal: refusal, syndrome: packet.NAKRemoteOperation, status: LocalProtectionError}
	case refusal.Reason == packet.DropMemoryFailed:
		return &fault{Refusal: refusal, syndrome: packet.NAKRemoteOperation, status: LocalOperationError}
	}
	return &fault{Refusal: refusal, syndrome: packet.NAKRemoteAccess, status: LocalAccessError}
}

func (r *Responder) count(f *fault) {
	if !f.Foreseen {
		r.host.Drop(f.Reason, f.Expected, f.Actual)
	}
}

// runLimit is [Machine.RunLimit]. A run stops short of any packet that would be refused.
func (r *Responder) runLimit(p *packet.Packet) int {
	switch m := &r.message; {
	case p.PSN != r.psn || m.operation != p.Opcode.Operation() || r.fatal != nil || r.gap.kept != nil:
		return 1
	case m.operation == packet.OpWrite:
		return int((m.target.Length - 1) / uint64(r.MTU))
	default:
		return int((m.room - m.placed) / int64(r.MTU))
	}
}

// receive handles a request on RC.
func (r *Responder) receive(p *packet.Packet, datagram []byte, data verbs.Payloads) {
	if r.mustReplyBefore(p) {
		r.host.PullReplies()
	}
	switch ahead := Seq(p.PSN.Sub(r.psn)); {
	case r.fatal != nil || r.stopped || ahead != 0 && r.activity.ignores(p):
		drop(r.host, packet.DropQPState, "RTS", "ERR")
	case r.replies.pending.Len() >= maxReplies && !carriesData(p):
		drop(r.host, packet.DropInboxFull, maxReplies, maxReplies+1)
	case ahead > 0:
		r.receiveEarly(p, datagram, r.expected+ahead)
	case ahead < 0:
		if !r.IsConnection || !p.AckReq { // or else it is a probe, which is answered
			drop(r.host, packet.DropDuplicate, r.psn, p.PSN)
		}
		r.repeats.note(r.expected, r.now)
		if !r.isExtended(p, datagram) || -ahead > r.expected {
			r.receiveDuplicate(p, r.expected+ahead)
		} else if r.reread(p, r.expected+ahead) {
			r.receive(p, datagram, data)
		}
	case r.activity.refuses(p):
		r.turnDown(p.PSN, errNotReady) // silence would make the peer think us dead
	default:
		r.receiveExpected(p, datagram, data)
	}
}

// mustReplyBefore reports whether the pending replies must be pulled before p is received. The
// standard lets a request overtake the replies to earlier READs, but programs written for rxe may not
// expect that, so it happens only behind a very long READ.
func (r *Responder) mustReplyBefore(p *packet.Packet) bool {
	return r.replies.pending.Len() > 0 && r.fatal == nil && p.PSN == r.psn &&
		(p.Opcode != packet.RCReadRequest || r.replies.isStuck(r.ResponderDepth))
}

func (r *Responder) receiveExpected(p *packet.Packet, datagram []byte, data verbs.Payloads) {
	packets, f := r.execute(p, datagram, data)
	if f != nil {
		r.turnDown(p.PSN, f)
		return
	}
	r.activity.noteExecuted(p, r.MTU-r.skewOf(p), r.now)
	if r.expected == 0 {
		r.repeats.firstAt = r.now
	}
	r.psn, r.expected, r.silent = r.psn.Add(int(packets)), r.expected+packets, false
	if !carriesData(p) {
		r.ack.owed = false // the reply says as much
		return
	}
	switch r.dataEnd = r.expected; {
	case r.gap.kept != nil:
		r.owe(packet.ACK, p.PSN)
	case p.AckReq || r.ack.owed || r.DelayedACK:
		r.ack.delay(r.psn.Add(-1), p.AckReq, r.now)
	}
}

// carriesData reports whether p belongs to a SEND or a WRITE.
func carriesData(p *packet.Packet) bool {
	op := p.Opcode.Operation()
	return op == packet.OpSend || op == packet.OpWrite
}

// receiveDuplicate answers request s again, without executing it.
func (r *Responder) receiveDuplicate(p *packet.Packet, s Seq) {
	r.gap.retell()
	switch {
	case r.expected == 0:
		// The peer began with the wrong PSN. An ACK would report success for data that was never placed.
		if !r.silent {
			r.giveUpOnGap()
		}
	case !carriesData(p):
		r.replay(p, s)
	case !r.ack.owed || r.ack.due > r.now: // what is due already says at least as much
		r.owe(packet.ACK, r.psnOf(max(s, r.dataEnd-1)))
	}
}

// Misplaced takes the news that the host could not store data of the message under way after all,
// which it had kept to store in one batch.
func (r *Responder) Misplaced(refusal *verbs.Refusal) {
	switch {
	case r.message.operation == 0 || r.fatal != nil || r.stopped:
	case r.Transport == packet.RC:
		r.turnDown(r.psn.Add(-1), denied(refusal))
	default:
		r.dropUnreliable(denied(refusal))
	}
}

// turnDown answers a request that could not be carried out.
func (r *Responder) turnDown(psn packet.PSN, f *fault) {
	r.count(f)
	if r.silent = true; f == errNotReady {
		r.owe(packet.RNRNAK(r.RNRDelay), psn)
		return
	}
	if f.psn, r.fatal = psn, f; r.replies.pending.Len() == 0 {
		r.refuse(f)
	}
}

// refuse fails the queue pair, and leaves the NAK for f as its last packet.
func (r *Responder) refuse(f *fault) {
	r.fatal, r.replies = nil, replies{}
	r.owe(f.syndrome, f.psn)
	r.host.Refuse(errorf(f.status, "refused the peer's request at PSN %v: %w", f.psn, f.Refusal), statusFor(f.syndrome))
}

// dropWork forgets the requests that wait, and the replies. An ACK that is owed still goes, unless it
// would vouch for a reply that never will.
func (r *Responder) dropWork() {
	r.forgetEarly()
	r.ack.owed = r.ack.owed && r.replies.pending.Len() == 0
	r.fatal, r.replies = nil, replies{}
}
