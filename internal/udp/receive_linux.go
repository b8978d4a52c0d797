package udp

import (
	"net"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goroce/roce/internal/link"
)

// A batchReader is the [link.Poller] of the batched path. It reads with recvmmsg.
type batchReader struct {
	socket   *socket
	messages [len(link.Batches{})]mmsghdr
	parts    [len(link.Batches{})]messageParts
	dry      bool // the last poll found nothing
}

// messageParts are what one message of recvmmsg points to.
type messageParts struct {
	batch   *link.Batch // nil if the message must be set up again
	data    unix.Iovec
	control [controlSize]byte
	name    sockaddr
}

func (s *socket) newBatchReader() link.Poller { return &batchReader{socket: s} }

// Receive parks before it reads, because its caller has usually just polled in vain.
func (r *batchReader) Receive(batches *link.Batches) (int, error) {
	for {
		if r.socket.parking.untilReadable() != nil {
			time.Sleep(errorPause)
		}
		r.dry = false // much may have arrived while the thread was waking
		if n, err := r.Poll(batches); n > 0 || err != nil {
			return n, err
		}
		r.socket.readErrors() // which would wake the reader again and again
	}
}

func (r *batchReader) Poll(batches *link.Batches) (int, error) {
	// A socket that was empty a moment ago hardly holds more than one datagram, and the
	// kernel's look for a second would delay the first.
	wanted := len(batches)
	if r.dry {
		wanted = 1
	}
	for i := range wanted {
		if b, parts := readyToRead(&batches[i]), &r.parts[i]; b != parts.batch {
			parts.batch, parts.data = b, iovec(b.Buf[:readSize])
			r.messages[i].point(&parts.name, &parts.data, parts.control[:])
		}
	}
	filled, errno := r.socket.mmsg(unix.SYS_RECVMMSG, r.messages[:wanted], 0)
	switch errno {
	case 0, unix.EAGAIN:
	case errClosed:
		return 0, net.ErrClosed
	default:
		if !r.socket.readErrors() && errno != unix.ECONNREFUSED { // which a sender may have read
			time.Sleep(errorPause)
		}
	}
	r.dry = filled == 0
	for i := range filled {
		m, parts := &r.messages[i], &r.parts[i]
		n := int(m.transferred)
		if m.Flags&(unix.MSG_TRUNC|unix.MSG_CTRUNC) != 0 {
			n = 0
		}
		r.socket.describe(batches[i], n, parts.name.get(&r.socket.addresses), parseControl(parts.control[:m.Controllen]))
		parts.batch = nil // the kernel has overwritten the message's lengths
	}
	return filled, nil
}

func (r *batchReader) Yield() { r.socket.parking.passThrough() }
