package gid

import (
	"runtime"
	"sync/atomic"
)

// triesBeforeYield is how often a reader tries before it yields its processor. A write takes only a
// few stores, so a writer that outlasts these tries has been descheduled.
const triesBeforeYield = 4

// A record is the words that one sequence counter guards.
type record struct{ a, b, c, d uint64 }

// A seqcount holds a record that readers copy without a lock. The counter is odd
// during a write. Each word is an atomic, so a read that overlaps a write is not
// a data race, only a result to throw away. Writers must exclude one another.
type seqcount struct {
	sequence   atomic.Uint64
	a, b, c, d atomic.Uint64
}

func (s *seqcount) store(r record) {
	s.sequence.Add(1)
	s.a.Store(r.a)
	s.b.Store(r.b)
	s.c.Store(r.c)
	s.d.Store(r.d)
	s.sequence.Add(1)
}

func (s *seqcount) load() record {
	for try := 1; ; try++ {
		if before := s.sequence.Load(); before%2 == 0 {
			r := record{s.a.Load(), s.b.Load(), s.c.Load(), s.d.Load()}
			if s.sequence.Load() == before {
				return r
			}
		}
		if try%triesBeforeYield == 0 {
			runtime.Gosched()
		}
	}
}
