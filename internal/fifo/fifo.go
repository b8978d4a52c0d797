// Package fifo is a first-in, first-out queue that reuses its memory.
package fifo

// A Queue allocates only to grow. The zero Queue is empty. It is not safe for concurrent use.
type Queue[T any] struct {
	items   []T
	dropped int
}

// All returns the items, oldest first. The slice is valid until the next Push.
func (q *Queue[T]) All() []T { return q.items[q.dropped:] }

// Len returns how many items there are.
func (q *Queue[T]) Len() int { return len(q.items) - q.dropped }

// First returns the oldest item. There must be one.
func (q *Queue[T]) First() T { return q.items[q.dropped] }

// Drop removes the n oldest items.
func (q *Queue[T]) Drop(n int) {
	clear(q.All()[:n])
	q.dropped += n
}

// Push adds items. It first moves the others to the front, if that costs less than the drops before it.
func (q *Queue[T]) Push(items ...T) {
	if q.dropped > q.Len() {
		n := copy(q.items, q.All())
		clear(q.All())
		q.items, q.dropped = q.items[:n], 0
	}
	q.items = append(q.items, items...)
}
