package qp

import (
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/goroce/roce/mr"
)

// A recvWQE is a posted receive.
type recvWQE struct {
	id  uint64
	sgl spanList
}

func (w *recvWQE) set(id uint64, sgl []mr.Span) {
	w.id = id
	w.sgl.set(sgl)
}

// A spanList is a private copy of an SGL, which for one entry needs no heap.
type spanList struct {
	spans []mr.Span
	one   [1]mr.Span
}

func (l *spanList) set(spans []mr.Span) {
	if l.spans == nil {
		l.spans = l.one[:0]
	}
	if len(spans) == 1 {
		l.spans = append(l.spans[:0], spans[0])
	} else {
		l.spans = append(l.spans[:0], spans...)
	}
}

// release lets go of the application's memory.
func (l *spanList) release() {
	if len(l.spans) == 1 {
		l.spans[0] = mr.Span{}
	} else {
		clear(l.spans)
	}
	l.spans = l.spans[:0]
}

// measure returns the length of an SGL, after checking what posting can.
func measure(sgl []mr.Span, maxSGE int) (total int64, err error) {
	if len(sgl) > maxSGE {
		return 0, fmt.Errorf("%d entries in the SGL, but MaxSGE is %d", len(sgl), maxSGE)
	}
	for i := range sgl {
		n := int64(sgl[i].Len())
		if n < 0 {
			return 0, fmt.Errorf("entry %d of the SGL has length %d", i, n)
		}
		total += min(n, MaxMessage+1)
	}
	return total, nil
}

// A recvQueue holds the receives of one queue pair, or of all that share it.
type recvQueue struct {
	maxSGE  int
	onLimit func()

	// posts orders what the application did before a post ahead of all later
	// packets, even those that take no receive, or not yet.
	posts atomic.Uint32

	mu         sync.Mutex
	refusal    error // why nothing may be posted, if so
	ring       []recvWQE
	head, held int
	limit      int
}

func (rq *recvQueue) post(wrs []RecvWR) (int, error) {
	rq.posts.Add(1)
	rq.mu.Lock()
	defer rq.mu.Unlock()
	for i := range wrs {
		_, err := measure(wrs[i].SGL, rq.maxSGE)
		if rq.refusal != nil {
			err = rq.refusal
		} else if err == nil && rq.held == len(rq.ring) {
			err = errRecvQueueFull
		}
		if err != nil {
			return i, postError("receive", i, err)
		}
		rq.ring[(rq.head+rq.held)%len(rq.ring)].set(wrs[i].ID, wrs[i].SGL)
		rq.held++
	}
	return len(wrs), nil
}

// take moves the oldest receive into w, if there is one.
func (rq *recvQueue) take(w *recvWQE) bool {
	rq.mu.Lock()
	defer rq.mu.Unlock()
	if rq.held == 0 {
		return false
	}
	oldest := &rq.ring[rq.head]
	w.set(oldest.id, oldest.sgl.spans)
	oldest.sgl.release()
	rq.head, rq.held = (rq.head+1)%len(rq.ring), rq.held-1
	if rq.held < rq.limit {
		rq.limit = 0
		rq.onLimit()
	}
	return true
}

// refuse makes posts fail with err, or succeed again if that is nil.
func (rq *recvQueue) refuse(err error) {
	rq.mu.Lock()
	defer rq.mu.Unlock()
	rq.refusal = err
}
