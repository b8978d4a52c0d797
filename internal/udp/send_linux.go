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
		return s.transmit(c, b.Buf, b.Size(), 1, control)
	}
	err := s.transmit(c, b.Buf, len(b.Buf), b.Len(), appendSegmentSize(control, b.Size()))
	// A route without GSO gives EIO or EINVAL. So does, on some kernels, a segment
	// above the MTU or a bad source. Only sending singly tells which it is.
	if errors.Is(err, unix.EIO) || errors.Is(err, unix.EINVAL) {
		return link.ErrNoGSO
	}
	return err
}

// transmit sends buf as messages of size bytes, each of so many datagrams.
func (s *socket) transmit(c *sendCall, buf []byte, size, datagrams int, control []byte) error {
	for len(buf) > 0 {
		n := 0
		for ; n < len(c.messages) && len(buf) > 0; n++ {
			end := min(size, len(buf))
			c.data[n], buf = iovec(buf[:end]), buf[end:]
			c.messages[n].point(&c.name, &c.data[n], control)
		}
		if err := s.sendAll(c.messages[:n], datagrams); err != nil {
			return err
		}
	}
	return nil
}

// sendAll sends messages of so many datagrams each, and waits up to sendPatience in all if the
// buffer is full.
func (s *socket) sendAll(messages []mmsghdr, datagrams int) error {
	const mostFailures = 64
	var (
		deadline time.Time
		failures suspicion
	)
	for len(messages) > 0 {
		n, errno := s.mmsg(unix.SYS_SENDMMSG, messages, 0)
		messages = messages[n:]
		switch {
		case errno == 0:
			failures = suspicion{}
		case errno == errClosed:
			return net.ErrClosed
		case errno == unix.ENOBUFS: // a loss like any other, which congestion control must see
			s.queueDrops.Add(uint64(datagrams))
			messages = messages[1:]
		case errno != unix.EAGAIN && failures.isOwn(s):
			return errno
		case failures.failures > mostFailures:
			return errFlooded
		case errno != unix.EAGAIN:
		case deadline.IsZero():
			deadline = time.Now().Add(sendPatience)
		case time.Now().After(deadline):
			return link.ErrSendFull
		default:
			s.awaitRoom()
		}
	}
	return nil
}

var errFlooded = errors.New("a flood of ICMP errors keeps the socket from sending")

// awaitRoom waits a moment for the socket's buffer.
func (s *socket) awaitRoom() {
	_ = s.withFD(func(fd uintptr) error {
		_, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLOUT}}, int(errorPause.Milliseconds()))
		return err // the next try tells
	})
}
