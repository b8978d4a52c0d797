package mr

import (
	"fmt"
	"slices"

	"github.com/goroce/roce/packet"
)

// memory is the engine's side of a Region. The engine locks it for each copy, of one batch of
// packets at most. So a change that is made under the lock takes effect at once, even for a transfer
// under way.
type memory struct {
	pd     *PD
	key    packet.RKey
	base   uint64
	size   int
	shared bool
	batch  bool
	slow   bool // it is the application's Store, which may take its time over each packet

	// The lock guards what follows, and is taken after a window's. Code that only reads the field
	// access, or waits for writes, takes just the lock's mutex, and so never waits for a callback.
	regionLock

	// These three are emptied on deregistration, so that a stale pointer to m keeps none of them
	// alive.
	buf     []byte
	store   Store
	persist func(offset, length int) error

	access  Access
	gone    bool
	windows int
	writes  uint64
	traffic Traffic
	waiting []chan struct{} // each gets one token from the next write
	spare   chan struct{}   // left from the last wait, so that the next need not allocate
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

// excludeWaiters keeps the application's goroutines from taking steps, if one could call its code.
func (m *memory) excludeWaiters() {
	if m.slow || m.persist != nil {
		m.pd.eng.Sched.ExcludeWaiters()
	}
}

func (m *memory) admitWaiters() {
	if m.slow || m.persist != nil {
		m.pd.eng.Sched.AdmitWaiters()
	}
}

func (m *memory) noteWrites(n int) {
	if m.writes += uint64(n); n > 0 {
		m.wakeWaiters()
	}
}

func (m *memory) wakeWaiters() {
	for _, changed := range m.waiting {
		changed <- struct{}{}
	}
	m.waiting = m.waiting[:0]
}

// watch returns the count of writes. It also returns a channel that the next write signals, unless
// the count is already above seen or the region is deregistered.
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
