package faults

import (
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goroce/roce/internal/link"
)

const (
	// lateness is how much longer a reordered packet takes. Timers are no finer than that.
	lateness = time.Millisecond

	// maxHeld is the most packets that a queue holds. More are lost, as in a router's queue.
	maxHeld = 16384

	// So is a packet that would wait longer than this for a link with a rate.
	maxWait = 100 * time.Millisecond
)

// A queue is one direction of a bad link. It is safe for concurrent use.
type queue struct {
	deliver func(*link.Batch) (ok bool) // takes ownership of the packet
	lost    *atomic.Uint64

	// delivering keeps the packets in order.
	delivering sync.Mutex

	mu     sync.Mutex // guards what follows
	random *rand.Rand
	held   []held              // sorted by due time
	freeAt map[Scope]time.Time // when each link with a rate has sent what it holds
	timer  *time.Timer
}

type held struct {
	packet *link.Batch
	due    time.Time
}

func newQueue(source rand.Source, lost *atomic.Uint64, deliver func(*link.Batch) bool) *queue {
	q := &queue{deliver: deliver, lost: lost, random: rand.New(source), freeAt: make(map[Scope]time.Time)}
	q.timer = time.AfterFunc(time.Hour, func() { q.release(time.Now()) })
	q.timer.Stop()
	return q
}

// take applies a fate to each datagram in b. It copies what it keeps, so the caller still owns b.
func (q *queue) take(b *link.Batch, f fate) {
	if f.blocks() {
		q.lost.Add(uint64(b.Len()))
		return
	}
	q.mu.Lock()
	now, all := time.Now(), f.sum()
	for i, datagram := range b.All() {
		// Each packet always draws three random numbers, so that its outcome for a given seed does not depend
		// on the outcomes of earlier packets.
		lost, late, twice := q.happens(all.Loss), q.happens(all.Reorder), q.happens(all.Duplicate)
		sent, fits := q.transmit(f, now, len(datagram))
		if lost || !fits {
			q.lost.Add(1)
			continue
		}
		due, from := sent.Add(all.Delay), i*b.Size()
		if late {
			due = due.Add(lateness)
		}
		if q.hold(b, from, from+len(datagram), due); twice {
			q.hold(b, from, from+len(datagram), due)
		}
	}
	q.mu.Unlock()
	q.release(now)
}

func (q *queue) happens(chance float64) bool { return q.random.Float64() < chance }

// transmit returns when a datagram has passed each link with a rate, unless it finds no room at one.
func (q *queue) transmit(f fate, at time.Time, bytes int) (_ time.Time, fits bool) {
	for _, r := range f {
		if r.Rate == 0 {
			continue
		}
		wait := max(q.freeAt[r.scope].Sub(at), 0)
		if wait > maxWait {
			return at, false
		}
		at = at.Add(wait + time.Duration(float64(8*bytes)/r.Rate*float64(time.Second)))
		q.freeAt[r.scope] = at
	}
	return at, true
}

func (q *queue) hold(b *link.Batch, from, to int, due time.Time) {
	if len(q.held) >= maxHeld {
		q.lost.Add(1)
		return
	}
	packet, at := b.Clone(from, to), len(q.held)
	for packet.AsRxe = b.AsRxe; at > 0 && q.held[at-1].due.After(due); {
		at--
	}
	q.held = slices.Insert(q.held, at, held{packet, due})
}

// release delivers the packets that are due by the given time, and sets the timer for the next.
func (q *queue) release(by time.Time) {
	q.delivering.Lock()
	defer q.delivering.Unlock()
	for packet := q.next(by); packet != nil; packet = q.next(by) {
		if !q.deliver(packet) {
			q.lost.Add(1)
		}
	}
}

func (q *queue) next(by time.Time) *link.Batch {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.held) == 0 {
		return nil
	}
	first := q.held[0]
	if first.due.After(by) {
		q.timer.Reset(time.Until(first.due))
		return nil
	}
	q.held = q.held[1:]
	return first.packet
}

// drain delivers all that is held, at once.
func (q *queue) drain() {
	const forEver = 24 * time.Hour
	q.release(time.Now().Add(forEver))
}
