package udp

import (
	"encoding/binary"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"
)

// An mmsghdr is one message of sendmmsg or recvmmsg.
type mmsghdr struct {
	unix.Msghdr
	transferred uint32
}

func (m *mmsghdr) point(name *sockaddr, data *unix.Iovec, control []byte) {
	m.Name, m.Namelen = &name[0], uint32(len(name))
	m.Iov, m.Iovlen = data, 1
	m.Control = unsafe.SliceData(control)
	m.SetControllen(len(control))
}

func iovec(data []byte) unix.Iovec {
	v := unix.Iovec{Base: unsafe.SliceData(data)}
	v.SetLen(len(data))
	return v
}

// errClosed is what mmsg gives for a socket that is closed.
const errClosed = unix.EBADF

// mmsg makes the call that trap names, and returns how many messages it moved.
// The socket never blocks, so the scheduler need not be told, which would let it
// hand the processor to another thread in the middle of a large copy.
func (s *socket) mmsg(trap uintptr, messages []mmsghdr, flags uintptr) (n int, errno unix.Errno) {
	s.inUse.RLock()
	defer s.inUse.RUnlock()
	if s.closed.Load() {
		return 0, errClosed
	}
	for {
		moved, _, errno := unix.RawSyscall6(trap, s.fd, uintptr(unsafe.Pointer(&messages[0])), uintptr(len(messages)),
			unix.MSG_DONTWAIT|flags, 0, 0)
		switch errno {
		case 0:
			return int(moved), 0
		case unix.EINTR:
		default:
			return 0, errno
		}
	}
}

// takeEvent reports whether an epoll instance had an event. It never waits, and
// telling the scheduler would wake the runtime's monitor thread each time.
func takeEvent(epoll int) bool {
	var event unix.EpollEvent
	n, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(epoll), uintptr(unsafe.Pointer(&event)), 1, 0, 0, 0)
	return errno == 0 && n > 0
}

// A sockaddr is a sockaddr_in6, or a sockaddr_in with room to spare.
type sockaddr [unix.SizeofSockaddrInet6]byte

func (s *sockaddr) set(addr netip.AddrPort, scope int) {
	*s = sockaddr{}
	binary.BigEndian.PutUint16(s[2:], addr.Port())
	if ip := addr.Addr(); ip.Is4() {
		binary.NativeEndian.PutUint16(s[:], unix.AF_INET)
		*(*[4]byte)(s[4:]) = ip.As4()
	} else {
		binary.NativeEndian.PutUint16(s[:], unix.AF_INET6)
		*(*[16]byte)(s[8:]) = ip.As16()
		binary.NativeEndian.PutUint32(s[24:], uint32(scope))
	}
}

func (s *sockaddr) get(zones *addressCache) netip.AddrPort {
	port := binary.BigEndian.Uint16(s[2:])
	if binary.NativeEndian.Uint16(s[:]) == unix.AF_INET {
		return netip.AddrPortFrom(netip.AddrFrom4([4]byte(s[4:])), port)
	}
	scope := int(binary.NativeEndian.Uint32(s[24:]))
	return netip.AddrPortFrom(zones.zoned(netip.AddrFrom16([16]byte(s[8:])).Unmap(), scope), port)
}
