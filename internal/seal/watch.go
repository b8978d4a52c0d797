package seal

import (
	"sync/atomic"
	"time"
)

// This file detects that the peer has lost a session, as after a restart. Such a peer has no keys, so only a
// new handshake can prove the loss. When packets get no answer, the end that has dialled first pings, and
// then also begins a handshake that would replace the session. A peer that still has the session ignores that.

const (
	leastSilence = 30 * time.Millisecond

	// mostPings limits the pings. The pauses between them double, so together they last about handshakeTime.
	mostPings = 8
)

// A watch runs a timer for as long as a session has received nothing since its latest send.
type watch struct {
	unanswered atomic.Bool
	running    atomic.Bool // whoever has set it owns what follows, and passes that on to the timer

	timer *time.Timer
	heard uint64 // how far the peer's packet numbers had come at the last check
	pings int    // sent since heard last changed
}

func (s *Session) silence() time.Duration { return max(leastSilence, 3*s.roundTrip) }

// expectAnswer starts the watch unless it is running. The end that has dialled calls it after each send.
func (s *Session) expectAnswer() {
	w := &s.watch
	if set(&w.unanswered, true); !w.running.Load() && !w.running.Swap(true) {
		w.heard, w.pings = s.in.expected.Load(), 0
		w.timer.Reset(s.silence())
	}
}

func (s *Session) checkSilence() {
	w, pause := &s.watch, s.silence()
	switch heard := s.in.expected.Load(); {
	case !w.unanswered.Load() || s.Err() != nil || heard == w.heard && w.pings == mostPings:
		w.running.Store(false)
		return
	case heard != w.heard:
		w.heard, w.pings = heard, 0
	default:
		if w.pings > 0 {
			s.tunnel.replace(s)
		}
		s.ping()
		pause <<= w.pings
		w.pings++
	}
	w.timer.Reset(pause)
}
