package udp

import (
	"errors"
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
	defer s.poll.noteSend()
	c.name.set(b.Dst, ifindex)
	control := s.appendControl(c.control[:0], b.Path, ifindex)

	var refusal error
	if n := b.Len(); n > 1 && n <= link.MaxSegments && len(b.Buf) <= link.MaxBytes && s.gso.Load() {
		b.Seal(true)
		refusal = s.transmit(c, b.Buf, len(b.Buf), appendSegmentSize(control, b.Size))
		// A route without GSO gives EIO or EINVAL. So does, on some kernels, a
		// segment above the MTU or a bad source: sending singly tells which.
		if !errors.Is(refusal, unix.EIO) && !errors.Is(refusal, unix.EINVAL) {
			return refusal
		}
	}
	b.Seal(false)
	err := s.transmit(c, b.Buf, b.Size, control)
	if err == nil && refusal != nil {
		s.gso.Store(false)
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
		// call, and unlike Write admits any number of goroutines at once.
		err := c.outcome(s.raw.Control(c.flush))
		if err != nil && (c.errno == unix.EAGAIN || c.errno == unix.ENOBUFS) {
			err = s.flushWaiting(c)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// flushWaiting finishes a call that found the send buffer full.
func (s *socket) flushWaiting(c *sendCall) error {
	deadline := time.Now().Add(sendPatience)
	s.writer.Lock()
	defer s.writer.Unlock()
	return s.writeUntil(deadline, func() error {
		return c.outcome(s.raw.Write(func(fd uintptr) bool {
			c.flush(fd)
			return c.errno != unix.EAGAIN
		}))
	})
}

// outcome returns the runtime's error, or else the kernel's.
func (c *sendCall) outcome(err error) error {
	if err == nil && c.errno != 0 {
		return c.errno
	}
	return err
}
