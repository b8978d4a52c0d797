package mr

import (
	"errors"

	"github.com/goroce/roce/internal/memfault"
	"github.com/goroce/roce/internal/verbs"
)

// This file has every access to the application's memory and every call of its callbacks, apart
// from those of a Record. Each function turns a memory fault into an error. The methods need their
// region locked.

// portion cuts off what one hold of a lock moves: all of p, or one packet if the memory is slow.
func (m *memory) portion(p verbs.Payloads) (now, later verbs.Payloads) {
	if !m.slow {
		return p, verbs.Payloads{}
	}
	return p.Cut(len(p.First()))
}

// read fills p, which is a portion, from the region at offset.
func (m *memory) read(p verbs.Payloads, offset int) error {
	if m.store == nil {
		return readSlice(p, m.buf, offset, m.shared)
	}
	return m.readStore(p, offset, false)
}

func (m *memory) readStore(p verbs.Payloads, offset int, repeated bool) error {
	return m.callOut(func() error {
		if store, ok := m.store.(verbs.RunReader); ok {
			return store.ReadRun(p, offset, repeated)
		}
		if n, err := m.store.ReadAt(p.First(), int64(offset)); n < p.Len() {
			return errors.Join(errors.New("short read from the region's store"), err)
		}
		return nil
	})
}

// write copies p, which is a portion, into the region at offset.
func (m *memory) write(p verbs.Payloads, offset int) error {
	if m.store == nil {
		return writeSlice(m.buf, offset, p, m.shared)
	}
	return m.callOut(func() error {
		if store, ok := m.store.(verbs.RunWriter); ok {
			return store.WriteRun(p, offset)
		}
		_, err := m.store.WriteAt(p.First(), int64(offset))
		return err
	})
}

// reread is like read, but serves a READ that the peer has repeated. The copy is hidden from the
// race detector, because the memory's owner may rightly be reusing the bytes.
//
// If the peer still needs the answer, the owner cannot have been told that the bytes are free, so
// there is no race. If the owner has been told, the request is a late duplicate, and the peer
// discards the answer. The engine cannot tell these cases apart, and the owner cannot prevent the
// second.
//
//go:norace
func (m *memory) reread(p verbs.Payloads, offset int) (err error) {
	switch {
	case m.store != nil:
		return m.readStore(p, offset, true)
	case m.shared:
		return m.read(p, offset)
	}
	defer memfault.Catch(&err, memfault.Arm())
	for ; p.Len() > 0; _, p = p.Cut(len(p.First())) { // the body of a range over a function would not be hidden
		offset += copy(p.First(), m.buf[offset:])
	}
	return nil
}

// callOut runs the application's code, to which it lends the region meanwhile.
func (m *memory) callOut(f func() error) (err error) {
	m.lend()
	defer m.reclaim()
	defer memfault.Catch(&err, memfault.Arm())
	return f()
}

// changeWord applies change to the word at offset, atomically, and returns the word's old value.
func (m *memory) changeWord(offset int, change verbs.Change) (old uint64, err error) {
	if store, ok := m.store.(AtomicStore); ok {
		m.lend()
		defer m.reclaim()
		defer memfault.Catch(&err, memfault.Arm())
		return store.UpdateWord(int64(offset), change.Apply)
	}
	if m.store != nil || (misalignment(m.buf)+offset)%wordSize != 0 {
		return 0, errors.New("the address is not that of an aligned word in memory")
	}
	defer memfault.Catch(&err, memfault.Arm())
	word := wordAt(m.buf, offset)
	for {
		old = word.Load()
		if word.CompareAndSwap(old, change.Apply(old)) {
			return old, nil
		}
	}
}

// readSlice fills p from buf at offset, by atomic words if buf is shared.
func readSlice(p verbs.Payloads, buf []byte, offset int, shared bool) (err error) {
	defer memfault.Catch(&err, memfault.Arm())
	if !shared {
		p.Fill(buf[offset:])
		return nil
	}
	for part := range p.All() {
		loadWords(part, buf, offset)
		offset += len(part)
	}
	return nil
}

// writeSlice copies p into buf at offset, by atomic words if buf is shared.
func writeSlice(buf []byte, offset int, p verbs.Payloads, shared bool) (err error) {
	defer memfault.Catch(&err, memfault.Arm())
	if !shared {
		p.CopyTo(buf[offset:])
		return nil
	}
	for part := range p.All() {
		storeWords(buf, offset, part)
		offset += len(part)
	}
	return nil
}
