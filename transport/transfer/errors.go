package transfer

import (
	"errors"
	"fmt"
	"net"

	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/transfer/internal/control"
)

// These are errors of opening and of operations, for [errors.Is]. The other possible errors are
// those of a [transport.Conn]: the context's, [net.ErrClosed], [transport.ErrUnreachable],
// [transport.ErrFull], or a status such as the one for a store that has failed.
var (
	// ErrNotFound means that nothing is published under the name.
	ErrNotFound = errors.New("nothing is published under that name")

	// ErrDenied means that the server does not let this client open the segment, or write to it.
	ErrDenied = errors.New("permission denied")

	// ErrRevoked means that the server has taken the segment away.
	ErrRevoked = errors.New("the server has revoked the segment")

	// ErrRestarted means that the server has restarted since the segment was opened. Open it again.
	ErrRestarted = errors.New("the server has restarted")

	// ErrDraining means that the server is shutting down, and takes no new batches. Open the name
	// again once the server is back.
	ErrDraining = errors.New("the server is draining")

	// ErrDiffers means that a replica has another size or version than the segment that was opened.
	ErrDiffers = errors.New("the replica differs")

	// ErrIncomplete means that a notice was not sent, because another operation of its batch failed.
	ErrIncomplete = errors.New("the batch is incomplete")

	// ErrRejected means that the server's program has returned an error for a notice.
	ErrRejected = errors.New("the server has rejected the notice")
)

var (
	errForgotten     = fmt.Errorf("%w, since the client was away for too long", ErrRevoked)
	errSegmentClosed = fmt.Errorf("the segment is closed: %w", net.ErrClosed)
	errNoDevice      = errors.New("transfer: the device is nil")
)

// isBadRequest reports whether a connection has ended over a READ or WRITE whose memory is gone at either end.
func isBadRequest(err error) bool {
	return errors.Is(err, qp.RemoteAccessError) || errors.Is(err, qp.RemoteOperationError) || errors.Is(err, qp.LocalProtectionError)
}

var statusErrors = map[control.Status]error{
	control.NotFound: ErrNotFound, control.Denied: ErrDenied, control.Revoked: ErrRevoked,
	control.Full: transport.ErrFull, control.Failed: ErrRejected,
}

// errorIn returns the error that an answer reports, or nil. Any text from the server is quoted, so
// that it cannot inject control characters.
func errorIn(answer *control.Message) error {
	err, known := statusErrors[answer.Status]
	switch {
	case answer.Status == control.Done:
		return nil
	case !known:
		err = fmt.Errorf("the server refuses with status %d", answer.Status)
	}
	if len(answer.Body) > 0 {
		return fmt.Errorf("%w: %q", err, answer.Body)
	}
	return err
}

// refusal returns an answer with a status, and with the text of why if that is set.
func refusal(status control.Status, why error) control.Message {
	answer := control.Message{Status: status}
	if why != nil {
		const longest = 256 // short, since each lease keeps its latest answers
		text := why.Error()
		answer.Body = []byte(text[:min(len(text), longest)])
	}
	return answer
}
