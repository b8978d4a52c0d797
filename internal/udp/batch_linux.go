package udp

import (
	"cmp"
	"encoding/binary"
	"errors"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/goroce/roce/internal/link"
)

// A batchSocket is the [link.Socket] of the batched path.
//
// The runtime's poller has the kernel wake an idle thread for every datagram that a socket sends or
// receives, even if nobody waits for it. So the socket is kept out of that poller, inside an epoll
// instance that is in it, and that watches the socket only while the reader is parked.
type batchSocket struct {
	*socket
	epoll *os.File

	// The system calls use the descriptors directly, since going through raw costs a tenth of a
	// poll. They hold inUse for reading, and check closed. Close takes it for writing, so no number
	// is reused under a call.
	fd, epollFD int
	inUse       sync.RWMutex

	queueDrops atomic.Uint64
	onICMP     func(link.ICMPError)
	icmpMu     sync.Mutex // makes a caller of readErrors wait until all that another has taken is counted
	icmpErrors uint64
}

// batched moves a socket to the batched path, with the offloads that the kernel has, or else closes it.
func batched(portable *socket, opts link.Options) (link.Socket, error) {
	s := &batchSocket{socket: portable, onICMP: opts.OnICMP}
	defer s.conn.Close()
	err := s.withFD(func(fd int) (err error) {
		s.fd, err = unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
		return err
	})
	if err != nil {
		return nil, err
	}
	// Package os leaves a blocking descriptor out of the poller. Each call asks not to wait.
	_ = unix.SetNonblock(s.fd, false)
	s.conn, s.file = nil, os.NewFile(uintptr(s.fd), "udp")
	s.raw, _ = s.file.SyscallConn() // fails only for a nil file
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, errors.Join(err, s.file.Close())
	}
	err = cmp.Or(unix.SetNonblock(epoll, true), unix.EpollCtl(epoll, unix.EPOLL_CTL_ADD, s.fd, &unix.EpollEvent{Events: unix.EPOLLONESHOT}))
	if s.epoll, s.epollFD = os.NewFile(uintptr(epoll), "epoll"), epoll; err != nil {
		return nil, errors.Join(err, s.Close())
	}
	// This also has the kernel tell of datagrams that a local queue has dropped. Without it, a dead
	// peer is found by its silence.
	_ = s.set(s.ip().level, s.ip().receiveErrors, 1)
	_, err = s.get(unix.SOL_UDP, unix.UDP_SEGMENT)
	s.granted.Batched, s.granted.GSO = true, !opts.NoGSO && err == nil
	s.granted.GRO = !opts.NoGRO && s.set(unix.SOL_UDP, unix.UDP_GRO, 1) == nil
	return s, nil
}

func (s *batchSocket) Info() link.Info {
	info := s.socket.Info()
	info.QueueDrops = s.queueDrops.Load()
	return info
}

func (s *batchSocket) Close() error {
	s.inUse.Lock()
	err := s.socket.Close()
	s.inUse.Unlock()
	_ = s.epoll.Close() // waits for a reader that is using it
	return err
}

// An mmsghdr is one message of sendmmsg or recvmmsg.
type mmsghdr struct {
	unix.Msghdr
	transferred uint32
}

// point makes m refer to buf, through data.
func (m *mmsghdr) point(name *sockaddr, data *unix.Iovec, buf, control []byte) {
	m.Name, m.Namelen = &name[0], uint32(len(name))
	m.Iov, m.Iovlen = data, 1
	m.Control, data.Base = unsafe.SliceData(control), unsafe.SliceData(buf)
	m.SetControllen(len(control))
	data.SetLen(len(buf))
}

// errClosed is what mmsg gives for a socket that is closed.
const errClosed = unix.EBADF

// mmsg makes the call that trap names, and returns how many messages it moved.
// The socket never blocks, so the scheduler need not be told, which would let it
// hand the processor to another thread in the middle of a large copy.
func (s *batchSocket) mmsg(trap uintptr, messages []mmsghdr, flags uintptr) (n int, errno unix.Errno) {
	s.inUse.RLock()
	defer s.inUse.RUnlock()
	if s.closed.Load() {
		return 0, errClosed
	}
	for {
		moved, _, errno := unix.RawSyscall6(trap, uintptr(s.fd), uintptr(unsafe.Pointer(&messages[0])), uintptr(len(messages)),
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
