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

	read   func(fd uintptr) // bound once, since a new closure would be allocated
	filled int              // by the last read
	errno  unix.Errno       // of the last read
}

// messageParts are what one message of recvmmsg points to.
type messageParts struct {
	batch   *link.Batch // nil if the message must be set up again
	data    unix.Iovec
	control [controlSize]byte
	name    sockaddr
}

func (s *socket) newBatchReader() link.Poller {
	r := &batchReader{socket: s}
	r.read = func(fd uintptr) { r.filled, r.errno = mmsg(unix.SYS_RECVMMSG, fd, r.messages[:]) }
	return r
}

// Receive parks before it reads, because its caller has usually just polled in vain.
func (r *batchReader) Receive(batches *link.Batches) (int, error) {
	for {
		if r.socket.parking.untilReadable() != nil {
			time.Sleep(errorPause)
		}
		if n, err := r.Poll(batches); n > 0 || err != nil {
			return n, err
		}
	}
}

func (r *batchReader) Poll(batches *link.Batches) (int, error) {
	for i := range batches {
		if b, parts := readyToRead(&batches[i]), &r.parts[i]; b != parts.batch {
			parts.batch, parts.data = b, iovec(b.Buf[:readSize])
			r.messages[i].point(&parts.name, &parts.data, parts.control[:])
		}
	}
	if r.socket.raw.Control(r.read) != nil {
		return 0, net.ErrClosed
	}
	if r.errno != 0 && r.errno != unix.EAGAIN {
		time.Sleep(errorPause)
	}
	for i := range r.filled {
		m, parts := &r.messages[i], &r.parts[i]
		n := int(m.transferred)
		if m.Flags&(unix.MSG_TRUNC|unix.MSG_CTRUNC) != 0 {
			n = 0
		}
		r.socket.describe(batches[i], n, parts.name.get(&r.socket.addresses), parseControl(parts.control[:m.Controllen]))
		parts.batch = nil // the kernel has overwritten the message's lengths
	}
	return r.filled, nil
}

func (r *batchReader) Yield() { r.socket.parking.passThrough() }
