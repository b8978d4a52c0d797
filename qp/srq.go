package qp

import (
	"cmp"
	"errors"
	"fmt"
	"net"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/mr"
)

// An SRQConfig sizes a shared receive queue.
type SRQConfig struct {
	_ struct{} // keyed literals only

	Depth  int // receives that it holds; default 128
	MaxSGE int // spans in one receive's SGL; default the device's limit
}

// An SRQ is a shared receive queue, from which several queue pairs take their receives. Its buffers
// are checked against its own protection domain. A failing queue pair flushes only a receive that
// it has begun to fill.
type SRQ struct {
	eng     *engine.Engine
	dma     *mr.DMA // shared by the queue pairs, which only scatter through it
	untrack func()
	queue   recvQueue
	users   int // guarded by queue.mu
}

// NewSRQ returns a shared receive queue. It is for package transport; programs call Device.NewSRQ.
func NewSRQ(eng *engine.Engine, emit func(Event), pd *mr.PD, cfg SRQConfig) (_ *SRQ, err error) {
	defer wrap(&err, "new SRQ")
	limits := eng.Limits
	depth := cmp.Or(cfg.Depth, min(defaultDepth, limits.QueueDepth))
	s := &SRQ{eng: eng}
	s.queue.maxSGE = cmp.Or(cfg.MaxSGE, limits.SGEs)
	s.queue.onLimit = func() { emit(Event{Type: EventSRQLimit, SRQ: s}) }
	if err := cmp.Or(checkRange("Depth", depth, 1, limits.QueueDepth), checkRange("MaxSGE", s.queue.maxSGE, 1, limits.SGEs)); err != nil {
		return nil, err
	}
	s.queue.ring = make([]recvWQE, depth)
	if s.dma, err = mr.NewDMA(eng, pd); err != nil {
		return nil, err
	}
	if s.untrack, err = eng.OnClose(func() { s.queue.refuse(engine.ErrClosed) }); err != nil {
		s.dma.Close()
		return nil, err
	}
	return s, nil
}

// PostRecv is like [QP.PostRecv].
func (s *SRQ) PostRecv(wrs ...RecvWR) (int, error) { return s.queue.post(wrs) }

// Arm asks for one [EventSRQLimit] when a receive is taken and fewer than limit are left. A limit
// of 0 cancels the request.
func (s *SRQ) Arm(limit int) error {
	if err := checkRange("limit", limit, 0, len(s.queue.ring)); err != nil {
		return fmt.Errorf("qp: arm SRQ: %w", err)
	}
	s.queue.mu.Lock()
	defer s.queue.mu.Unlock()
	s.queue.limit = limit
	return nil
}

// SRQInfo is a snapshot of a shared receive queue.
type SRQInfo struct {
	_ struct{} // keyed literals only

	SRQConfig
	Posted int // receives waiting to be taken
	Limit  int // as armed, or 0
}

// Query returns the queue's sizes and state.
func (s *SRQ) Query() SRQInfo {
	rq := &s.queue
	rq.mu.Lock()
	defer rq.mu.Unlock()
	return SRQInfo{SRQConfig: SRQConfig{Depth: len(rq.ring), MaxSGE: rq.maxSGE}, Posted: rq.held, Limit: rq.limit}
}

// Destroy discards the queue and its receives. It fails with [mr.ErrBusy] while
// a queue pair uses it.
func (s *SRQ) Destroy() error {
	rq := &s.queue
	rq.mu.Lock()
	defer rq.mu.Unlock()
	if s.users > 0 {
		return fmt.Errorf("qp: destroy SRQ: %w by %d QPs", mr.ErrBusy, s.users)
	}
	if s.dma != nil {
		s.dma.Close()
		s.untrack()
		clear(rq.ring)
		s.dma, rq.held, rq.refusal = nil, 0, fmt.Errorf("shared receive queue is destroyed: %w", net.ErrClosed)
	}
	return nil
}

func (s *SRQ) attach(eng *engine.Engine) error {
	if s.eng != eng {
		return errors.New("the SRQ is not this device's")
	}
	s.queue.mu.Lock()
	defer s.queue.mu.Unlock()
	if s.queue.refusal == nil {
		s.users++
	}
	return s.queue.refusal
}

func (s *SRQ) detach() {
	s.queue.mu.Lock()
	defer s.queue.mu.Unlock()
	s.users--
}
