package gid

import (
	"runtime"
	"testing"
)

// With one processor, the write can only finish if the reader yields.
func TestReaderWaitsOutAHalfDoneWrite(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	var s seqcount
	s.store(record{1, 1, 1, 1})
	s.sequence.Add(1)
	s.a.Store(2)
	s.b.Store(2)
	go func() {
		s.c.Store(2)
		s.d.Store(2)
		s.sequence.Add(1)
	}()
	if got := s.load(); got != (record{2, 2, 2, 2}) {
		t.Errorf("read %v", got)
	}
}
