//go:build unix

package udp

import (
	"syscall"

	"golang.org/x/sys/unix"
)

// A handle is a socket as package syscall takes it.
type handle = int

const (
	errAddrInUse        = unix.EADDRINUSE
	errAddrNotAvailable = unix.EADDRNOTAVAIL
	errMessageSize      = unix.EMSGSIZE
	errNoBuffers        = unix.ENOBUFS
)

// Linux gives EINVAL for a blackhole route and for a loopback source with a
// remote destination.
var errsUnreachable = []syscall.Errno{
	unix.ENETUNREACH, unix.EHOSTUNREACH, unix.ENETDOWN, unix.ENODEV, unix.EINVAL, errAddrNotAvailable,
}
