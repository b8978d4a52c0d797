package stream

import (
	"sync"

	"github.com/goroce/roce/transport/stream/internal/trunk"
)

// A porch holds the streams that come over a new trunk, until the stream whose handshake made the
// trunk is in the backlog. Dials that follow one another are therefore accepted in their order, as
// with TCP. It is safe for concurrent use.
type porch struct {
	door func(*trunk.Stream)

	mu      sync.Mutex
	waiting []*trunk.Stream
	opened  bool
}

// enter holds s back, or passes it on if the porch is open. The trunk calls it while handling its
// traffic, so it never waits.
func (p *porch) enter(s *trunk.Stream) {
	p.mu.Lock()
	opened, full := p.opened, len(p.waiting) >= maxWaiting
	if !opened && !full {
		p.waiting = append(p.waiting, s)
	}
	p.mu.Unlock()
	if opened {
		p.door(s)
	} else if full {
		s.Refer()
	}
}

func (p *porch) open() {
	for {
		p.mu.Lock()
		waiting := p.waiting
		p.waiting, p.opened = nil, len(waiting) == 0
		p.mu.Unlock()
		if len(waiting) == 0 {
			return
		}
		for _, s := range waiting {
			p.door(s)
		}
	}
}
