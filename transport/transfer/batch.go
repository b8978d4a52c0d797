package transfer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/transfer/internal/control"
)

// A Batch is a list of operations that have been submitted together.
type Batch struct {
	ops  []Op
	done chan struct{}
	work atomic.Pointer[func()] // until it has begun

	direct atomic.Bool // each piece gets a request of its own, since one that was shared has failed

	mu           sync.Mutex // guards what follows
	results      []error
	moved, total int64
	left         []int // of each operation: the bytes that have neither arrived nor failed, or 1 for a notice
	ended        []int // the operations, in the order in which they have
	news         sync.Cond
}

// Submit starts operations, and returns without waiting for any. They take effect in no particular
// order, except that notices come last. A WRITE may be repeated after a broken connection, so
// nobody else should write to its range until the batch is done.
//
// The operations' buffers belong to the batch until it is done, and are never touched after that.
// If ctx ends, the batch is done at once, and the operations that have not succeeded fail with the
// context's cause. Any part of a failed WRITE may have taken effect, or may still do so, but never
// after a later WRITE to the same [Segment].
func (c *Client) Submit(ctx context.Context, ops ...Op) *Batch {
	b := &Batch{ops: slices.Clone(ops), done: make(chan struct{}), results: make([]error, len(ops))}
	b.left, b.ended, b.news.L = make([]int, len(ops)), make([]int, 0, len(ops)), &b.mu
	c.mu.Lock()
	defer c.mu.Unlock()
	servers := b.admit(c)
	if c.closed.Err() != nil { // and so every operation has failed
		close(b.done)
		return b
	}
	c.workers.Add(1)
	b.work.Store(new(func() {
		defer c.workers.Done()
		defer close(b.done)
		ctx, cancel := c.bound(ctx)
		b.move(ctx)
		b.notify(ctx)
		cancel()
		for a := range servers {
			a.update(func() { a.batches-- })
		}
	}))
	go b.run()
	return b
}

// run does the batch's work, unless another goroutine has begun it.
func (b *Batch) run() {
	if work := b.work.Swap(nil); work != nil {
		(*work)()
	}
}

// admit fails the operations that cannot succeed, and returns the associations that have taken the
// rest. The caller holds the client's lock.
func (b *Batch) admit(c *Client) map[*association]bool {
	servers := make(map[*association]bool)
	for i := range b.ops {
		op := &b.ops[i]
		if b.left[i] = 1; op.action != notifying {
			b.total, b.left[i] = b.total+int64(len(op.data)), len(op.data)
		}
		if b.results[i] = cmp.Or(op.check(c), context.Cause(c.closed)); b.results[i] == nil && op.segment.server != nil && !servers[op.segment.server] {
			if b.results[i] = op.segment.server.refusal(); b.results[i] == nil {
				servers[op.segment.server] = true
				op.segment.server.batches++
			}
		}
		if b.results[i] != nil || b.left[i] == 0 {
			b.settle(i, b.left[i])
		}
	}
	return servers
}

// notify sends the notices, if all the data is in place.
func (b *Batch) notify(ctx context.Context) {
	complete, notices := true, make(map[*association][]int)
	for i, op := range b.ops {
		if op.action == notifying && b.results[i] == nil {
			notices[op.segment.server] = append(notices[op.segment.server], i)
		}
		complete = complete && (b.results[i] == nil || op.action == notifying)
	}
	var running sync.WaitGroup
	for _, own := range notices {
		if complete {
			running.Go(func() { b.notifyOne(ctx, own) })
			continue
		}
		for _, i := range own {
			b.end(i, cmp.Or(context.Cause(ctx), ErrIncomplete))
		}
	}
	running.Wait()
}

// notifyOne sends the notices for one server, at most control.Window at a time.
func (b *Batch) notifyOne(ctx context.Context, notices []int) {
	ctx, giveUp := context.WithCancelCause(ctx)
	defer giveUp(nil)
	for window := range slices.Chunk(notices, control.Window) {
		var calls sync.WaitGroup
		for _, i := range window {
			calls.Go(func() {
				op := &b.ops[i]
				err := op.segment.err()
				if err == nil {
					_, err = op.segment.server.call(ctx, &control.Message{Kind: control.Notify, Segment: op.segment.serial, Body: op.data})
				}
				if errors.Is(err, ErrRevoked) {
					err = cmp.Or(op.segment.err(), err) // it may have been closed meanwhile
				}
				if b.end(i, err); errors.Is(err, transport.ErrUnreachable) {
					giveUp(err)
				}
			})
		}
		calls.Wait()
	}
}

// settle takes so much of an operation off what is left. The caller holds the lock, or is the only one to have b.
func (b *Batch) settle(i, n int) {
	if b.left[i] -= n; b.left[i] == 0 {
		b.ended = append(b.ended, i)
		b.news.Broadcast()
	}
}

// end records the result of a notice.
func (b *Batch) end(i int, err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.results[i] = err
	b.settle(i, 1)
}

// Done returns a channel that is closed once every operation has ended.
func (b *Batch) Done() <-chan struct{} { return b.done }

// Progress returns how many bytes have been transferred, and how many the READs and WRITEs have in
// all.
func (b *Batch) Progress() (moved, total int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.moved, b.total
}

// Wait waits for the batch. It returns nil if all operations have succeeded, and otherwise the
// result of the first that has not, preferring a READ or WRITE to a notice.
func (b *Batch) Wait() error {
	// For one operation, being woken costs as much as the round trip. For many, the goroutine that is left
	// without work costs more, since it keeps this one from reading the socket.
	if len(b.ops) == 1 {
		b.run()
	}
	<-b.done
	first := -1
	for i, err := range b.results {
		if err != nil && (first < 0 || b.ops[first].action == notifying && b.ops[i].action != notifying) {
			first = i
		}
	}
	if first < 0 {
		return nil
	}
	return b.Result(first)
}

// Result waits for the batch, and returns how the operation at place i of Submit's list has ended.
func (b *Batch) Result(i int) error {
	if <-b.done; i < 0 || i >= len(b.ops) {
		return fmt.Errorf("transfer: the batch has no operation at place %d", i)
	}
	return b.result(i)
}

func (b *Batch) result(i int) error {
	if b.results[i] == nil {
		return nil
	}
	return fmt.Errorf("transfer: %s: %w", b.ops[i].describe(), b.results[i])
}

// Results yields each operation's place in Submit's list and its result, as soon as it has ended. Its buffer is the
// caller's again from then on. Any number of loops may run, and leaving one does not end the batch.
func (b *Batch) Results() iter.Seq2[int, error] {
	return func(yield func(int, error) bool) {
		for n := range b.ops {
			b.mu.Lock()
			for len(b.ended) <= n {
				b.news.Wait()
			}
			i := b.ended[n]
			if b.mu.Unlock(); !yield(i, b.result(i)) {
				return
			}
		}
	}
}
