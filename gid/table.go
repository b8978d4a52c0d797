package gid

import (
	"errors"
	"iter"
	"sync"
	"sync/atomic"
)

// A [Table] returns these errors. Test for them with [errors.Is].
var (
	ErrFull      = errors.New("gid: table is full")
	ErrDuplicate = errors.New("gid: entry is already in the table")
	ErrInvalid   = errors.New("gid: invalid entry")
	ErrEmpty     = errors.New("gid: slot is empty")
	ErrIndex     = errors.New("gid: index is outside the table")
)

// defaultSize is the size of the table in rxe, which is Linux's software RoCE driver.
const defaultSize = 1024

// A Table is a port's GIDs, in numbered slots. An entry keeps its index until it
// is deleted. Make one with [NewTable].
//
// It is safe for concurrent use. Find, Query, All and Port take no lock and
// allocate nothing: each slot has a sequence counter, and a reader that overlaps
// a write tries again, so it never sees a mix of two entries.
type Table struct {
	slots []seqcount
	used  atomic.Int64 // every slot from this index up is empty

	// This padding keeps writers off the cache line that every lookup reads.
	_ [64]byte

	writer sync.Mutex
	port   seqcount
}

// NewTable returns an empty table of size slots, or of 1024 if size is not
// positive. Its port is down.
func NewTable(size int) *Table {
	if size <= 0 {
		size = defaultSize
	}
	t := &Table{slots: make([]seqcount, size)}
	t.storePort(Port{State: PortDown})
	return t
}

// Size returns the number of slots, empty ones included.
func (t *Table) Size() int { return len(t.slots) }

// Add puts e in the first empty slot and returns its index. If an entry has the
// same GID, type and interface, Add changes nothing and returns that entry's
// index with [ErrDuplicate]. It fails with [ErrInvalid] if the GID is zero or a
// field is out of range; then, and with [ErrFull], the index is -1.
func (t *Table) Add(e Entry) (index int, err error) {
	if err := e.validate(); err != nil {
		return -1, err
	}
	t.writer.Lock()
	defer t.writer.Unlock()

	packed, used := e.pack(), int(t.used.Load())
	index = used
	for i := range used {
		switch r := t.slots[i].load(); {
		case r.empty():
			index = min(index, i)
		case r.a == packed.a && r.b == packed.b && r.c == packed.c:
			return i, ErrDuplicate
		}
	}
	if index == len(t.slots) {
		return -1, ErrFull
	}
	t.slots[index].store(packed)
	if index == used {
		t.used.Add(1)
	}
	t.cacheSubnetPrefix()
	return index, nil
}

// Delete empties the slot at index. It fails with [ErrIndex] or [ErrEmpty].
func (t *Table) Delete(index int) error {
	t.writer.Lock()
	defer t.writer.Unlock()

	if _, err := t.Query(index); err != nil {
		return err
	}
	t.slots[index].store(record{})
	for n := t.used.Load(); n > 0 && t.slots[n-1].load().empty(); n-- {
		t.used.Store(n - 1)
	}
	t.cacheSubnetPrefix()
	return nil
}

// Find returns the lowest index whose entry has the given GID, type and
// interface, or -1 and false. An ifindex of 0 matches any interface.
func (t *Table) Find(g GID, typ Type, ifindex int) (index int, ok bool) {
	prefix, id := g.SubnetPrefix(), g.interfaceID()
	slots := t.slots[:t.used.Load()]
	for i := range slots {
		// One differing word rules a slot out, even in the middle of a write.
		if slots[i].b.Load() != id {
			continue
		}
		r := slots[i].load()
		if r.a == prefix && r.b == id && r.gidType() == typ && !r.empty() &&
			(ifindex == 0 || r.ifindex() == ifindex) {
			return i, true
		}
	}
	return -1, false
}

// Query returns the entry at index. It fails with [ErrIndex] or [ErrEmpty].
func (t *Table) Query(index int) (e Entry, err error) {
	if index < 0 || index >= len(t.slots) {
		return e, ErrIndex
	}
	r := t.slots[index].load()
	if r.empty() {
		return e, ErrEmpty
	}
	e.unpack(r)
	return e, nil
}

// All yields the entries in order of index. The table may be changed meanwhile, even by the loop's
// body. Each entry is consistent in itself, but the entries may come from different moments.
func (t *Table) All() iter.Seq2[int, Entry] {
	return func(yield func(int, Entry) bool) {
		for i := range int(t.used.Load()) {
			if e, err := t.Query(i); err == nil && !yield(i, e) {
				return
			}
		}
	}
}
