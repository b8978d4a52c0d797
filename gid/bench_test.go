package gid_test

import (
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/goroce/roce/gid"
)

type anyTable interface {
	Add(gid.Entry) (int, error)
	Delete(int) error
	Find(gid.GID, gid.Type, int) (int, bool)
}

// A lockedTable is the obvious alternative. It too scans only the slots in use.
type lockedTable struct {
	mu      sync.RWMutex
	entries []gid.Entry
}

func (t *lockedTable) Add(e gid.Entry) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.entries = append(t.entries, e)
	return len(t.entries) - 1, nil
}

func (t *lockedTable) Delete(index int) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.entries = slices.Delete(t.entries, index, index+1)
	return nil
}

func (t *lockedTable) Find(g gid.GID, typ gid.Type, ifindex int) (int, bool) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	for i := range t.entries {
		if e := &t.entries[i]; e.GID == g && e.Type == typ && (ifindex == 0 || e.Interface == ifindex) {
			return i, true
		}
	}
	return -1, false
}

// BenchmarkFind has a reader per processor look up the last of eight entries.
// The writer adds and deletes a ninth without pause.
func BenchmarkFind(b *testing.B) {
	b.Run("idle/seqcount", func(b *testing.B) { benchmarkFind(b, gid.NewTable(0), false) })
	b.Run("idle/RWMutex", func(b *testing.B) { benchmarkFind(b, new(lockedTable), false) })
	b.Run("writer/seqcount", func(b *testing.B) { benchmarkFind(b, gid.NewTable(0), true) })
	b.Run("writer/RWMutex", func(b *testing.B) { benchmarkFind(b, new(lockedTable), true) })
}

func benchmarkFind(b *testing.B, table anyTable, withWriter bool) {
	for n := range byte(8) {
		if _, err := table.Add(uniform(n + 1)); err != nil {
			b.Fatal(err)
		}
	}
	var done atomic.Bool
	var writer sync.WaitGroup
	writer.Go(func() {
		for withWriter && !done.Load() {
			index, _ := table.Add(uniform(9))
			_ = table.Delete(index)
		}
	})
	last := uniform(8)
	b.ResetTimer()
	b.RunParallel(func(pb *testing.PB) {
		for pb.Next() {
			if _, ok := table.Find(last.GID, last.Type, 0); !ok {
				b.Error("not found")
			}
		}
	})
	done.Store(true)
	writer.Wait()
}
