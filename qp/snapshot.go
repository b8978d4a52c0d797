package qp

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/goroce/roce/internal/chans"
	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/qp/internal/protocol"
)

// A snapshot is the state of a queue pair, and what else its getters read. Steps keep it up to date.
// No getter waits for a step, because the step may be waiting for the getter's caller.
type snapshot struct {
	state                          atomic.Uint32
	inFlight                       atomic.Int64
	progressAt                     atomic.Int64 // when a packet last got through
	progress                       uint64       // how many had then; guarded by the step lock
	packetsReceived, bytesReceived atomic.Uint64
	notReady                       atomic.Int64              // for how long the peer has had no receive
	path                           atomic.Pointer[path.Path] // of an RC queue pair that has reached RTS

	mu     sync.Mutex // guards what follows, and changes of state
	cause  error      // of ERR or SQE
	set    settings
	failed chan struct{}
}

func (s *snapshot) getState() State { return State(s.state.Load()) }

// setState does nothing in ERR, which only a reset ends. Any goroutine may move to ERR; the next step
// then flushes the requests.
func (s *snapshot) setState(state State, cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.getState() != Err {
		s.cause = cause
		s.state.Store(uint32(state))
	}
}

// announceFailure closes the channel of [QP.Failed], and runs f before [QP.Err] can return.
func (s *snapshot) announceFailure(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !chans.IsReady(s.failed) {
		close(s.failed)
	}
	f()
}

func (s *snapshot) reset() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.state.Store(uint32(Reset))
	s.notReady.Store(0)
	s.path.Store(nil)
	s.cause, s.failed = nil, make(chan struct{})
}

func (s *snapshot) settings() settings {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.set
}

func (s *snapshot) setSettings(set settings) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.set = set
}

func (s *snapshot) setFlight(r *protocol.Requester, now time.Duration) {
	if s.inFlight.Load() != int64(r.InFlight()) {
		s.inFlight.Store(int64(r.InFlight()))
	}
	if n := r.Progress(); s.progress != n {
		s.progress = n
		s.progressAt.Store(int64(now))
	}
}
