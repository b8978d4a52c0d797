package perftest

import "sync"

// A lockedBuffer is a buffer that several queue pairs may fill at the same time. As in the stock tools, all of a
// lane's receives name the same bytes. In a shared receive queue any queue pair can take them, and without
// the lock two of those copies would be a data race.
type lockedBuffer struct {
	mu  sync.Mutex
	buf []byte
}

func (b *lockedBuffer) ReadAt(p []byte, offset int64) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return copy(p, b.buf[offset:]), nil
}

func (b *lockedBuffer) WriteAt(p []byte, offset int64) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return copy(b.buf[offset:], p), nil
}
