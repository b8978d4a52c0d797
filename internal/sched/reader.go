package sched

import (
	"sync"
	"time"

	"github.com/goroce/roce/internal/link"
)

// A Reader schedules the goroutine that reads one socket: whether it polls or parks, which steps it
// runs itself, and when it lends the socket to a waiter.
type Reader struct {
	sched    *Scheduler
	receiver link.Receiver
	pollable link.Poller // the same, or nil if it can only wait
	read     func() (open bool)

	// turn is held by the read loop except while it is parked, and otherwise perhaps by a waiter. It
	// guards what follows, and whatever read uses.
	turn sync.Mutex
	rounds
	poller poller
	loan   loan
}

// NewReader returns a Reader that polls for so long after traffic, if it can. It calls read, which
// calls [Reader.Read], queues the packets, and calls [Reader.Assign] for each of their tasks.
func (s *Scheduler) NewReader(from link.Receiver, poll time.Duration, read func() (open bool)) *Reader {
	r := &Reader{sched: s, receiver: from, read: read, loan: loan{gauge: s.newGauge()}}
	r.watchdog.sched, r.poller.sched = s, s
	if pollable, ok := from.(link.Poller); ok {
		r.pollable = pollable
		r.poller.period, r.poller.takeBreak = min(poll, maxPeriod), pollable.Yield
	}
	r.turn.Lock()
	return r
}

// Serve runs the read loop until the socket is closed.
func (r *Reader) Serve() {
	r.rounds.Serve(func() {
		if r.waiter != nil { // which a step has held up
			r.giveBack()
			return
		}
		for r.RunSteps() && r.read() {
		}
	})
}

// Read waits for datagrams as [link.Receiver.Receive] does, and notes when they came. It
// does not wait while there are steps to run, and so may return none.
func (r *Reader) Read(batches *link.Batches) (n int, err error) {
	switch {
	case r.pollable == nil:
		n, err = r.receiver.Receive(batches)
	case r.waiter != nil:
		n, err = r.pollable.Poll(batches)
	default:
		n, err = r.pollThenPark(batches)
	}
	if err != nil {
		r.poller.setPolling(false)
		return 0, err
	}
	if r.waiter != nil && n == 0 {
		return 0, nil
	}
	now := r.sched.clock.Now()
	if r.waiter == nil {
		r.poller.noteRead(now)
	}
	for _, b := range batches[:n] {
		b.Arrived = now
	}
	return n, nil
}

func (r *Reader) pollThenPark(batches *link.Batches) (int, error) {
	for parks := r.loan.lent != nil; ; parks = !r.poller.keepPolling() {
		if parks {
			if err := r.park(); err != nil {
				return 0, err
			}
		}
		n, err := r.pollable.Poll(batches)
		if q := &r.sched.queue; err == nil && q.filled.Load() {
			r.round, _ = q.take(r.round, r.poller.lookedAt)
		}
		if n > 0 || err != nil || len(r.round) > 0 {
			return n, err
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
	if !r.runSteps() {
		return false
	}
	if r.pollable != nil && !r.lend() {
		now := r.sched.clock.Now()
		r.poller.noteWork(now)
		r.poller.pause(now)
	}
	return true
}

// RunHere is RunSteps for a Reader that has no socket and no loop. Nothing takes the caller's place if a step holds it up.
func (r *Reader) RunHere() {
	for _, t := range r.round {
		t.queued.Store(false)
		t.Run()
	}
	clear(r.round)
	r.round = r.round[:0]
}

func (r *Reader) runSteps() bool {
	r.sched.noteRead(len(r.round))
	r.loan.noteRound(r.round)
	return r.runRound(r.pollable != nil) // any other read may wait for ever
}
