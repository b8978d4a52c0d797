package udp

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"

	"github.com/goroce/roce/internal/link"
)

// wrap puts what was attempted before *err, if that is set, and replaces a system's error by the
// link error that it amounts to.
func wrap(err *error, format string, args ...any) {
	if *err != nil {
		*err = fmt.Errorf("%s: %w", fmt.Sprintf(format, args...), cause(*err))
	}
}

func cause(err error) error {
	switch {
	case errors.Is(err, net.ErrClosed):
		return net.ErrClosed
	case errors.Is(err, os.ErrDeadlineExceeded):
		return link.ErrSendFull
	case errors.Is(err, errAddrInUse):
		return link.ErrAddrInUse
	case errors.Is(err, errAddrNotAvailable):
		return link.ErrNoSource
	case errors.Is(err, errMessageSize):
		return link.ErrTooLarge
	}
	return err
}

// pathCause is cause for an attempt to reach a peer from src, which may be
// invalid. Systems use the same few errors for a missing route and for a source
// address that has gone, so it looks which it is.
func pathCause(err error, src netip.Addr) error {
	switch errno, _ := errors.AsType[syscall.Errno](err); {
	case errors.Is(err, os.ErrPermission):
		return fmt.Errorf("%w (%w)", link.ErrBlocked, err)
	case !slices.Contains(errsUnreachable, errno):
		return cause(err)
	case src.IsValid() && !src.IsUnspecified() && vanished(src):
		return link.ErrNoSource
	}
	return link.ErrNoRoute
}

func vanished(ip netip.Addr) bool {
	conn, err := bind(ip, 0)
	if err != nil {
		// A link-local address cannot be bound at all once its interface is gone.
		return errors.Is(err, errAddrNotAvailable) || ip.Zone() != ""
	}
	_ = conn.Close()
	return false
}
