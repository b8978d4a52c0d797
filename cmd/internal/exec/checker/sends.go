package checker

import (
	"errors"
	"sync"

	"github.com/goroce/roce/cmd/internal/exec/child"
	"github.com/goroce/roce/internal/fifo"
)

// A Request is a send request as the program has posted it.
type Request struct {
	ID        uint64
	Signalled bool
	Flushed   bool // it was posted in ERR
	Valid     bool
	Buffers   []Buffer // none if its data is inline
}

// A posted request is one with what its buffers held then.
type posted struct {
	Request
	number uint64 // in its queue, from 1
	sums   []uint64
	writes uint64 // the count of the writeLog
}

// A SendQueue follows the requests of one queue pair: posted, then started, then retired, then completed, then polled. It is safe
// for concurrent use.
//
// A change to a buffer is a mistake for sure until its request has started. It is one until the completion too, but
// programs commonly take the peer's answer as the completion of a request that has none. So only a signalled
// request is looked at again.
type SendQueue struct {
	checker *Checker
	at      Place
	depth   uint32

	polled func() uint64

	mu                        sync.Mutex // guards what follows
	waiting, started, retired fifo.Queue[posted]
	unpolled                  fifo.Queue[completion]

	// These are numbers of requests. A NIC frees a slot only when a completion from there on is polled.
	last, lastUnsignalled, lastFreed uint64
}

type completion struct {
	request uint64
	place   uint64 // in its CQ, from 1
}

// NewSendQueue returns the watcher of a queue for so many requests. It asks polled how many completions the program
// has taken from the queue's CQ.
func (c *Checker) NewSendQueue(at Place, depth uint32, polled func() uint64) *SendQueue {
	at.Verb = "ibv_post_send"
	return &SendQueue{checker: c, at: at, depth: depth, polled: polled}
}

func (q *SendQueue) placeOf(r *Request) Place {
	at := q.at
	at.ID = new(r.ID)
	return at
}

// Post takes a request before the program's call returns.
func (q *SendQueue) Post(r Request) {
	p := posted{Request: r, writes: q.checker.writes.now()}
	for _, b := range r.Buffers {
		sum, err := b.sum()
		if err != nil {
			q.checker.Failed(q.placeOf(&r), err)
			p.Buffers = nil
			break
		}
		p.sums = append(p.sums, sum)
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	for polled := q.polled(); q.unpolled.Len() > 0 && q.unpolled.First().place <= polled; q.unpolled.Drop(1) {
		q.lastFreed = max(q.lastFreed, q.unpolled.First().request)
	}
	// A program that signals every request may well post until it is refused.
	if held := q.last - q.lastFreed; !r.Flushed && held >= uint64(q.depth) && q.lastUnsignalled > q.lastFreed {
		q.checker.report(sendOverrun, q.placeOf(&r),
			"max_send_wr is %d, and a NIC would still hold the last %d requests; an unsignalled one leaves only when a later completion is polled", q.depth, held)
	}
	if q.last++; !r.Signalled {
		q.lastUnsignalled = q.last
	}
	p.number = q.last
	q.waiting.Push(p)
}

// Start says that the device is about to take the next request, or to flush it. It will refuse it if refusal is set.
func (q *SendQueue) Start(flushes bool, refusal error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	p := pop(&q.waiting)
	if !flushes {
		if q.verify(&p); p.Valid && refusal != nil {
			q.checker.report(bufferGone, q.placeOf(&p.Request), "the request has not completed, but %v", refusal)
		}
	}
	q.started.Push(p)
}

// Retire says that the device is done with n more requests.
func (q *SendQueue) Retire(n int) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for range min(n, q.started.Len()) {
		if p := pop(&q.started); p.Signalled {
			q.retired.Push(p)
		}
	}
}

// Complete calls push, which gives the program the next n completions, all successes, and returns how many its CQ has
// had by then. Their buffers are looked at first, if verifies is set.
func (q *SendQueue) Complete(n int, verifies bool, push func() uint64) {
	q.mu.Lock()
	defer q.mu.Unlock()
	done := q.retired.All()[:min(n, q.retired.Len())]
	for i := 0; verifies && i < len(done); i++ {
		q.verify(&done[i])
	}
	first := push() - uint64(n) + 1
	for i, p := range done {
		q.unpolled.Push(completion{p.number, first + uint64(i)})
	}
	q.retired.Drop(len(done))
}

// Fail says that a request has failed. Then all that are posted have completions, and no order need hold among those.
func (q *SendQueue) Fail() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.lastFreed, q.retired, q.unpolled = q.last, fifo.Queue[posted]{}, fifo.Queue[completion]{}
}

// Reset says that the queue is empty again.
func (q *SendQueue) Reset() {
	q.Fail()
	q.mu.Lock()
	defer q.mu.Unlock()
	q.waiting, q.started = fifo.Queue[posted]{}, fifo.Queue[posted]{}
}

// ErrDeregistered is for a [Buffer]'s memory to return once its region is gone.
var ErrDeregistered = errors.New("its region is deregistered")

func (q *SendQueue) verify(p *posted) {
	for i, b := range p.Buffers {
		switch sum, err := b.sum(); {
		case errors.Is(err, ErrDeregistered):
			q.checker.report(bufferGone, q.placeOf(&p.Request), "the request for %v has not completed, but %v", b, err)
		case errors.As(err, new(*child.UnmappedError)):
			q.checker.Failed(q.placeOf(&p.Request), err)
		case err == nil && sum != p.sums[i] && !q.checker.writes.mayHaveWritten(q.at.Process.PID, b, p.writes):
			q.checker.report(bufferChanged, q.placeOf(&p.Request), "%v have changed between the post and its completion", b)
		}
	}
}

func pop(q *fifo.Queue[posted]) posted {
	defer q.Drop(1)
	return q.First()
}
