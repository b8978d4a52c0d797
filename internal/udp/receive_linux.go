package udp

import (
	"errors"
	"net"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goroce/roce/internal/link"
)

// readDepth is the most buffers that one call fills. More would save few calls,
// and keep the first buffer's queue pair waiting while the rest are copied.
const readDepth = 4

// A reader is the state of the batched read loop.
type reader struct {
	*socket
	messages [readDepth]mmsghdr
	slots    [readDepth]readSlot
	filled   int        // by the last try
	errno    unix.Errno // of the last try
}

type readSlot struct {
	batch   *link.Batch
	data    unix.Iovec
	control [controlSize]byte
	name    sockaddr
}

func (s *socket) serveBatched() {
	r := &reader{socket: s}
	for i := range r.slots {
		r.arm(i, link.NewBatch(readSize))
	}
	if s.poll.window > 0 {
		if t, err := newTurnstile(); err == nil {
			defer t.close()
			s.poll.takeBreak = t.pass
		} else {
			s.poll.window = 0 // rather than starve the host program
		}
	}
	for try := r.try; ; s.poll.yield() {
		err := s.raw.Read(try)
		if errors.Is(err, net.ErrClosed) {
			break
		}
		if err != nil || r.errno != 0 && r.errno != unix.EAGAIN {
			s.poll.stop()
			time.Sleep(errorPause)
		} else if r.filled > 0 {
			s.poll.noteRead()
			r.handOver()
		}
	}
	s.poll.stop()
	for i := range r.slots {
		r.slots[i].batch.Free()
	}
}

// try reads what is there. If it returns false, the runtime parks the goroutine
// until the socket is readable and then calls it again.
func (r *reader) try(fd uintptr) (done bool) {
	r.filled, r.errno = mmsg(unix.SYS_RECVMMSG, fd, r.messages[:])
	return r.errno != unix.EAGAIN || r.poll.keepPolling()
}

func (r *reader) handOver() {
	for i := range r.filled {
		m, slot := &r.messages[i], &r.slots[i]
		n := int(m.transferred)
		if m.Flags&(unix.MSG_TRUNC|unix.MSG_CTRUNC) != 0 {
			n = 0
		}
		r.arm(i, r.deliver(slot.batch, n, slot.name.get(&r.addresses), parseControl(slot.control[:m.Controllen])))
	}
}

// arm readies message i to be read into b.
func (r *reader) arm(i int, b *link.Batch) {
	slot := &r.slots[i]
	slot.batch, slot.data = b, iovec(b.Buf[:readSize])
	r.messages[i].point(&slot.name, &slot.data, slot.control[:])
}
