package udp

import (
	"errors"
	"net"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// A parking is where the reader of a batched socket sleeps.
//
// The runtime's poller has the kernel wake an idle thread for every datagram that
// a socket sends or receives, even if nobody waits for it. So the socket is kept
// out of that poller, inside an epoll instance that is in it, and that watches the
// socket only while the reader is parked.
type parking struct {
	socket syscall.RawConn
	file   *os.File // the epoll instance
	raw    syscall.RawConn

	// Bound once, since new closures would be allocated.
	step  func(epoll uintptr) bool
	arm   func(socket uintptr)
	epoll int
	event unix.EpollEvent
	armed bool
	err   error
}

// detach takes conn's socket out of the runtime's poller, and closes conn.
func detach(conn *net.UDPConn, raw syscall.RawConn) (*os.File, *parking, error) {
	var (
		fd  int
		err error
	)
	if closed := raw.Control(func(old uintptr) { fd, err = unix.FcntlInt(old, unix.F_DUPFD_CLOEXEC, 0) }); closed != nil || err != nil {
		return nil, nil, errors.Join(closed, err)
	}
	p := new(parking)
	if err := p.open(fd); err != nil {
		return nil, nil, errors.Join(err, unix.Close(fd))
	}
	// Package os leaves a blocking descriptor alone. Each call asks not to wait.
	_ = unix.SetNonblock(fd, false)
	file := os.NewFile(uintptr(fd), "udp")
	p.socket, _ = file.SyscallConn() // fails only for a nil file
	_ = conn.Close()
	return file, p, nil
}

func (p *parking) open(socket int) error {
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return err
	}
	err = errors.Join(unix.SetNonblock(epoll, true),
		unix.EpollCtl(epoll, unix.EPOLL_CTL_ADD, socket, &unix.EpollEvent{Events: unix.EPOLLONESHOT}))
	if err != nil {
		return errors.Join(err, unix.Close(epoll))
	}
	p.file, p.epoll = os.NewFile(uintptr(epoll), "epoll"), epoll
	p.raw, _ = p.file.SyscallConn()
	p.step = p.watch
	p.arm = func(socket uintptr) { p.err = unix.EpollCtl(epoll, unix.EPOLL_CTL_MOD, int(socket), &p.event) }
	return nil
}

func (p *parking) close() error { return p.file.Close() }

// untilReadable parks until a datagram has arrived.
func (p *parking) untilReadable() error { return p.until(unix.EPOLLIN) }

// passThrough parks and comes straight back, since a socket is writable unless its
// buffer is half full. On the way, the runtime wakes everyone else whose socket is ready.
func (p *parking) passThrough() { _ = p.until(unix.EPOLLIN | unix.EPOLLOUT) }

func (p *parking) until(events uint32) error {
	p.event.Events, p.armed = events|unix.EPOLLONESHOT, false
	if p.raw.Read(p.step) != nil {
		return net.ErrClosed
	}
	return p.err
}

// watch arms the epoll instance and asks to wait. Called again after that wait, it
// takes the event, which disarms the instance.
func (p *parking) watch(uintptr) (done bool) {
	if p.armed {
		return takeEvent(p.epoll)
	}
	if p.socket.Control(p.arm) != nil {
		p.err = net.ErrClosed
	}
	p.armed = true
	return p.err != nil
}
