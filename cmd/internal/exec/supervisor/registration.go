//go:build linux && (amd64 || arm64)

package supervisor

import (
	"math"
	"slices"
	"sort"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/goroce/roce/cmd/internal/exec/child"
)

// A registration is a range of a process's memory that the device may use. It implements [child.Memory].
type registration struct {
	memory *memory
	node   *intervals

	// mu is held for reading during an access, so that a call that unmaps waits for that to end.
	mu     sync.RWMutex
	mapped []extent // the parts that still have their original pages, in order
}

func extentOf(start pointer, length uint64) (extent, error) {
	e := extent{uint64(start), uint64(start) + length}
	if e.end < e.start || e.end > math.MaxInt64 {
		return e, child.Invalid("%d bytes at %#x wrap the address space", length, start)
	}
	return e, nil
}

func (c *call) Memory(start pointer, length uint64, writable bool) (child.Memory, error) {
	e, err := extentOf(start, length)
	if err != nil {
		return nil, err
	}
	mappings, err := c.mappings(e)
	if err != nil {
		return nil, err
	}
	if err := checkMapped(e, mappings, writable); err != nil {
		return nil, err
	}
	m, err := c.openMemory()
	if err != nil {
		return nil, err
	}
	return m.register(e, slices.ContainsFunc(mappings, mapping.isHeap)), nil
}

func (c *call) openMemory() (*memory, error) {
	m, err := c.memories.open(int(c.report("status").number("Tgid", 10)), c.proc("mem"))
	if err == nil && !c.listener.isWaiting(c.id) { // the thread's ID may have been reused by another process
		m.close()
		return nil, unix.ESRCH
	}
	return m, err
}

func checkMapped(e extent, mappings []mapping, writable bool) error {
	rights := "r"
	if writable {
		rights = "rw"
	}
	for _, in := range mappings {
		if in.start > e.start || !strings.HasPrefix(in.rights, rights) {
			break
		}
		e.start = in.end
	}
	if e.start < e.end {
		return child.Refuse(unix.EFAULT, "the memory at %#x is not mapped with the rights %q", e.start, rights)
	}
	return nil
}

func (m *memory) register(e extent, inHeap bool) *registration {
	r := &registration{memory: m, mapped: []extent{e}}
	r.node = newInterval(e, r)
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.registered = m.registered.with(r.node); inHeap {
		m.heapEnd = max(m.heapEnd, e.end)
	}
	return r
}

func (r *registration) Close() {
	m := r.memory
	m.mu.Lock()
	m.registered = m.registered.without(r.node)
	m.mu.Unlock()
	m.close()
}

func (r *registration) Read(p []byte, from pointer) error { return r.access(r.memory.read, p, from) }
func (r *registration) Write(p []byte, to pointer) error  { return r.access(r.memory.write, p, to) }

func (r *registration) access(move func([]byte, pointer) error, p []byte, at pointer) error {
	r.mu.RLock()
	defer r.mu.RUnlock()
	if err := r.check(at, len(p)); err != nil {
		return err
	}
	return move(p, at)
}

func (r *registration) Check(at pointer, n int) error {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return r.check(at, n)
}

func (r *registration) check(at pointer, n int) error {
	e := extent{uint64(at), uint64(at) + uint64(n)}
	if i := r.partAfter(e.start); n > 0 && (i == len(r.mapped) || r.mapped[i].start > e.start || r.mapped[i].end < e.end) {
		return &child.UnmappedError{PID: r.memory.pid, Addr: at, Length: n}
	}
	return nil
}

// partAfter returns the index of the first mapped part that ends after an address.
func (r *registration) partAfter(address uint64) int {
	return sort.Search(len(r.mapped), func(i int) bool { return r.mapped[i].end > address })
}

// lose takes an extent out of the mapped parts, and reports whether any are left.
func (r *registration) lose(e extent) (anyLeft bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	first := r.partAfter(e.start)
	last := first
	var kept []extent
	for ; last < len(r.mapped) && r.mapped[last].overlaps(e); last++ {
		part := r.mapped[last]
		if part.start < e.start {
			kept = append(kept, extent{part.start, e.start})
		}
		if part.end > e.end {
			kept = append(kept, extent{e.end, part.end})
		}
	}
	r.mapped = slices.Replace(r.mapped, first, last, kept...)
	return len(r.mapped) > 0
}

// lose takes an extent away from all of a process's registrations.
func (m *memory) lose(e extent) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, r := range m.registered.overlapping(e, nil) {
		if !r.lose(e) {
			m.registered = m.registered.without(r.node)
		}
	}
}

func (m *memory) isRegistered(e extent) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.registered.overlapping(e, nil) != nil
}

// shrinkHeap returns the part of the heap that may be registered, and that a new end cuts off.
func (m *memory) shrinkHeap(end uint64) extent {
	m.mu.Lock()
	defer m.mu.Unlock()
	cut := extent{end, m.heapEnd}
	m.heapEnd = min(m.heapEnd, end)
	return cut
}
