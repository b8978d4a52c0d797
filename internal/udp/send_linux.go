package udp

import (
	"encoding/binary"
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

func (s *batchSocket) Send(b *link.Batch) error { return s.send(b, s.sendBatched) }

func (s *batchSocket) sendBatched(b *link.Batch, ifindex int) error {
	c := sendCalls.Get().(*sendCall)
	defer sendCalls.Put(c)
	c.name.set(b.Dst, ifindex)
	control := s.appendControl(c.control[:0], b.Envelope, ifindex)
	if !b.Counted {
		return s.transmit(c, b.Buf, b.Size(), 1, control)
	}
	var size [2]byte
	binary.NativeEndian.PutUint16(size[:], uint16(b.Size()))
	err := s.transmit(c, b.Buf, len(b.Buf), b.Len(), appendCmsg(control, cmsgKind{unix.SOL_UDP, unix.UDP_SEGMENT}, size[:]))
	// A route without GSO gives EIO or EINVAL. So does, on some kernels, a segment
	// above the MTU or a bad source. Only sending singly tells which it is.
	if errors.Is(err, unix.EIO) || errors.Is(err, unix.EINVAL) {
		return link.ErrNoGSO
	}
	return err
}

var errFlooded = errors.New("a flood of ICMP errors keeps the socket from sending")

// transmit sends buf as messages of size bytes, each of so many datagrams. It waits up to
// sendTimeout in all if the socket's buffer is full.
func (s *batchSocket) transmit(c *sendCall, buf []byte, size, datagrams int, control []byte) error {
	const mostFailures = 64
	var (
		deadline time.Time
		failures int
		seen     uint64 // the count of ICMP errors after the last failure
	)
	for len(buf) > 0 {
		n := 0
		for ; n < len(c.messages) && n*size < len(buf); n++ {
			c.messages[n].point(&c.name, &c.data[n], buf[n*size:min((n+1)*size, len(buf))], control)
		}
		sent, errno := s.mmsg(unix.SYS_SENDMMSG, c.messages[:n], 0)
		switch {
		case errno == 0:
			failures = 0
		case errno == errClosed:
			return net.ErrClosed
		case errno == unix.ENOBUFS: // a loss like any other, which congestion control must see
			s.queueDrops.Add(uint64(datagrams))
			sent = 1
		case failures > mostFailures:
			return errFlooded
		case errno != unix.EAGAIN:
			// A failure is the send's own if it comes again with no ICMP error in between.
			_, count := s.readErrors()
			if failures > 0 && count == seen {
				return errno
			}
			failures, seen = failures+1, count
		case deadline.IsZero():
			deadline = time.Now().Add(sendTimeout)
		case time.Now().After(deadline):
			return link.ErrSendFull
		default:
			_ = s.withFD(func(fd int) error {
				_, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLOUT}}, int(errorPause.Milliseconds()))
				return err // the next try tells
			})
		}
		buf = buf[min(sent*size, len(buf)):]
	}
	return nil
}
