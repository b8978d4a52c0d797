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
	Buffers   []Buffer // none if its data is inline
}

// A posted request is one with what its buffers held then.
type posted struct {
	Request
	sums   []uint64
	writes uint64 // the count of the writeLog
}

// A SendQueue follows the requests of one queue pair: posted, then started, then retired, then completed. It is safe
// for concurrent use.
//
// A change to a buffer is a mistake for sure until its request has started. It is one until the completion too, but
// programs commonly take the peer's answer as the completion of a request that has none. So only a signalled
// request is looked at again.
type SendQueue struct {
	checker *Checker
	at      Place
	depth   uint32

	mu                        sync.Mutex // guards what follows
	unsignalled               uint32     // in a row
	waiting, started, retired fifo.Queue[posted]
}

// NewSendQueue returns the watcher of a queue for so many requests.
func (c *Checker) NewSendQueue(at Place, depth uint32) *SendQueue {
	at.Verb = "ibv_post_send"
	return &SendQueue{checker: c, at: at, depth: depth}
}

func (q *SendQueue) placeOf(r *Request) Place {
	at := q.at
	at.ID = new(r.ID)
	return at
}

// Post takes a request before the program's call returns. Those that are only flushed have no buffers, and count as
// signalled.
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
	if q.unsignalled > 0 && q.unsignalled >= q.depth {
		q.checker.report(sendOverrun, q.placeOf(&r),
			"the last %d requests were unsignalled, and max_send_wr is %d; a NIC frees none of them before a completion is polled", q.unsignalled, q.depth)
	}
	if q.unsignalled++; r.Signalled {
		q.unsignalled = 0
	}
	q.waiting.Push(p)
}

// Start says that the device is about to take the next request, or to flush it.
func (q *SendQueue) Start(flushes bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	p := pop(&q.waiting)
	if !flushes {
		q.verify(&p)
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

// Complete says that the program is about to get the completions of the requests that are retired. Unless they have
// all succeeded and are still wanted, their buffers are not looked at.
func (q *SendQueue) Complete(verifies bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for q.retired.Len() > 0 {
		if p := pop(&q.retired); verifies {
			q.verify(&p)
		}
	}
}

// Reset says that the queue is empty again.
func (q *SendQueue) Reset() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.unsignalled, q.waiting, q.started, q.retired = 0, fifo.Queue[posted]{}, fifo.Queue[posted]{}, fifo.Queue[posted]{}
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
