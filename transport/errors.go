package transport

import (
	"errors"
	"fmt"

	"github.com/goroce/roce/internal/cm"
	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/ports"
	"github.com/goroce/roce/packet/mad"
	"github.com/goroce/roce/transport/internal/conn"
)

// These are the errors of a device, for [errors.Is]. Once a device is closed, every call that would
// make an object, post work or wait fails with an error that matches [net.ErrClosed].
var (
	// ErrLimit means that one of the device's [Limits] would be exceeded.
	ErrLimit = engine.ErrLimit

	// ErrPortTaken means that another socket has the UDP port, or another listener the service
	// port.
	ErrPortTaken = link.ErrAddrInUse
)

// These are the errors of connections, for [errors.Is]. See also [RejectError].
var (
	// ErrRefused means that the peer's device is alive, but that nothing there listens on the port,
	// or that the listener does not allow this address.
	ErrRefused = errors.New("connection refused")

	// ErrFull means that the peer's listener is at a limit, either in all or for this host. It
	// comes as a [RejectError].
	ErrFull = errors.New("the server is full")

	// ErrUnreachable means that there is no route to the peer or no answer, or that it has
	// gone or restarted.
	ErrUnreachable = conn.ErrUnreachable

	// ErrEncryption means that only one end encrypts, or that one end has refused the other's
	// certificate or key. The underlying error of package tls or x509 is wrapped too.
	ErrEncryption = link.ErrEncryption

	// ErrClosedByPeer means that the peer ended the connection or the request.
	ErrClosedByPeer = cm.ErrClosedByPeer
)

// A RejectError reports that a peer turned a request down for any reason other
// than [ErrRefused].
type RejectError struct {
	_ struct{} // keyed literals only

	Reason      mad.Reason // [mad.ReasonConsumer] if it was the application's choice
	PrivateData []byte     // the peer's, padded with zeros
}

// Error names the reason.
func (e *RejectError) Error() string {
	text := fmt.Sprintf("rejected by the peer: %v (reason %d)", e.Reason, e.Reason)
	if e.Is(ErrFull) {
		text += "; " + ErrFull.Error()
	}
	return text
}

// Is makes a rejection for want of resources match [ErrFull].
func (e *RejectError) Is(target error) bool {
	return target == ErrFull && (e.Reason == mad.ReasonNoResources || e.Reason == mad.ReasonNoQP)
}

// publicError translates an error of the connection manager into one of this package's.
func publicError(err error) error {
	rejection, rejected := errors.AsType[*cm.RejectError](err)
	switch {
	case rejected && rejection.Reason == mad.ReasonServiceID:
		return ErrRefused
	case rejected && cm.DemandsEncryption(rejection.Data):
		return engine.ErrPeerEncrypts
	case rejected:
		return &RejectError{Reason: rejection.Reason, PrivateData: rejection.Data}
	case errors.Is(err, ports.ErrExhausted):
		return fmt.Errorf("%w: %w", ErrLimit, err)
	case errors.Is(err, cm.ErrSilent):
		return fmt.Errorf("%w: %w", ErrUnreachable, err)
	}
	return err
}

// checkData returns an error if private data is longer than a message's room.
func checkData(data []byte, room int) error {
	if len(data) > room {
		return fmt.Errorf("private data is %d bytes, but may be at most %d", len(data), room)
	}
	return nil
}

// wrapCM names the operation in *err, if there is an error.
func wrapCM(err *error, operation string, addr any) {
	if *err != nil {
		*err = fmt.Errorf("transport: %s %v: %w", operation, addr, *err)
	}
}
