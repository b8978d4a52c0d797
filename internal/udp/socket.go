package udp

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/goroce/roce/internal/link"
)

// A socket is one socket of the operating system, and the [link.Socket] of the portable path.
type socket struct {
	conn      *net.UDPConn // nil on the batched path, which has file instead
	file      *os.File
	raw       syscall.RawConn
	addr      netip.AddrPort // may be a wildcard or a group
	granted   link.Info      // the part that never changes
	addresses addressCache
	closed    atomic.Bool

	writer  sync.Mutex // held by a portable send; guards the write deadline and marking
	marking marking

	mu            sync.Mutex // guards what follows
	joined        map[netip.Addr]membership
	pastOverflows uint64 // of the groups that have been left
}

// maxBuffer keeps a size within a C int even after Linux has doubled it.
const maxBuffer = 1<<30 - 1

// newSocket sets conn, which is bound to ip, up for RoCE, or else closes it.
func newSocket(conn *net.UDPConn, ip netip.Addr, buffer int) (*socket, error) {
	s := &socket{conn: conn, addr: localAddr(conn), joined: make(map[netip.Addr]membership)}
	s.raw, _ = conn.SyscallConn() // fails only for a nil conn
	if buffer > 0 {
		s.growBuffers(min(buffer, maxBuffer))
	}
	receive, receiveErr := s.get(syscall.SOL_SOCKET, syscall.SO_RCVBUF)
	send, sendErr := s.get(syscall.SOL_SOCKET, syscall.SO_SNDBUF)
	if err := cmp.Or(receiveErr, sendErr, s.configure(ip.IsUnspecified() || ip.IsMulticast())); err != nil {
		_ = conn.Close()
		return nil, fmt.Errorf("set socket options: %w", err)
	}
	s.granted = link.Info{Addr: s.addr, ReceiveBuffer: receive / bufferFactor, SendBuffer: send / bufferFactor}
	return s, nil
}

func (s *socket) is4() bool      { return s.addr.Addr().Is4() }
func (s *socket) wildcard() bool { return s.addr.Addr().IsUnspecified() }

// withFD calls f with a descriptor that stays open until f returns.
func (s *socket) withFD(f func(fd handle) error) (err error) {
	if s.raw.Control(func(fd uintptr) { err = f(handle(fd)) }) != nil {
		return net.ErrClosed
	}
	return err
}

func (s *socket) set(level, name, value int) error {
	return s.withFD(func(fd handle) error { return syscall.SetsockoptInt(fd, level, name, value) })
}

func (s *socket) get(level, name int) (value int, err error) {
	err = s.withFD(func(fd handle) (err error) {
		value, err = syscall.GetsockoptInt(fd, level, name)
		return err
	})
	return value, err
}

func (s *socket) Info() link.Info {
	s.mu.Lock()
	defer s.mu.Unlock()
	info := s.granted
	info.Overflows = s.overflows() + s.pastOverflows
	for _, m := range s.joined {
		if m.own != nil {
			info.Overflows += m.own.overflows()
		}
	}
	return info
}

func (s *socket) Close() error {
	if s.closed.Swap(true) {
		return net.ErrClosed
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, m := range s.joined {
		if m.own != nil {
			_ = m.own.Close()
		}
	}
	if s.conn == nil {
		return s.file.Close()
	}
	return s.conn.Close()
}
