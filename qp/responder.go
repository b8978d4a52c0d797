package qp

import (
	"time"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
)

// A responder is the receiving half of a queue pair.
type responder struct {
	psn      packet.PSN // expected next
	expected seq        // the same packet
	msn      uint32

	// The message under way, if any.
	operation packet.Operation
	target    mr.Remote // what is left of a WRITE
	placed    int64     // bytes so far
	recv      recvWQE
	claimed   bool // recv is taken

	pushed  seq // the packet after the latest of a SEND or WRITE
	owed    owed
	silent  bool   // a NAK has told what is expected
	fatal   *fault // ends the queue pair once earlier replies are out
	replies replies
	nextCNP time.Duration
}

// owed is the acknowledgement to send once the replies before it are out.
type owed struct {
	any      bool
	syndrome packet.Syndrome
	psn      packet.PSN
}

func (r *responder) owe(syndrome packet.Syndrome, psn packet.PSN) { r.owed = owed{true, syndrome, psn} }

func (r *responder) stop() { r.owed, r.fatal, r.replies = owed{}, nil, replies{} }

// A fault is a request that cannot be carried out.
type fault struct {
	*engine.Refusal
	syndrome packet.Syndrome
	status   Status // of the receive, if one is claimed
	psn      packet.PSN
}

// errNoReceive is the one fault that a retry can cure.
var errNoReceive = &fault{Refusal: &engine.Refusal{Reason: packet.DropNoReceive}}

func invalid[E, A any](summary string, expected E, actual A) *fault {
	refusal := engine.Refuse(packet.DropInvalidRequest, summary, expected, actual)
	return &fault{Refusal: refusal, syndrome: packet.NAKInvalidRequest, status: RemoteInvalidRequest}
}

// denied turns a refusal by the memory, if there is one, into a fault.
func denied(refusal *engine.Refusal) *fault {
	switch {
	case refusal == nil:
		return nil
	case refusal.Reason == packet.DropMemoryFailed:
		return &fault{Refusal: refusal, syndrome: packet.NAKRemoteOperation, status: LocalOperationError}
	}
	return &fault{Refusal: refusal, syndrome: packet.NAKRemoteAccess, status: LocalAccessError}
}

func (m *machine) countFault(f *fault) {
	peer := m.set.route.Dst
	if m.from != nil {
		peer = m.from.Src
	}
	m.port.Drop(packet.Drop{Reason: f.Reason, Peer: peer, Expected: f.Expected, Actual: f.Actual})
}

// receiveRequest handles a request on RC.
func (m *machine) receiveRequest(p *packet.Packet) {
	r := &m.resp
	switch ahead := p.PSN.Sub(r.psn); {
	case r.fatal != nil:
		drop(m, packet.DropQPState, RTS, Err)
	case ahead > 0:
		drop(m, packet.DropOutOfSequence, r.psn, p.PSN)
		if !r.silent {
			r.silent = true
			r.owe(packet.NAKSequence, r.psn)
		}
	case ahead < 0:
		drop(m, packet.DropDuplicate, r.psn, p.PSN)
		m.receiveDuplicate(p, r.expected+seq(ahead))
	default:
		m.receiveExpected(p)
	}
}

func (m *machine) receiveExpected(p *packet.Packet) {
	r := &m.resp
	op := p.Opcode.Operation()
	if r.replies.pending > 0 && op != packet.OpRead {
		// The standard lets this request overtake them, but programs written for
		// rxe may not expect that, so it happens only behind a very long READ.
		if m.sendReplies(m.port.Host.Window); m.state.get() == Err {
			return
		}
	}
	packets, f := m.execute(p)
	if f != nil {
		m.countFault(f)
		if r.silent = true; f == errNoReceive {
			r.owe(packet.RNRNAK(m.set.rnrDelay), p.PSN)
		} else if m.state.get() != Err {
			f.psn, r.fatal = p.PSN, f
			m.sendReplies(burst)
		}
		return
	}
	r.psn, r.expected, r.silent = r.psn.Add(int(packets)), r.expected+packets, false
	if op != packet.OpSend && op != packet.OpWrite {
		r.owed = owed{} // the reply says as much
		return
	}
	r.pushed = r.expected
	if p.AckReq || r.owed.any {
		r.owe(packet.ACK, p.PSN)
	}
}

// receiveDuplicate answers request s again, without executing it.
func (m *machine) receiveDuplicate(p *packet.Packet, s seq) {
	r := &m.resp
	switch op := p.Opcode.Operation(); {
	case r.expected == 0:
		// The peer began with the wrong PSN. An ACK would report success for data
		// that was never placed.
		if !r.silent {
			r.silent = true
			r.owe(packet.NAKSequence, r.psn)
		}
	case op != packet.OpSend && op != packet.OpWrite:
		m.replay(p, s)
	case !r.owed.any: // what is owed says at least as much
		r.owe(packet.ACK, r.psnOf(max(s, r.pushed-1)))
	}
}

func (r *responder) psnOf(s seq) packet.PSN {
	return r.psn.Add(int((s - r.expected) & seq(packet.MaxPSN)))
}

// owesACK reports whether an acknowledgement can be sent now.
func (m *machine) owesACK() bool { return m.resp.owed.any && m.resp.replies.pending == 0 }

// canDelayACK reports whether what is owed would travel alone, and can wait.
func (m *machine) canDelayACK() bool { return m.resp.owed.syndrome == packet.ACK && !m.out.Pending() }

// acknowledge sends what is owed.
func (m *machine) acknowledge() {
	o := m.resp.owed
	m.resp.owed = owed{}
	m.sendAcknowledge(o.syndrome, o.psn)
}

func (m *machine) sendAcknowledge(syndrome packet.Syndrome, psn packet.PSN) {
	p := m.compose(packet.RCAcknowledge, psn)
	p.AETH.Syndrome, p.AETH.MSN = syndrome, m.resp.msn
	m.emit(p, 0)
	switch {
	case syndrome.IsRNR():
		m.port.Count(func(c *engine.Counters) { c.RNRNAKsSent++ })
	case !syndrome.IsACK():
		m.port.Count(func(c *engine.Counters) { c.NAKsSent++ })
	}
}

// refuse sends the NAK for f, and fails the queue pair.
func (m *machine) refuse(f *fault) {
	m.resp.owed = owed{} // the NAK says as much
	m.sendAcknowledge(f.syndrome, f.psn)
	err := failure(f.status, "refused the peer's request at PSN %v: %w", f.psn, f.Refusal)
	claimed := m.resp.claimed
	if claimed {
		m.completeReceive(Completion{Op: CompletedRecv}, false, err)
	}
	if claimed && f.syndrome != packet.NAKRemoteAccess {
		m.fail(err)
	} else {
		m.failWith(eventFor(statusFor(f.syndrome)), err)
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

// receiveUnreliable handles a packet on UC, where a fault costs just the message.
// A receive that it had begun to fill serves the next one.
func (m *machine) receiveUnreliable(p *packet.Packet) {
	r := &m.resp
	if p.Opcode.IsFirst() {
		r.operation, r.psn = 0, p.PSN
	} else if p.PSN != r.psn || r.operation == 0 {
		r.operation = 0
		drop(m, packet.DropOutOfSequence, r.psn, p.PSN)
		return
	}
	r.psn = r.psn.Add(1)
	if _, f := m.execute(p); f != nil {
		r.operation = 0
		m.dropUnreliable(f)
	}
}

// dropUnreliable drops a message on UC or UD. Only a faulty receive is reported,
// and only one that no peer can provoke ends the queue pair.
func (m *machine) dropUnreliable(f *fault) {
	m.countFault(f)
	if f.Reason != packet.DropBadReceive {
		return
	}
	err := &Error{Status: f.status, Cause: f.Refusal}
	m.completeReceive(Completion{Op: CompletedRecv}, false, err)
	if f.status != LocalLengthError {
		m.fail(err)
	}
}
