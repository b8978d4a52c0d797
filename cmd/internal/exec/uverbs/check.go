//go:build linux && (amd64 || arm64)

package uverbs

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/goroce/roce/cmd/internal/exec/abi"
	"github.com/goroce/roce/cmd/internal/exec/checker"
	"github.com/goroce/roce/cmd/internal/exec/child"
	"github.com/goroce/roce/qp"
)

// This file shows a device's checker what the programs do. While there is one, a program is told of no more room than it
// has asked for, and requests start and complete late.

func (c *context) place(verb string) checker.Place {
	return checker.Place{Process: c.owner, Verb: verb, Device: c.Name}
}

func (q *queuePair) place(verb string, id *uint64) checker.Place {
	at := q.context.place(verb)
	at.QPN, at.ID = q.QPN(), id
	return at
}

func postVerb(receives bool) string {
	if receives {
		return "ibv_post_recv"
	}
	return "ibv_post_send"
}

// withSpare returns how many entries to make a ring for, fewer than a limit. One more lets the checker see an overrun.
func (c *context) withSpare(asked uint32, limit int) int {
	if c.Checker != nil {
		return min(int(asked)+1, limit-1)
	}
	return int(asked)
}

// granted returns the size that the program is told.
func (c *context) granted(asked uint32, r *ring) uint32 {
	if c.Checker != nil {
		return asked
	}
	return r.capacity()
}

// Closing implements [child.Context].
func (c *context) Closing(caller child.Caller) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	if c.Checker == nil || c.removed.Load() || len(c.objects) == 0 || caller.Process().PID != c.owner.PID {
		return
	}
	counts := make(map[string]int)
	for _, o := range c.objects {
		counts[o.kind()]++
	}
	var left []string
	for _, kind := range slices.Sorted(maps.Keys(counts)) {
		left = append(left, fmt.Sprint(counts[kind], " ", kind))
	}
	c.Checker.Closed(c.place("ibv_close_device"), strings.Join(left, ", "))
}

func (*domain) kind() string          { return "PD" }
func (*region) kind() string          { return "MR" }
func (*window) kind() string          { return "MW" }
func (*addressHandle) kind() string   { return "AH" }
func (*completionQueue) kind() string { return "CQ" }
func (*sharedQueue) kind() string     { return "SRQ" }
func (*queuePair) kind() string       { return "QP" }

// buffer returns the memory that an SGE names, unless the request will fail for it. The caller has the context's lock.
func (d *domain) buffer(sge abi.SGE) (_ checker.Buffer, r *region) {
	if r = d.regions[sge.LKey]; r == nil || sge.Length == 0 {
		return checker.Buffer{}, nil
	}
	whole := r.Remote()
	offset := sge.Addr - whole.Addr
	if offset > whole.Length || uint64(sge.Length) > whole.Length-offset {
		return checker.Buffer{}, nil
	}
	return checker.Buffer{Memory: (*checkedRegion)(r), Addr: r.start + abi.Address(offset), Length: sge.Length}, r
}

type checkedRegion region

// Read is called with the context's lock.
func (r *checkedRegion) Read(p []byte, from abi.Address) error {
	if r.deregistered {
		return checker.ErrDeregistered
	}
	return r.memory.Read(p, from)
}

// checkReceives reports the receives that are posted although their memory is unmapped, or is in a region that is
// about to be deregistered. Receives have no doorbell, so this comes before they or their regions go.
func (c *context) checkReceives(of object, verb string, leaving *region) {
	var rq *recvQueue
	at := c.place(verb)
	switch o := of.(type) {
	case *sharedQueue:
		rq = o.recvQueue
	case *queuePair:
		if state := o.State(); !o.shared && state != qp.Err && state != qp.Reset {
			rq, at.QPN = o.recvs, o.QPN()
		}
	}
	if c.Checker == nil || rq == nil || leaving != nil && leaving.domain != rq.domain {
		return
	}
	rq.mu.Lock()
	defer rq.mu.Unlock()
	for i := range rq.ring.postedAfter(rq.ring.own) {
		slot := rq.ring.slot(rq.ring.own + i)
		entry, _ := abi.Read[abi.RecvEntry](slot)
		for sge := range eachSGE(slot[abi.Len[abi.RecvEntry]():], min(entry.SGEs, rq.sges)) {
			b, r := rq.domain.buffer(sge)
			if at.ID = &entry.ID; r == nil || leaving != nil && r != leaving {
				continue
			}
			if err := r.memory.Check(b.Addr, int(b.Length)); err != nil {
				c.Checker.ReceiveGone(at, b, err)
			} else if r == leaving {
				c.Checker.ReceiveGone(at, b, checker.ErrDeregistered)
			}
		}
	}
}

// A lateQueue is what a queue pair keeps for the checker.
type lateQueue struct {
	*checker.SendQueue

	seen uint32 // the index after the last entry that the checker has; sendMu guards it

	mu   sync.Mutex // guards what follows, and is taken within steps
	held []qp.Completion
}

// taken returns how many completions the program has polled, or more. The extended calls move the index only
// after the program has dealt with one.
func (cq *completionQueue) taken() uint64 {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	n := cq.pushed - min(uint64(cq.ring.unread()), cq.pushed)
	if cq.isExtended {
		n++
	}
	return n
}

// holdSends is a doorbell for the checker.
func (q *queuePair) holdSends(poster child.Thread) {
	q.sendMu.Lock()
	defer q.sendMu.Unlock()
	l, flushes := q.late, q.State() == qp.Err
	for range q.postedAfter(l.seen) {
		slot := q.sends.slot(l.seen)
		entry, _ := abi.Read[abi.SendEntry](slot)
		wr, refusal := q.translate(slot, new(qp.AddressHandle))
		r := checker.Request{ID: wr.ID, Valid: refusal == nil, Flushed: flushes, Signalled: wr.Flags&qp.Signaled != 0 || q.shown.SignalAll != 0}
		if refusal == nil && !flushes && len(wr.SGL) > 0 && wr.Flags&qp.Inline == 0 {
			for sge := range eachSGE(slot[abi.Len[abi.SendEntry]():], min(entry.SGEs, q.shown.SendSGE)) {
				if b, region := q.domain.buffer(sge); region != nil {
					r.Buffers = append(r.Buffers, b)
				}
			}
		}
		l.Post(r)
		l.seen++
	}
	upTo := l.seen
	checker.Later(poster, func() {
		q.whileAlive(func() {
			_ = q.addHeld(upTo, q.State() == qp.Err) // the queue has room for all that the ring has
			q.context.Loop.Do(q.Ring)
		})
	})
}

// addHeld hands the engine the requests that wait, up to an index.
func (q *queuePair) addHeld(upTo uint32, flushes bool) error {
	q.sendMu.Lock()
	defer q.sendMu.Unlock()
	for int32(upTo-q.taken) > 0 {
		_, refusal := q.translate(q.sends.slot(q.taken), new(qp.AddressHandle))
		q.late.Start(flushes, refusal)
		if err := q.addSend(); err != nil {
			q.late.Reset()
			q.late.seen = q.taken
			return err
		}
	}
	return nil
}

func (q *queuePair) whileAlive(f func()) {
	c := q.context
	c.mu.RLock()
	defer c.mu.RUnlock()
	if !q.destroyed && !c.removed.Load() {
		f()
	}
}

// holdCompletions is called within a step. A failure is not held, nor what has come before it.
func (q *queuePair) holdCompletions(done []qp.Completion, failed bool) {
	l := q.late
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.held) == 0 && !failed {
		time.AfterFunc(checker.Lateness, func() { q.whileAlive(func() { q.deliverHeld(true) }) })
	}
	if l.held = append(l.held, done...); failed {
		l.Fail()
		q.sendCQ.push(l.held, true)
		l.held = nil
	}
}

func (q *queuePair) deliverHeld(verifies bool) {
	l := q.late
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.held) > 0 {
		l.Complete(len(l.held), verifies, func() uint64 { return q.sendCQ.push(l.held, false) })
	}
	l.held = nil
}

// hurry ends all lateness, before the queue pair changes. The caller has the context's lock for writing.
func (q *queuePair) hurry(ends bool) {
	if q.late != nil {
		q.deliverHeld(false)
		_ = q.addHeld(q.late.seen, ends) // as in holdSends
	}
}
