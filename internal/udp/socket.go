package udp

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/goroce/roce/internal/link"
)

// An endpoint is one socket of the operating system.
type endpoint struct {
	conn *net.UDPConn // nil on the batched path, which has file instead
	file *os.File
	raw  syscall.RawConn
	addr netip.AddrPort // may be a wildcard
}

// newEndpoint sets conn up for RoCE. With askDestination, each datagram that it
// reads comes with the address that it was sent to.
func newEndpoint(conn *net.UDPConn, addr netip.AddrPort, buffer int, askDestination bool) (*endpoint, error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return nil, err
	}
	e := &endpoint{conn: conn, raw: raw, addr: addr}
	if buffer > 0 {
		e.growBuffers(min(buffer, maxBuffer))
	}
	return e, e.configure(askDestination)
}

// maxBuffer keeps a size within a C int even after Linux has doubled it.
const maxBuffer = 1<<30 - 1

func (e *endpoint) is4() bool      { return e.addr.Addr().Is4() }
func (e *endpoint) wildcard() bool { return e.addr.Addr().IsUnspecified() }

// withFD calls f with a descriptor that stays open until f returns.
func (e *endpoint) withFD(f func(fd uintptr) error) (err error) {
	if e.raw.Control(func(fd uintptr) { err = f(fd) }) != nil {
		return net.ErrClosed
	}
	return err
}

// A socket implements [link.Socket].
type socket struct {
	*endpoint
	granted   link.Info // the part that never changes
	addresses addressCache
	parking   *parking // nil on the portable path
	groups    groups

	bounces    bounces
	queueDrops atomic.Uint64

	// The batched path's system calls use the descriptor directly, since going through raw
	// costs a tenth of a poll. They hold inUse for reading, and check closed. Close takes it
	// for writing, so the number is never reused under a call.
	fd     uintptr
	inUse  sync.RWMutex
	closed atomic.Bool

	writer  sync.Mutex // held by a send that may wait; guards the write deadline and marking
	marking marking
}

func newSocket(conn *net.UDPConn, ip netip.Addr, opts link.Options) (*socket, error) {
	e, err := newEndpoint(conn, localAddr(conn), opts.Buffer, ip.IsUnspecified())
	if err != nil {
		return nil, err
	}
	s := &socket{endpoint: e, granted: link.Info{Addr: e.addr}}
	if s.granted.ReceiveBuffer, s.granted.SendBuffer, err = e.bufferSizes(); err != nil {
		return nil, err
	}
	if !opts.Portable {
		err = s.enableBatching(opts)
	}
	return s, err
}

func (s *socket) Info() link.Info {
	info := s.granted
	info.Overflows = s.overflows() + s.groups.overflows()
	info.QueueDrops = s.queueDrops.Load()
	return info
}

func (s *socket) Close() error {
	if s.closed.Swap(true) {
		return net.ErrClosed
	}
	s.groups.close()
	if s.granted.Batched {
		s.inUse.Lock()
		defer s.inUse.Unlock()
		return errors.Join(s.file.Close(), s.parking.close())
	}
	return s.conn.Close()
}

// bounces is a socket's side of the queue in which Linux keeps ICMP errors.
type bounces struct {
	report func(link.ICMPError)
	mu     sync.Mutex    // makes a reader wait until all that another has taken is counted
	count  atomic.Uint64 // of ICMP errors so far
}
