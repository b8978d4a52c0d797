package mr

import (
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/goroce/roce/packet"
)

// memory is the engine's side of a Region. The engine holds mu for each copy,
// of one packet at most, which is what makes every change here a barrier.
type memory struct {
	pd   *PD
	key  packet.RKey
	base uint64
	size int

	mu      sync.Mutex // taken after a window's
	backing            // emptied when gone, so that stale pointers pin nothing
	persist func(offset, length int) error
	access  Access
	gone    bool
	windows int
	writes  uint64
	waiting []chan struct{} // each gets one token from the next write
	spare   chan struct{}   // from the last wait, so that the next need not allocate
}

// backing is where a region's bytes are.
type backing struct {
	buf    []byte
	store  Store
	shared bool // never changes
}

func (b *backing) read(p []byte, offset int) error {
	switch {
	case b.store != nil:
		if n, err := b.store.ReadAt(p, int64(offset)); n < len(p) {
			return errors.Join(errors.New("short read from the region's store"), err)
		}
	case b.shared:
		loadWords(p, b.buf, offset)
	default:
		copyPayload(p, b.buf[offset:])
	}
	return nil
}

func (b *backing) write(p []byte, offset int) (err error) {
	switch {
	case b.store != nil:
		_, err = b.store.WriteAt(p, int64(offset))
	case b.shared:
		storeWords(b.buf, offset, p)
	default:
		copyPayload(b.buf[offset:][:len(p)], p)
	}
	return err
}

// reread is read for a repeated READ. If the peer still needs the answer, the
// owner cannot have been told that it may reuse the bytes. If it has been told,
// the request is a late duplicate, whose answer the peer discards. The responder
// cannot tell which, and the owner cannot prevent it, so this copy is kept from
// the race detector.
//
//go:norace
func (b *backing) reread(p []byte, offset int) error {
	if b.store != nil || b.shared {
		return b.read(p, offset)
	}
	copy(p, b.buf[offset:])
	return nil
}

// copyPayload fills dst from src. Without AVX the runtime moves a long unaligned
// run a byte at a time, so such a run goes in pieces.
func copyPayload(dst, src []byte) {
	const longestFast = 2048
	for len(dst) > longestFast && misalignment(dst)|misalignment(src) != 0 {
		copy(dst[:longestFast], src)
		dst, src = dst[longestFast:], src[longestFast:]
	}
	copy(dst, src)
}

// within reports whether length bytes at offset lie inside size bytes.
func within(offset, length uint64, size int) bool {
	return offset <= uint64(size) && length <= uint64(size)-offset
}

func (m *memory) checkAccess(access Access) error {
	if access.has(ZeroBased) && m.base != 0 {
		return fmt.Errorf("%v contradicts the base %#x", ZeroBased, m.base)
	}
	return access.checkBacked(m, access, m.base, 0)
}

func (m *memory) checkUnbound() error {
	if m.windows > 0 {
		return fmt.Errorf("%w by %d windows", ErrBusy, m.windows)
	}
	return nil
}

func (m *memory) noteWrite() {
	m.writes++
	m.wakeWaiters()
}

func (m *memory) wakeWaiters() {
	for _, changed := range m.waiting {
		changed <- struct{}{}
	}
	m.waiting = m.waiting[:0]
}

// watch returns the count of writes, and a channel to wait on unless that has
// passed seen or never will.
func (m *memory) watch(seen uint64) (count uint64, changed chan struct{}, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	switch {
	case m.writes > seen:
		return m.writes, nil, nil
	case m.gone:
		return m.writes, nil, errDeregistered
	case m.spare == nil:
		m.spare = make(chan struct{}, 1)
	}
	changed, m.spare = m.spare, nil
	m.waiting = append(m.waiting, changed)
	return m.writes, changed, nil
}

// unwatch takes back a channel from watch, whether or not it got its token.
func (m *memory) unwatch(changed chan struct{}) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.waiting = slices.DeleteFunc(m.waiting, func(c chan struct{}) bool { return c == changed })
	if len(changed) == 0 {
		m.spare = changed
	}
}
