package seal

import (
	"sync"
	"sync/atomic"
	"time"
)

// This file detects that the peer has lost a session, as after a restart. Such a peer has no keys, so only a
// new handshake can prove the loss. When packets get no answer, the end that has dialled first pings, and
// then knocks to start a successor: a handshake that would replace the session. A peer that still has the
// session ignores that knock.

const (
	leastSilence = 30 * time.Millisecond

	// mostPings limits the pings. The pauses between them double, so together they last about handshakeTime.
	mostPings = 8
)

// A watch runs a timer for as long as a session has received nothing since its latest send.
type watch struct {
	unanswered, running atomic.Bool

	mu        sync.Mutex // guards what follows
	timer     *time.Timer
	heard     uint64 // how far the peer's packet numbers had come at the last look
	pings     int    // pings sent since heard last changed
	successor *handshake
}

func (w *watch) noteAnswer() {
	if w.unanswered.Load() {
		w.unanswered.Store(false)
	}
}

func (s *Session) silence() time.Duration { return max(leastSilence, 3*s.roundTrip) }

// expectAnswer starts the watch unless it is running. The end that has dialled calls it after each send.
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

// look runs when the watch's timer fires, and pings a silent peer.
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
