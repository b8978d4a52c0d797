package faults

import (
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/goroce/roce/internal/link"
)

const (
	// lateness is how much longer a reordered packet takes. Timers are no finer than that.
	lateness = time.Millisecond

	// maxHeld is the most packets that a queue holds. More are lost, as in a router's queue.
	maxHeld = 16384
)

// A queue is one direction of a bad link. It is safe for concurrent use.
type queue struct {
	cfg     Config
	deliver func(*link.Batch) // takes ownership of the packet
	bell    chan struct{}

	// delivering keeps the packets in order.
	delivering sync.Mutex

	mu     sync.Mutex // guards what follows
	random *rand.Rand
	held   []held // sorted by due time
}

type held struct {
	packet *link.Batch
	due    time.Time
}

// newQueue returns a queue whose goroutine runs until the channel closed is closed.
func newQueue(cfg Config, source rand.Source, closed <-chan struct{}, deliver func(*link.Batch)) *queue {
	q := &queue{cfg: cfg, deliver: deliver, bell: make(chan struct{}, 1), random: rand.New(source)}
	go func() {
		for {
			select {
			case <-q.bell:
			case <-time.After(q.release(time.Now())):
			case <-closed:
				return
			}
		}
	}()
	return q
}

// take applies the faults to each datagram in b. It copies what it keeps, so the caller still owns b.
func (q *queue) take(b *link.Batch) {
	q.mu.Lock()
	now := time.Now()
	for i, datagram := range b.All() {
		// Each packet always draws three random numbers, so that its outcome for a given seed does not depend
		// on the outcomes of earlier packets.
		lost, late, twice := q.happens(q.cfg.Loss), q.happens(q.cfg.Reorder), q.happens(q.cfg.Duplicate)
		due, from := now.Add(q.cfg.Delay), i*b.Size()
		if late {
			due = due.Add(lateness)
		}
		if !lost {
			q.hold(b.Clone(from, from+len(datagram)), due)
		}
		if !lost && twice {
			q.hold(b.Clone(from, from+len(datagram)), due)
		}
	}
	q.mu.Unlock()
	if q.release(now) < time.Hour {
		select {
		case q.bell <- struct{}{}:
		default:
		}
	}
}

func (q *queue) happens(chance float64) bool { return q.random.Float64() < chance }

func (q *queue) hold(packet *link.Batch, due time.Time) {
	if len(q.held) >= maxHeld {
		packet.Free()
		return
	}
	at := len(q.held)
	for at > 0 && q.held[at-1].due.After(due) {
		at--
	}
	q.held = slices.Insert(q.held, at, held{packet, due})
}

// release delivers the packets that are due by the given time. It returns the wait from then until the next
// packet is due, or an hour if none is held.
func (q *queue) release(by time.Time) time.Duration {
	q.delivering.Lock()
	defer q.delivering.Unlock()
	for {
		packet, wait := q.next(by)
		if packet == nil {
			return wait
		}
		q.deliver(packet)
	}
}

func (q *queue) next(by time.Time) (_ *link.Batch, wait time.Duration) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.held) == 0 {
		return nil, time.Hour
	}
	first := q.held[0]
	if first.due.After(by) {
		return nil, first.due.Sub(by)
	}
	q.held = q.held[1:]
	return first.packet, 0
}

// drain delivers all that is held, at once.
func (q *queue) drain() { q.release(time.Now().Add(q.cfg.Delay + lateness)) }
