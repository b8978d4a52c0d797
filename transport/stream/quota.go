package stream

import (
	"net/netip"
	"sync"
)

// A quota counts each peer's streams against [ListenConfig.PerPeer]. It is safe for concurrent use.
type quota struct {
	most int // 0 for no limit

	mu   sync.Mutex
	held map[netip.Addr]int
}

// take counts one more stream for the peer, and returns a function that undoes that, and that may
// be called more than once. It returns nil if the peer is at its limit.
func (q *quota) take(peer netip.Addr) (giveBack func()) {
	if q.most == 0 {
		return func() {}
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.held[peer] >= q.most {
		return nil
	}
	q.held[peer]++
	return sync.OnceFunc(func() {
		q.mu.Lock()
		defer q.mu.Unlock()
		if q.held[peer]--; q.held[peer] == 0 {
			delete(q.held, peer)
		}
	})
}
