package udp

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"

	"github.com/goroce/roce/internal/link"
)

// cause returns the link error that err amounts to, or else err.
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
	if errors.Is(err, os.ErrPermission) {
		return fmt.Errorf("%w (%w)", link.ErrBlocked, err)
	}
	for _, unreachable := range errsUnreachable {
		if !errors.Is(err, unreachable) {
			continue
		}
		if src.IsValid() && vanished(src) {
			return link.ErrNoSource
		}
		return link.ErrNoRoute
	}
	return cause(err)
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
