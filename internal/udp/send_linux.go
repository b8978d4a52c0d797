package udp

import (
	"errors"
	"net"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goroce/roce/internal/link"
)

// A sendCall is the arguments of one sendmmsg. Each sender takes its own from a
// pool, so that senders share nothing but the descriptor.
type sendCall struct {
	messages [link.MaxSegments]mmsghdr
	data     [link.MaxSegments]unix.Iovec
	control  [controlSize]byte
	name     sockaddr
}

var sendCalls = sync.Pool{New: func() any { return new(sendCall) }}

func (s *socket) sendBatched(b *link.Batch, ifindex int) error {
	c := sendCalls.Get().(*sendCall)
	defer sendCalls.Put(c)
	c.name.set(b.Dst, ifindex)
	control := s.appendControl(c.control[:0], b.Envelope, ifindex)
	if !b.Counted {
		return s.transmit(c, b.Buf, b.Size, control)
	}
	err := s.transmit(c, b.Buf, len(b.Buf), appendSegmentSize(control, b.Size))
	// A route without GSO gives EIO or EINVAL. So does, on some kernels, a segment
	// above the MTU or a bad source. Only sending singly tells which it is.
	if errors.Is(err, unix.EIO) || errors.Is(err, unix.EINVAL) {
		return link.ErrNoGSO
	}
	return err
}

// transmit sends buf as messages of size bytes.
func (s *socket) transmit(c *sendCall, buf []byte, size int, control []byte) error {
	for len(buf) > 0 {
		n := 0
		for ; n < len(c.messages) && len(buf) > 0; n++ {
			end := min(size, len(buf))
			c.data[n], buf = iovec(buf[:end]), buf[end:]
			c.messages[n].point(&c.name, &c.data[n], control)
		}
		if err := s.sendAll(c.messages[:n]); err != nil {
			return err
		}
	}
	return nil
}

// sendAll sends messages, and waits up to sendPatience in all if the buffer is full.
func (s *socket) sendAll(messages []mmsghdr) error {
	var deadline time.Time
	for len(messages) > 0 {
		n, errno := s.mmsg(unix.SYS_SENDMMSG, messages)
		messages = messages[n:]
		switch {
		case errno == 0:
			continue
		case errno == errClosed:
			return net.ErrClosed
		case errno != unix.EAGAIN && errno != unix.ENOBUFS:
			return errno
		case deadline.IsZero():
			deadline = time.Now().Add(sendPatience)
		case time.Now().After(deadline):
			return link.ErrSendFull
		}
		s.awaitRoom(errno)
	}
	return nil
}

// awaitRoom waits a moment for the socket's buffer. After ENOBUFS it just waits, since
// nothing reports when a device's queue has room again.
func (s *socket) awaitRoom(errno unix.Errno) {
	_ = s.withFD(func(fd uintptr) error {
		watch := []unix.PollFd{{Fd: int32(fd), Events: unix.POLLOUT}}
		if errno == unix.ENOBUFS {
			watch = nil
		}
		_, err := unix.Poll(watch, int(errorPause.Milliseconds()))
		return err // the next try tells
	})
}
