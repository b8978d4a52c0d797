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

	// maxHeld is the most packets that a line holds. More are lost, as in a router's queue.
	maxHeld = 16384
)

// A line is one direction of a bad link. It is safe for concurrent use.
type line struct {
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

// newLine returns a line whose goroutine runs until the channel closed is closed.
func newLine(cfg Config, source rand.Source, closed <-chan struct{}, deliver func(*link.Batch)) *line {
	l := &line{cfg: cfg, deliver: deliver, bell: make(chan struct{}, 1), random: rand.New(source)}
	go func() {
		for {
			select {
			case <-l.bell:
			case <-time.After(l.release(time.Now())):
			case <-closed:
				return
			}
		}
	}()
	return l
}

// take applies the faults to each datagram in b. It copies what it keeps, so the caller still owns b.
func (l *line) take(b *link.Batch) {
	l.mu.Lock()
	now := time.Now()
	for i, datagram := range b.All() {
		// Each packet always draws three random numbers, so that its outcome for a given seed does not depend
		// on the outcomes of earlier packets.
		lost, late, twice := l.happens(l.cfg.Loss), l.happens(l.cfg.Reorder), l.happens(l.cfg.Duplicate)
		due, from := now.Add(l.cfg.Delay), i*b.Size()
		if late {
			due = due.Add(lateness)
		}
		if !lost {
			l.hold(b.Clone(from, from+len(datagram)), due)
		}
		if !lost && twice {
			l.hold(b.Clone(from, from+len(datagram)), due)
		}
	}
	l.mu.Unlock()
	if l.release(now) < time.Hour {
		select {
		case l.bell <- struct{}{}:
		default:
		}
	}
}

func (l *line) happens(chance float64) bool { return l.random.Float64() < chance }

func (l *line) hold(packet *link.Batch, due time.Time) {
	if len(l.held) >= maxHeld {
		packet.Free()
		return
	}
	at := len(l.held)
	for at > 0 && l.held[at-1].due.After(due) {
		at--
	}
	l.held = slices.Insert(l.held, at, held{packet, due})
}

// release delivers the packets that are due by the given time. It returns the wait from then until the next
// packet is due, or an hour if none is held.
func (l *line) release(by time.Time) time.Duration {
	l.delivering.Lock()
	defer l.delivering.Unlock()
	for {
		packet, wait := l.next(by)
		if packet == nil {
			return wait
		}
		l.deliver(packet)
	}
}

func (l *line) next(by time.Time) (_ *link.Batch, wait time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.held) == 0 {
		return nil, time.Hour
	}
	first := l.held[0]
	if first.due.After(by) {
		return nil, first.due.Sub(by)
	}
	l.held = l.held[1:]
	return first.packet, 0
}

// drain delivers all that is held, at once.
func (l *line) drain() { l.release(time.Now().Add(l.cfg.Delay + lateness)) }
