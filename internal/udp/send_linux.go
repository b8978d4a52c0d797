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

	unsent []mmsghdr
	errno  unix.Errno    // why some are unsent
	flush  func(uintptr) // bound once, since a new closure would be allocated
}

var sendCalls = sync.Pool{New: func() any {
	c := new(sendCall)
	c.flush = func(fd uintptr) {
		for c.errno = 0; len(c.unsent) > 0 && c.errno == 0; {
			var n int
			n, c.errno = mmsg(unix.SYS_SENDMMSG, fd, c.unsent)
			c.unsent = c.unsent[n:]
		}
	}
	return c
}}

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
		c.unsent = c.messages[:n]
		// Control keeps the descriptor from being closed and reused under the
		// call, and admits any number of goroutines at once.
		err := c.outcome(s.raw.Control(c.flush))
		if err != nil && c.full() {
			err = s.flushWaiting(c)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// flushWaiting finishes a call that found the send buffer full. It looks again
// every so often, since nothing reports when a device's queue has room again.
func (s *socket) flushWaiting(c *sendCall) error {
	deadline := time.Now().Add(sendPatience)
	for time.Now().Before(deadline) {
		err := s.withFD(func(fd uintptr) error {
			watch := []unix.PollFd{{Fd: int32(fd), Events: unix.POLLOUT}}
			if c.errno == unix.ENOBUFS {
				watch = nil
			}
			_, _ = unix.Poll(watch, int(errorPause.Milliseconds())) // the next try tells
			c.flush(fd)
			return nil
		})
		if err != nil || !c.full() {
			return c.outcome(err)
		}
	}
	return link.ErrSendFull
}

func (c *sendCall) full() bool { return c.errno == unix.EAGAIN || c.errno == unix.ENOBUFS }

// outcome returns the kernel's error, unless the descriptor was closed.
func (c *sendCall) outcome(closed error) error {
	switch {
	case closed != nil:
		return net.ErrClosed
	case c.errno != 0:
		return c.errno
	}
	return nil
}
