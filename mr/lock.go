package mr

import "sync"

// A regionLock orders all access to one region. For a plain copy it is just a mutex.
//
// The application's code (Region.Do, a Store, a Persist hook) can hold a region for
// any length of time, so the region is lent to it and the mutex is released. That
// lets a poster see that it would have to wait, and lets getters in. It also keeps
// virtual time going, which testing/synctest stops while anybody waits for a mutex.
type regionLock struct {
	mu   sync.Mutex
	lent bool

	// Those who find the region lent draw tickets. Otherwise a long transfer would
	// take it again for each packet, ahead of a Deregister that is waiting.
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

// tryLock is lock, unless that would wait for the application's code.
func (l *regionLock) tryLock() bool {
	l.mu.Lock()
	if l.isFree() {
		return true
	}
	l.mu.Unlock()
	return false
}

func (l *regionLock) isFree() bool { return !l.lent && l.served == l.drawn }

// lend keeps a locked region locked until reclaim, but without its mutex.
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
