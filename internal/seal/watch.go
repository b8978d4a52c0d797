package seal

import (
	"sync"
	"sync/atomic"
	"time"
)

// This file finds out that the peer no longer has a session. Such a peer cannot say so in any way
// that deserves belief, except through a new handshake. So when packets draw nothing, the end that
// has dialled pings, and then knocks for a successor. A peer that still has the session ignores that.

const (
	leastSilence = 30 * time.Millisecond

	// The pauses between pings double, so these last about as long as a handshake may.
	mostPings = 8
)

// A watch runs while a session's latest packet has had nothing in return.
type watch struct {
	unanswered, running atomic.Bool

	mu        sync.Mutex // guards what follows
	timer     *time.Timer
	heard     uint64 // how far the peer's packet numbers had come at the last look
	pings     int    // since they have last moved
	successor *handshake
}

func (w *watch) noteAnswer() {
	if w.unanswered.Load() {
		w.unanswered.Store(false)
	}
}

func (s *Session) silence() time.Duration { return max(leastSilence, 3*s.roundTrip) }

// expectAnswer follows each send.
func (s *Session) expectAnswer() {
	w := &s.watch
	if !w.unanswered.Load() {
		w.unanswered.Store(true)
	}
	if w.running.Load() || w.running.Swap(true) {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.heard, w.pings = s.in.expected.Load(), 0
	if w.timer == nil {
		w.timer = time.AfterFunc(s.silence(), s.look)
	} else {
		w.timer.Reset(s.silence())
	}
}

// look runs on the timer.
func (s *Session) look() {
	if s.isSilent() {
		s.ping()
	}
}

// isSilent plans the next look, and reports whether to ping.
func (s *Session) isSilent() bool {
	w := &s.watch
	w.mu.Lock()
	defer w.mu.Unlock()
	heard := s.in.expected.Load()
	silent := heard == w.heard
	if !silent {
		w.heard, w.pings = heard, 0
		w.cancelSuccessor()
	}
	if !w.unanswered.Load() || w.pings == mostPings || s.Err() != nil {
		w.running.Store(false)
		return false
	}
	w.timer.Reset(s.silence() << w.pings)
	if !silent {
		return false
	}
	if w.pings++; w.pings > 1 {
		w.successor = s.endpoint.succeed(s)
	}
	return true
}

func (w *watch) cancelSuccessor() {
	if w.successor != nil {
		w.successor.cancel()
		w.successor = nil
	}
}

func (w *watch) stop() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.timer != nil {
		w.timer.Stop()
	}
}
