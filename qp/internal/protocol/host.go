package protocol

import (
	"fmt"

	"github.com/goroce/roce/internal/verbs"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
)

// A Host is the queue pair around a [Machine]. Any of its methods may stop the machine.
type Host interface {
	SendQueue
	RecvQueue
	Memory

	// Drop counts the packet in hand as dropped or refused. Unless WantsDetail holds, the
	// evidence may be empty.
	Drop(reason packet.DropReason, expected, actual string)
	WantsDetail(packet.DropReason) bool
	Count(kind verbs.Incident, n uint64)

	// Keep charges n bytes of packets that came early to the device's receive memory, and reports
	// whether there was room for them and for spare bytes more. Release undoes it.
	Keep(n int, spare int64) bool
	Release(n int)

	// PullReplies calls [Responder.PullReplies] at once, with room for a whole window.
	PullReplies()
	// Refuse fails the queue pair, which has sent a NAK that gives the requester a status.
	Refuse(err *Error, theirs Status)
}

// A SendQueue holds the requests, which are numbered from 0 without wrapping.
type SendQueue interface {
	Request(index uint64) *Request
	// Withdrawn reports whether w, which is Cancellable, was cancelled before any of it was sent.
	Withdrawn(w *Request) bool
	// Start checks w, or carries it out if it is local, and sets its Err if that fails. Gather
	// fills p from an offset of its data, or sets its Err. Both also return false, without an
	// error, if they have to be called again later; Start does so only then.
	Start(w *Request) bool
	Gather(w *Request, p verbs.Payloads, offset int) bool
	// Address aims the next packet at the destination of w, a datagram, and returns its fields.
	Address(w *Request) (to, from packet.QPN, key packet.QKey)
	// Scatter stores a part of w's result. The parts come in order.
	Scatter(w *Request, p verbs.Payloads, offset int) error
	// Complete ends w, the oldest request, with success if err is nil. It reports whether it has
	// succeeded; if not, the others are flushed. A flushed request's error has no cause.
	Complete(w *Request, err *Error) bool
}

// A RecvQueue holds the receives. One at a time is taken, and then filled and completed.
type RecvQueue interface {
	// TakeRecv takes a receive, unless one is taken already, and returns its length.
	TakeRecv() (length int64, ok bool)
	// Place stores a part of a message in that receive. The parts come in order.
	Place(p verbs.Payloads, offset int, last bool) *verbs.Refusal
	Deliver(Message)
	// FailRecv completes the receive with an error, and if that is fatal fails the queue pair.
	FailRecv(err *Error, fatal bool)
}

// A Message is what has arrived in a receive.
type Message struct {
	Last        packet.Opcode // of its last packet, which tells what kind it is and which fields count
	Len         int
	From        packet.QPN
	Imm         uint32
	Invalidated packet.RKey
	Solicited   bool
}

// Memory is what the peer can reach by a key. The methods are those of [mr.DMA].
type Memory interface {
	Write(at mr.Remote, p verbs.Payloads, changes int, first bool) *verbs.Refusal
	Read(at mr.Remote, p verbs.Payloads, repeated bool) *verbs.Refusal
	Atomic(at mr.Remote, need mr.Access, change verbs.Change) (old uint64, _ *verbs.Refusal)
	Flush(at mr.Remote, need mr.Access, whole bool) *verbs.Refusal
	Invalidate(packet.RKey) error
}

// A Status is a qp.Status.
type Status uint8

// These are the ways in which the protocol can fail a request or a receive.
const (
	LocalLengthError     Status = 1
	LocalOperationError  Status = 2
	LocalProtectionError Status = 4
	Flushed              Status = 5
	BadResponse          Status = 7
	LocalAccessError     Status = 8
	RemoteInvalidRequest Status = 9
	RemoteAccessError    Status = 10
	RemoteOperationError Status = 11
	RetryExceeded        Status = 12
	RNRRetryExceeded     Status = 13
)

// An Error says why a request or a receive has failed. It never changes.
type Error struct {
	Status Status
	Cause  error
}

// errorf returns an Error whose cause is formatted by [fmt.Errorf].
func errorf(status Status, format string, args ...any) *Error {
	return &Error{status, fmt.Errorf(format, args...)}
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
