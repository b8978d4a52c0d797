package stream

import (
	"slices"
	"sync"

	"github.com/goroce/roce/transport/stream/internal/trunk"
)

// maxWaiting is how many streams on trunks may wait for a place in one backlog. The clients of
// further streams are told to dial through the connection manager, where they keep repeating their
// requests.
const maxWaiting = 1 << 14

// A backlog holds the streams that a listener has opened and its owner has not yet accepted,
// and the line of those that wait for a place among them. It is safe for concurrent use.
type backlog struct {
	arrived chan struct{} // wakes one caller of take, which wakes the next if more is ready

	mu        sync.Mutex
	free      int // how many places are free
	ready     []*Conn
	waiting   []applicant
	admitting bool // a goroutine is serving that line
	closed    bool
}

// An applicant is a dial that needs a place in the backlog.
type applicant struct {
	admit  func()        // is called when there is a place; a call of fill must follow
	stream *trunk.Stream // nil for the connection manager's next request
}

func (b *backlog) init(places int) { b.free, b.arrived = places, make(chan struct{}, 1) }

// join puts a in line. It never waits.
func (b *backlog) join(a applicant) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for len(b.waiting) > 0 && b.waiting[0].stream != nil && b.waiting[0].stream.IsWithdrawn() {
		b.pop()
	}
	if a.stream != nil && (b.closed || len(b.waiting) >= maxWaiting) {
		a.stream.Refer()
		return
	}
	b.waiting = append(b.waiting, a)
	b.admit()
}

func (b *backlog) pop() applicant {
	a := b.waiting[0]
	b.waiting[0], b.waiting = applicant{}, b.waiting[1:]
	return a
}

// admit gives the free places to the applicants that wait. It releases the lock while it calls
// each.
func (b *backlog) admit() {
	if b.admitting {
		return
	}
	b.admitting = true
	for b.free > 0 && len(b.waiting) > 0 {
		b.free--
		a := b.pop()
		b.mu.Unlock()
		a.admit()
		b.mu.Lock()
	}
	b.admitting = false
}

// fill puts c in the place that its applicant was given, or frees the place if c is nil.
func (b *backlog) fill(c *Conn) {
	b.mu.Lock()
	closed := b.closed
	switch {
	case closed:
	case c == nil:
		b.free++
		b.admit()
	default:
		b.ready = append(b.ready, c)
		b.signal()
	}
	b.mu.Unlock()
	if closed && c != nil {
		c.abort()
	}
}

func (b *backlog) signal() {
	select {
	case b.arrived <- struct{}{}:
	default:
	}
}

// take waits for the next stream. It returns nil once the channel closed has been closed.
func (b *backlog) take(closed <-chan struct{}) *Conn {
	for {
		select {
		case <-closed:
			return nil
		default:
		}
		if c := b.tryTake(); c != nil {
			return c
		}
		select {
		case <-b.arrived:
		case <-closed:
		}
	}
}

func (b *backlog) tryTake() *Conn {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.ready) == 0 {
		return nil
	}
	c := b.ready[0]
	if b.ready = slices.Delete(b.ready, 0, 1); len(b.ready) > 0 {
		b.signal()
	}
	b.free++
	b.admit()
	return c
}

// close aborts the streams that were not accepted, and refers the waiting ones to the connection
// manager.
func (b *backlog) close() {
	b.mu.Lock()
	ready, waiting := b.ready, b.waiting
	b.ready, b.waiting, b.free, b.closed = nil, nil, 0, true
	b.mu.Unlock()
	for _, c := range ready {
		c.abort()
	}
	for _, a := range waiting {
		if a.stream != nil {
			a.stream.Refer()
		}
	}
}
