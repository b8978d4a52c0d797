//go:build unix

package udp

import "golang.org/x/sys/unix"

const (
	errAddrInUse        = unix.EADDRINUSE
	errAddrNotAvailable = unix.EADDRNOTAVAIL
	errMessageSize      = unix.EMSGSIZE
	errNoBuffers        = unix.ENOBUFS
)

// Linux gives EINVAL for a blackhole route and for a loopback source with a
// remote destination.
var errsUnreachable = []error{
	unix.ENETUNREACH, unix.EHOSTUNREACH, unix.ENETDOWN, unix.ENODEV, unix.EINVAL, errAddrNotAvailable,
}
