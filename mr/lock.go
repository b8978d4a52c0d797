package mr

import "sync"

// A regionLock orders all access to one region. For a plain copy it is just a mutex.
//
// The application's code (Region.Do, a Store, a Persist hook) can hold a region for any length of
// time. While that code runs, the region is marked as lent and the mutex is released. A goroutine
// that posts a request can then see that it would have to wait, and getters such as Region.Access
// need not wait. Releasing the mutex also keeps virtual time going, which testing/synctest stops
// while any goroutine waits for a mutex.
type regionLock struct {
	mu   sync.Mutex
	lent bool

	// Goroutines that find the region lent draw tickets, and are served in order. Otherwise a long
	// transfer would take the region again for each packet, ahead of a Deregister that is waiting.
	drawn, served uint64
	changed       sync.Cond
}

func (l *regionLock) lock() {
	l.mu.Lock()
	if l.isFree() {
		return
	}
	if l.changed.L == nil {
		l.changed.L = &l.mu
	}
	ticket := l.drawn
	l.drawn++
	for l.lent || l.served != ticket {
		l.changed.Wait()
	}
	l.served++
	l.changed.Broadcast()
}

func (l *regionLock) unlock() { l.mu.Unlock() }

// tryLock is like lock, but returns false if it would have to wait for the application's code.
func (l *regionLock) tryLock() bool {
	l.mu.Lock()
	if l.isFree() {
		return true
	}
	l.mu.Unlock()
	return false
}

func (l *regionLock) isFree() bool { return !l.lent && l.served == l.drawn }

// lend releases the mutex of a locked region, but keeps others out of the region until reclaim.
func (l *regionLock) lend() {
	l.lent = true
	l.mu.Unlock()
}

func (l *regionLock) reclaim() {
	l.mu.Lock()
	l.lent = false
	if l.served != l.drawn {
		l.changed.Broadcast()
	}
}
