package stream

import (
	"sync"

	"github.com/goroce/roce/transport/stream/internal/trunk"
)

// An earlyQueue holds the streams that come over a new trunk, until the one whose handshake made the
// trunk is in the backlog. Dials that follow one another are therefore accepted in their order, as
// with TCP. It is safe for concurrent use.
type earlyQueue struct {
	door func(*trunk.Stream)

	mu      sync.Mutex
	waiting []*trunk.Stream
	opened  bool
}

// enter holds s back, or passes it on if the queue is open. The trunk calls it while handling its
// traffic, so it never waits.
func (q *earlyQueue) enter(s *trunk.Stream) {
	q.mu.Lock()
	opened, full := q.opened, len(q.waiting) >= maxWaiting
	if !opened && !full {
		q.waiting = append(q.waiting, s)
	}
	q.mu.Unlock()
	if opened {
		q.door(s)
	} else if full {
		s.Refer()
	}
}

func (q *earlyQueue) open() {
	for {
		q.mu.Lock()
		waiting := q.waiting
		q.waiting, q.opened = nil, len(waiting) == 0
		q.mu.Unlock()
		if len(waiting) == 0 {
			return
		}
		for _, s := range waiting {
			q.door(s)
		}
	}
}
