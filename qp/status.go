package qp

import (
	"errors"
	"fmt"

	"github.com/goroce/roce/internal/enum"
	"github.com/goroce/roce/qp/internal/protocol"
)

// A Status says how a work request ended. It implements error, so that
// errors.Is(err, qp.RetryExceeded) works at every level of the API.
//
//nolint:errname // the names follow libibverbs, and Success is no error
type Status uint8

// These are the statuses that the engine produces, with libibverbs' numbers.
//
//nolint:errname // the names follow libibverbs, and Success is no error
const (
	Success              Status = 0
	LocalLengthError     Status = 1
	LocalOperationError  Status = 2
	LocalProtectionError Status = 4
	Flushed              Status = 5
	WindowBindError      Status = 6
	BadResponse          Status = 7
	LocalAccessError     Status = 8
	RemoteInvalidRequest Status = 9
	RemoteAccessError    Status = 10
	RemoteOperationError Status = 11
	RetryExceeded        Status = 12
	RNRRetryExceeded     Status = 13
)

var statusNames = map[Status]string{
	Success:              "SUCCESS",
	LocalLengthError:     "LOC_LEN_ERR",
	LocalOperationError:  "LOC_QP_OP_ERR",
	LocalProtectionError: "LOC_PROT_ERR",
	Flushed:              "WR_FLUSH_ERR",
	WindowBindError:      "MW_BIND_ERR",
	BadResponse:          "BAD_RESP_ERR",
	LocalAccessError:     "LOC_ACCESS_ERR",
	RemoteInvalidRequest: "REM_INV_REQ_ERR",
	RemoteAccessError:    "REM_ACCESS_ERR",
	RemoteOperationError: "REM_OP_ERR",
	RetryExceeded:        "RETRY_EXC_ERR",
	RNRRetryExceeded:     "RNR_RETRY_EXC_ERR",
}

// String returns libibverbs' name for s, without its prefix.
func (s Status) String() string { return enum.Name(s, statusNames, "Status") }

// Error returns the same as String.
func (s Status) Error() string { return s.String() }

// These are errors of posting and polling, for [errors.Is]. On an object that is destroyed, or that
// belongs to a closed device, posting and polling fail with an error that matches [net.ErrClosed].
var (
	ErrQueueFull = errors.New("queue is full")               // post again after a completion
	ErrOverflow  = errors.New("completion queue overflowed") // see [CQ]
)

// An Error says why a work request or a queue pair failed. It matches its Status
// and its Cause in [errors.Is].
type Error struct {
	_ struct{} // keyed literals only

	Status Status

	// Sent is false if the peer cannot have seen any of the request, and true if
	// it may have taken effect there, in whole or in part.
	Sent bool

	// Index is the place of the request in a list that was given to Do, and otherwise 0.
	// Those before it have succeeded.
	Index int

	// Cause holds the evidence and the likely reason. For a flushed request it
	// is what ended the queue pair.
	Cause error
}

// Error returns the status and the cause.
func (e *Error) Error() string { return fmt.Sprintf("%v: %v", e.Status, e.Cause) }

// Unwrap returns the status and the cause.
func (e *Error) Unwrap() []error {
	if e.Cause == nil {
		return []error{e.Status}
	}
	return []error{e.Status, e.Cause}
}

func (s Status) because(cause error) *protocol.Error {
	return &protocol.Error{Status: protocol.Status(s), Cause: cause}
}

func errorOf(err *protocol.Error) *Error { return &Error{Status: Status(err.Status), Cause: err.Cause} }
