package udp

import (
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goroce/roce/internal/link"
)

// readDepth is the most buffers that one call fills. More would save few calls,
// and keep the first buffer's queue pair waiting while the rest are copied.
const readDepth = 4

// briefBytes holds one full packet and an ACK.
const briefBytes = 4200

// A reader is the state of the batched read loop.
type reader struct {
	*socket
	messages [readDepth]mmsghdr
	slots    [readDepth]readSlot
	filled   int        // by the last try
	errno    unix.Errno // of the last try
	loan     link.Loan
	relief   *relief
}

type readSlot struct {
	batch   *link.Batch
	data    unix.Iovec
	control [controlSize]byte
	name    sockaddr
}

// serveBatched returns when every reader has.
func (s *socket) serveBatched() {
	var readers sync.WaitGroup
	relief := new(relief)
	relief.start = func() { readers.Go(func() { (&reader{socket: s, relief: relief}).run() }) }
	relief.start()
	readers.Wait()
	relief.stop()
}

// run reads until the socket is closed, or another reader has taken over.
func (r *reader) run() {
	for i := range r.slots {
		r.arm(i, link.NewBatch(readSize))
	}
	defer func() {
		for i := range r.slots {
			r.slots[i].batch.Free()
		}
	}()
	poll := &r.poll
	for try := r.try; r.raw.Control(try) == nil; {
		switch {
		case r.filled > 0 || r.loan.Job != nil:
			poll.noteRead()
			brief := r.handOver()
			woke, relieved := r.work()
			if relieved {
				return
			}
			poll.noteWork()
			poll.pause(woke || brief) // a region's waiters are woken unannounced
		case r.errno != unix.EAGAIN:
			poll.stop()
			time.Sleep(errorPause)
		case poll.keepPolling():
			poll.idle()
		case poll.parking.untilReadable() != nil:
			time.Sleep(errorPause)
		}
	}
	poll.stop()
}

// work runs the job that the arrivals were for, if they were all for one. Several
// go to their own goroutines, and so to other processors.
func (r *reader) work() (woke, relieved bool) {
	job, others := r.loan.Job, r.loan.Others
	r.loan = link.Loan{}
	if job == nil {
		return true, false
	}
	if others {
		job.Wake()
		return true, false
	}
	ticket := r.relief.enter()
	outcome := job.Run()
	relieved = !r.relief.leave(ticket)
	if outcome.More && relieved {
		job.Wake()
	} else if outcome.More {
		r.loan.Job = job
	}
	return outcome.Woke, relieved
}

// try reads what is there.
func (r *reader) try(fd uintptr) { r.filled, r.errno = mmsg(unix.SYS_RECVMMSG, fd, r.messages[:]) }

// handOver reports whether what it delivered was just a message and its ACK, or less.
func (r *reader) handOver() (brief bool) {
	bytes := 0
	for i := range r.filled {
		m, slot := &r.messages[i], &r.slots[i]
		n := int(m.transferred)
		if m.Flags&(unix.MSG_TRUNC|unix.MSG_CTRUNC) != 0 {
			n = 0
		}
		bytes += n
		slot.batch.Loan = &r.loan
		r.arm(i, r.deliver(slot.batch, n, slot.name.get(&r.addresses), parseControl(slot.control[:m.Controllen])))
	}
	return r.filled > 0 && bytes <= briefBytes
}

// arm readies message i to be read into b.
func (r *reader) arm(i int, b *link.Batch) {
	slot := &r.slots[i]
	slot.batch, slot.data = b, iovec(b.Buf[:readSize])
	r.messages[i].point(&slot.name, &slot.data, slot.control[:])
}
