package qp

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"

	"github.com/goroce/roce/internal/chans"
	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/fifo"
	"github.com/goroce/roce/mr"
)

// A CQ is a completion queue. Any number of queue pairs may report to one CQ, and any number of
// goroutines may take from it; each completion goes to just one goroutine.
//
// A CQ must have room for the completions of all requests that can be outstanding. If it overflows
// it keeps what it holds, raises [EventCQError], and fails its queue pairs.
type CQ struct {
	eng        *engine.Engine
	emit       func(Event)
	untrack    func()
	ready      chan struct{} // a token that waiters pass on
	notify     chan struct{}
	overflowed atomic.Bool

	mu      sync.Mutex
	size    int
	held    fifo.Queue[Completion]
	waiters int
	armed   arming
	err     error // why nothing more will come
	users   map[*QP]struct{}
	latest  *QP // of those, to report a completion
}

type arming uint8

const (
	unarmed arming = iota
	armedSolicited
	armedAll
)

// NewCQ returns a completion queue. It is for package transport; programs call Device.NewCQ.
func NewCQ(eng *engine.Engine, emit func(Event), size int) (*CQ, error) {
	cq := &CQ{
		eng: eng, emit: emit, size: size, users: make(map[*QP]struct{}),
		ready: make(chan struct{}, 1), notify: make(chan struct{}, 1),
	}
	err := checkRange("size", size, 1, eng.Limits.CQSize)
	if err == nil {
		cq.untrack, err = eng.OnClose(func() { cq.end(engine.ErrClosed) })
	}
	if err != nil {
		return nil, fmt.Errorf("qp: new CQ: %w", err)
	}
	return cq, nil
}

// Poll moves completions into buf, oldest first, and returns how many. It never
// waits. Once the CQ is empty and has overflowed or ended, it returns why.
func (cq *CQ) Poll(buf []Completion) (int, error) {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	return cq.take(buf)
}

// Wait is [CQ.Poll], but waits until there is at least one completion or ctx
// ends. It never returns both completions and an error.
func (cq *CQ) Wait(ctx context.Context, buf []Completion) (int, error) {
	if len(buf) == 0 {
		return 0, errors.New("qp: wait: no room for a completion")
	}
	cq.mu.Lock()
	defer cq.mu.Unlock()
	for cq.held.Len() == 0 && cq.err == nil {
		cq.waiters++
		latest := cq.latest
		cq.mu.Unlock()
		if latest != nil {
			latest.task.Await(cq.ready, ctx.Done(), nil)
		}
		rung := chans.Take(ctx, nil, cq.ready)
		cq.mu.Lock()
		cq.waiters--
		if !rung {
			return 0, ctx.Err()
		}
	}
	n, err := cq.take(buf)
	if cq.held.Len() > 0 || cq.err != nil {
		cq.wakeWaiter()
	}
	return n, err
}

// Arm asks for one signal on [CQ.Notify] when the next completion is added. Completions that are
// already there do not count, so poll after arming.
func (cq *CQ) Arm() {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	cq.armed = armedAll
}

// ArmSolicited is like [CQ.Arm], but asks for a signal only for a failure, or for a message that
// was sent with [Solicited]. It has no effect if the CQ is already armed for everything.
func (cq *CQ) ArmSolicited() {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	cq.armed = max(cq.armed, armedSolicited)
}

// Notify returns the channel that [CQ.Arm] refers to. It holds one signal, and
// is closed once the CQ has overflowed or ended.
func (cq *CQ) Notify() <-chan struct{} { return cq.notify }

// Size returns how many completions the CQ can hold.
func (cq *CQ) Size() int {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	return cq.size
}

// Resize changes how many completions the CQ can hold, but not to fewer than it
// holds now.
func (cq *CQ) Resize(size int) error {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	if err := checkRange("size", size, max(1, cq.held.Len()), cq.eng.Limits.CQSize); err != nil {
		return fmt.Errorf("qp: resize CQ: %w", err)
	}
	cq.size = size
	return nil
}

// Destroy ends the CQ and wakes its waiters. It fails with [mr.ErrBusy] while a
// queue pair uses the CQ.
func (cq *CQ) Destroy() error {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	if n := len(cq.users); n > 0 {
		return fmt.Errorf("qp: destroy CQ: %w by %d QPs", mr.ErrBusy, n)
	}
	cq.untrack()
	cq.endLocked(fmt.Errorf("completion queue is destroyed: %w", net.ErrClosed))
	return nil
}

func (cq *CQ) take(buf []Completion) (int, error) {
	if cq.held.Len() == 0 {
		return 0, cq.err
	}
	n := copy(buf, cq.held.All())
	cq.held.Drop(n)
	return n, nil
}

// push adds what fits of batch. It is urgent if any is solicited or a failure.
func (cq *CQ) push(from *QP, batch []Completion, urgent bool) {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	if cq.err != nil {
		return
	}
	cq.latest = from
	n := min(len(batch), cq.size-cq.held.Len())
	if cq.held.Push(batch[:n]...); n < len(batch) {
		cq.overflow()
		return
	}
	cq.wakeWaiter()
	if cq.armed == armedAll || cq.armed == armedSolicited && urgent {
		cq.armed = unarmed
		chans.Signal(cq.notify)
	}
}

func (cq *CQ) overflow() {
	cq.overflowed.Store(true)
	cq.endLocked(fmt.Errorf("%w: it holds %d; poll sooner or make it larger", ErrOverflow, cq.size))
	cq.emit(Event{Type: EventCQError, CQ: cq, Err: cq.err})
	for q := range cq.users {
		q.task.Wake(0)
	}
}

func (cq *CQ) end(err error) {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	cq.endLocked(err)
}

func (cq *CQ) endLocked(err error) {
	if cq.err == nil {
		cq.err = err
		close(cq.notify)
		cq.wakeWaiter()
	}
}

func (cq *CQ) wakeWaiter() {
	if cq.waiters > 0 {
		chans.Signal(cq.ready)
	}
}

func (cq *CQ) attach(q *QP) error {
	if cq.eng != q.eng {
		return errors.New("the CQ is not this device's")
	}
	cq.mu.Lock()
	defer cq.mu.Unlock()
	if cq.err == nil {
		cq.users[q] = struct{}{}
	}
	return cq.err
}

func (cq *CQ) detach(q *QP) {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	if delete(cq.users, q); cq.latest == q {
		cq.latest = nil
	}
}
