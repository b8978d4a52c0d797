package path

import "iter"

// A queue is a doubly linked list whose members bring their own links. Flows join and
// leave queues with every message, and container/list would allocate each time. The
// zero queue is empty.
type queue[T any] struct {
	front, back *place[T]
	len         int
}

// A place is one member's links in one queue.
type place[T any] struct {
	member     *T
	prev, next *place[T]
	queued     bool
}

// first returns the member at the front, or nil.
func (q *queue[T]) first() *T {
	if q.front == nil {
		return nil
	}
	return q.front.member
}

// all yields the members from the front. The one just yielded may be removed.
func (q *queue[T]) all() iter.Seq[*T] {
	return func(yield func(*T) bool) {
		for p := q.front; p != nil; {
			next := p.next
			if !yield(p.member) {
				return
			}
			p = next
		}
	}
}

// pushBack takes a place that is not queued.
func (q *queue[T]) pushBack(p *place[T]) {
	p.prev, p.queued = q.back, true
	*q.linkAfter(p.prev), q.back = p, p
	q.len++
}

// remove takes p out, if it is queued.
func (q *queue[T]) remove(p *place[T]) {
	if !p.queued {
		return
	}
	*q.linkAfter(p.prev), *q.linkBefore(p.next) = p.next, p.prev
	p.prev, p.next, p.queued = nil, nil, false
	q.len--
}

// linkAfter returns the link to whatever follows p. A nil p stands before the front.
func (q *queue[T]) linkAfter(p *place[T]) **place[T] {
	if p == nil {
		return &q.front
	}
	return &p.next
}

// linkBefore returns the link to whatever precedes p. A nil p stands behind the back.
func (q *queue[T]) linkBefore(p *place[T]) **place[T] {
	if p == nil {
		return &q.back
	}
	return &p.prev
}
