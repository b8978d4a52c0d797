package udp

import (
	"net"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/goroce/roce/internal/link"
)

// A batchReader is the [link.Poller] of the batched path. It reads with recvmmsg.
type batchReader struct {
	*batchSocket
	messages [len(link.Batches{})]mmsghdr
	parts    [len(link.Batches{})]messageParts
	dry      atomic.Bool // the last poll found nothing

	// These are for parking. The function is bound once, since a new closure would be allocated.
	poller    syscall.RawConn
	step      func(epoll uintptr) bool
	unwatched uint32 // the events to watch for, until that is done
	event     unix.EpollEvent
}

// messageParts are what one message of recvmmsg points to.
type messageParts struct {
	batch   *link.Batch // nil if the message must be set up again
	data    unix.Iovec
	control [controlSize]byte
	name    sockaddr
}

func (s *batchSocket) Receiver() link.Receiver {
	r := &batchReader{batchSocket: s}
	r.poller, _ = s.epoll.SyscallConn() // fails only for a nil file
	r.step = r.await
	return r
}

func (r *batchReader) Receive(batches *link.Batches) (int, error) {
	for {
		if n, err := r.Poll(batches); n > 0 || err != nil {
			return n, err
		}
		_ = r.Wait() // the next poll tells
	}
}

func (r *batchReader) Poll(batches *link.Batches) (int, error) {
	// A socket that was empty a moment ago hardly holds more than one datagram, and the
	// kernel's look for a second would delay the first.
	wanted := len(batches)
	dry := r.dry.Load()
	if dry {
		wanted = 1
	}
	for i := range wanted {
		if b, parts := readyToRead(&batches[i]), &r.parts[i]; b != parts.batch {
			parts.batch = b
			r.messages[i].point(&parts.name, &parts.data, b.Buf[:readSize], parts.control[:])
		}
	}
	filled, errno := r.mmsg(unix.SYS_RECVMMSG, r.messages[:wanted], 0)
	switch errno {
	case 0, unix.EAGAIN:
	case errClosed:
		return 0, net.ErrClosed
	default:
		if found, _ := r.readErrors(); !found && errno != unix.ECONNREFUSED { // which a sender may have read
			time.Sleep(errorPause)
		}
	}
	if dry != (filled == 0) {
		r.dry.Store(!dry)
	}
	for i := range filled {
		m, parts := &r.messages[i], &r.parts[i]
		n := int(m.transferred)
		if m.Flags&(unix.MSG_TRUNC|unix.MSG_CTRUNC) != 0 {
			n = 0
		}
		r.describe(batches[i], n, parts.name.get(&r.addresses), parseControl(parts.control[:m.Controllen]))
		parts.batch = nil // the kernel has overwritten the message's lengths
	}
	return filled, nil
}

// Yield parks and comes straight back, since a socket is writable unless its buffer is half full. On
// the way, the runtime wakes everyone else whose socket is ready.
func (r *batchReader) Yield() { _ = r.park(unix.EPOLLIN | unix.EPOLLOUT) }

func (r *batchReader) Wait() error {
	if r.park(unix.EPOLLIN) != nil {
		return net.ErrClosed
	}
	if r.event.Events&unix.EPOLLERR != 0 {
		r.readErrors() // which would wake the reader again and again
	}
	r.dry.Store(false) // much may have arrived while the thread was waking
	return nil
}

func (r *batchReader) Watch(on bool) {
	if on {
		r.watch(unix.EPOLLIN)
	} else {
		r.watch(0)
	}
}

func (r *batchReader) park(events uint32) error {
	r.unwatched = events
	return r.poller.Read(r.step)
}

// await arms the epoll instance. It then takes an event, which disarms the instance, or asks to be called
// again after a wait.
func (r *batchReader) await(epoll uintptr) (done bool) {
	if events := r.unwatched; events != 0 {
		r.watch(events)
		// A break must park. Wait looks first, since an event that Watch has caused makes no second edge.
		if r.unwatched = 0; events&unix.EPOLLOUT != 0 {
			return false
		}
	}
	// This call never waits, and telling the scheduler would wake the runtime's monitor thread each time.
	n, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, epoll, uintptr(unsafe.Pointer(&r.event)), 1, 0, 0, 0)
	return errno == 0 && n > 0
}

// watch neither waits nor fails, since the socket is in the epoll instance for as long as it is open.
func (r *batchReader) watch(events uint32) {
	r.inUse.RLock()
	defer r.inUse.RUnlock()
	if event := (unix.EpollEvent{Events: events | unix.EPOLLONESHOT}); !r.closed.Load() {
		_, _, _ = unix.RawSyscall6(unix.SYS_EPOLL_CTL, uintptr(r.epollFD), unix.EPOLL_CTL_MOD, uintptr(r.fd), uintptr(unsafe.Pointer(&event)), 0, 0)
	}
}
