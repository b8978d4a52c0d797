package sched

import (
	"time"

	"github.com/goroce/roce/internal/link"
)

// briefBytes holds one full packet and an ACK. So little is likely a message that a
// goroutine is waiting for.
const briefBytes = 4200

// A Reader schedules the goroutine that reads one socket: whether it polls or parks,
// and which steps it runs itself. The engine's read loop is
//
//	for r.RunSteps() {
//		n, err := r.Read(&batches)
//		// queue the packets, and call r.Assign for each of their tasks
//	}
//
// Only that loop may call these three methods.
type Reader struct {
	rounds
	sched    *Scheduler
	receiver link.Receiver
	pollable link.Poller // the same, or nil if it can only wait
	poller   poller
	brief    bool // the last read brought at most briefBytes
}

// NewReader returns a Reader that polls for so long after traffic, if it can.
func (s *Scheduler) NewReader(from link.Receiver, poll time.Duration) *Reader {
	r := &Reader{sched: s, receiver: from}
	r.watchdog.sched, r.poller.sched = s, s
	if pollable, ok := from.(link.Poller); ok {
		r.pollable = pollable
		r.poller.period, r.poller.takeBreak = min(poll, maxPeriod), pollable.Yield
	}
	return r
}

// Read waits for datagrams as [link.Receiver.Receive] does, and notes when they came. It
// does not wait while there are steps to run, and so may return none.
func (r *Reader) Read(batches *link.Batches) (n int, err error) {
	if r.pollable != nil {
		n, err = r.pollThenPark(batches)
	} else {
		n, err = r.receiver.Receive(batches)
	}
	if err != nil {
		r.poller.setPolling(false)
		return 0, err
	}
	now, bytes := r.sched.clock.Now(), 0
	r.poller.noteRead(now)
	for _, b := range batches[:n] {
		b.Arrived = now
		bytes += len(b.Buf)
	}
	r.brief = n > 0 && bytes <= briefBytes
	return n, nil
}

func (r *Reader) pollThenPark(batches *link.Batches) (int, error) {
	for {
		n, err := r.pollable.Poll(batches)
		if q := &r.sched.queue; err == nil && q.filled.Load() {
			r.round, _ = q.take(r.round, r.poller.lookedAt)
		}
		switch {
		case n > 0 || err != nil || len(r.round) > 0:
			return n, err
		case !r.poller.keepPolling():
			return r.pollable.Receive(batches)
		}
	}
}

// Assign sees to it that t gets a step, for packets that have just been queued.
func (r *Reader) Assign(t *Task) {
	if t.reader.Load() != r {
		t.reader.Store(r)
	}
	if t.enqueue() {
		r.round = append(r.round, t)
	}
}

// RunSteps runs the steps of the tasks that were assigned. If it returns false, the
// goroutine has been replaced and must leave the loop at once.
func (r *Reader) RunSteps() bool {
	r.woke = len(r.round) == 0 // then the packets were for the connection manager, or nobody
	r.sched.noteRead(len(r.round))
	if !r.runRound(r.pollable != nil) { // any other read may wait for ever
		return false
	}
	if r.pollable != nil {
		now := r.sched.clock.Now()
		r.poller.noteWork(now)
		r.poller.pause(now, r.woke || r.brief) // a region wakes its waiters without telling us
	}
	return true
}
