package udp

import "golang.org/x/sys/windows"

const (
	errAddrInUse        = windows.WSAEADDRINUSE
	errAddrNotAvailable = windows.WSAEADDRNOTAVAIL
	errMessageSize      = windows.WSAEMSGSIZE
	errNoBuffers        = windows.WSAENOBUFS
)

var errsUnreachable = []error{
	windows.WSAENETUNREACH, windows.WSAEHOSTUNREACH, windows.WSAENETDOWN, windows.WSAEINVAL,
	windows.ERROR_NETWORK_UNREACHABLE, windows.ERROR_HOST_UNREACHABLE, errAddrNotAvailable,
}
