package engine

import (
	"net/netip"
	"sync"
)

const (
	// maxWindow covers a few hundred microseconds at loopback speed; more only
	// pushes the data out of the processor's cache.
	maxWindow = 2 << 20
	minWindow = 4 * MaxMTU

	// turn is the least that a waiting queue pair is woken for.
	turn = 128 << 10
)

// windowFor returns how much may be in flight without overrunning a peer that
// is set up like this device. Linux doubles a socket's buffer to pay for its
// bookkeeping, which for lone datagrams is a little more than the data. An inbox
// may hold requests and READ responses at once, in buffers that are half full.
func windowFor(socketBuffer, inbox int) int {
	return max(minWindow, min(maxWindow, socketBuffer/8*7, inbox/4))
}

// A peer is the budget of bytes in flight that all queue pairs to one device
// share, since they also share its socket.
type peer struct {
	users int // guarded by Host.mu

	mu      sync.Mutex
	free    int
	waiting []*Share // first come, first served, from waiting[next]
	next    int
}

// A Share is one queue pair's part of a peer's budget. Its methods are called
// by that queue pair, one at a time.
type Share struct {
	port   *Port
	addr   netip.AddrPort
	peer   *peer
	active bool // holds or awaits something

	// Guarded by peer.mu.
	held    int // taken from the budget, granted included
	granted int // handed over while the queue pair slept
	need    int
	queued  bool
}

// Share returns an empty share of the budget for addr.
func (p *Port) Share(addr netip.AddrPort) *Share {
	h := p.Host
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.peers[addr] == nil {
		h.peers[addr] = &peer{free: h.Window}
	}
	h.peers[addr].users++
	return &Share{port: p, addr: addr, peer: h.peers[addr]}
}

// Close gives everything back.
func (s *Share) Close() {
	s.Request(0, 0)
	s.Settle(0)
	h := s.port.Host
	h.mu.Lock()
	defer h.mu.Unlock()
	if s.peer.users--; s.peer.users == 0 {
		delete(h.peers, s.addr)
	}
}

// Request returns how many bytes the queue pair may have in flight, given that
// it has inFlight and would like want. If that is too few, the port is woken
// when its turn comes. Settle must follow.
func (s *Share) Request(inFlight, want int) int {
	if !s.active && want == 0 {
		return 0
	}
	s.active = true
	p := s.peer
	p.mu.Lock()
	defer p.mu.Unlock()
	s.need = 0
	s.keep(inFlight)
	s.granted = 0

	short := want - s.held
	s.need = max(0, min(short, turn, s.port.Host.Window/2))
	switch {
	case s.need == 0:
	case p.next == len(p.waiting) && p.free >= s.need:
		extra := min(short, p.free)
		s.held, p.free, s.need = s.held+extra, p.free-extra, 0
	case !s.queued:
		s.queued, p.waiting = true, append(p.waiting, s)
	}
	return s.held
}

// Settle gives back what the queue pair did not use.
func (s *Share) Settle(inFlight int) {
	if !s.active {
		return
	}
	s.peer.mu.Lock()
	defer s.peer.mu.Unlock()
	if s.held-s.granted > inFlight {
		// It waits for a response, or for its next step. If it kept its place, it
		// would be woken again and again with the bytes that it is giving back.
		s.need = 0
	}
	s.keep(inFlight)
	s.active = s.held > 0 || s.queued
}

// TimedOut lets every queue pair that is waiting send one packet, beyond the budget.
// The peer may be dead, and their own time-outs run only once they have sent.
func (s *Share) TimedOut() {
	p := s.peer
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, waiter := range p.waiting[p.next:] {
		if waiter.need > 0 {
			waiter.grant(1)
		}
	}
}

func (s *Share) grant(n int) {
	s.peer.free -= n
	s.held, s.granted, s.need = s.held+n, s.granted+n, 0
	s.port.Wake()
}

func (s *Share) keep(inFlight int) {
	s.peer.free += s.held - inFlight - s.granted
	s.held = inFlight + s.granted
	s.peer.serve()
}

// serve hands free bytes to the queue pairs that wait for them.
func (p *peer) serve() {
	for ; p.next < len(p.waiting); p.next++ {
		s := p.waiting[p.next]
		if s.need > 0 {
			if s.need > p.free {
				break
			}
			s.grant(s.need)
		}
		s.queued, p.waiting[p.next] = false, nil
	}
	if p.next > len(p.waiting)/2 {
		n := copy(p.waiting, p.waiting[p.next:])
		clear(p.waiting[n:])
		p.waiting, p.next = p.waiting[:n], 0
	}
}
