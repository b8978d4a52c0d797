package qp

import (
	"sync"
	"sync/atomic"

	"github.com/goroce/roce/internal/path"
)

// A snapshot is what the getters of a queue pair read. Steps keep it up to date. No
// getter waits for a step, because the step may be waiting for the getter's caller.
type snapshot struct {
	state                          atomic.Uint32
	inFlight                       atomic.Int64
	progressAt                     atomic.Int64 // when a packet last got through
	progress                       seq          // how many had then; guarded by the step lock
	packetsReceived, bytesReceived atomic.Uint64
	starved                        atomic.Bool // see starvation.go
	failedEarly                    atomic.Bool // the state is ERR here, but not yet in the machine

	mu        sync.Mutex // guards what follows, and changes of state
	cause     error
	set       settings
	path      *path.Path // of an RC queue pair that has reached RTS
	failed    chan struct{}
	announced bool // failed is closed
}

func (s *snapshot) getState() State { return State(s.state.Load()) }

func (s *snapshot) setState(state State, cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.failedEarly.Load() {
		s.cause = cause
		s.state.Store(uint32(state))
	}
}

// failEarly fails the queue pair without waiting for a step. Getters show ERR at once,
// and the machine follows when its next step calls takeEarlyFailure.
func (s *snapshot) failEarly(cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.getState() != Err {
		s.cause = cause
		s.state.Store(uint32(Err))
		s.failedEarly.Store(true)
	}
}

// takeEarlyFailure returns the cause that failEarly was given, once.
func (s *snapshot) takeEarlyFailure() error {
	if !s.failedEarly.Load() {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.failedEarly.Store(false)
	return s.cause
}

// announceFailure closes the channel of [QP.Failed], and runs f before [QP.Err] can return.
func (s *snapshot) announceFailure(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.announced {
		s.announced = true
		close(s.failed)
	}
	f()
}

func (s *snapshot) reset(set settings) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.failedEarly.Store(false)
	s.starved.Store(false)
	s.set, s.path, s.failed, s.announced = set, nil, make(chan struct{}), false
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

func (s *snapshot) setPath(p *path.Path) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.path = p
}

func (s *snapshot) getPath() *path.Path {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.path
}

func (s *snapshot) setFlight(r *requester) {
	if s.inFlight.Load() != int64(r.inFlight) {
		s.inFlight.Store(int64(r.inFlight))
	}
	if n := r.unacked + r.echoed; s.progress != n {
		s.progress = n
		s.progressAt.Store(int64(r.now))
	}
}
