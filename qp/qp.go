package qp

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/internal/peer"
	"github.com/goroce/roce/internal/sched"
	"github.com/goroce/roce/internal/verbs"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp/internal/protocol"
)

var errDestroyed = fmt.Errorf("queue pair is destroyed: %w", net.ErrClosed)

// A QP is a queue pair. It has a goroutine of its own until [QP.Destroy], or until its device
// closes.
//
// Its getters (QPN, State, Err, Failed, Endpoint, Query and Stats) never wait for the engine, so
// code that the engine calls, such as an [mr.Store], may use them. Such code may also post
// requests.
type QP struct {
	handle

	eng     *engine.Engine
	slot    *engine.Slot
	task    *sched.Task
	cfg     Config
	dma     *mr.DMA
	recvDMA *mr.DMA // the SRQ's, or else the same
	emit    func(Event)
	rings   Rings // nil unless it is a RingQP, which has no CQs

	// These are shared with the application's goroutines, and have their own locks.
	sq    sendQueue
	rq    *recvQueue
	shown snapshot

	member    atomic.Pointer[peer.Member]  // see peer.go
	nextTerms atomic.Pointer[engine.Terms] // for Connect
	detached  chan struct{}                // closed by Detach

	// The task's step lock guards the rest. It is held by whoever runs a step, and between steps by
	// calls that must take effect before they return (lock.go).
	set     settings
	m       protocol.Machine
	flow    *path.Flow
	inbox   []*link.Batch // taken from the slot, and not yet handled
	results results
	batches batches
	awaited map[engine.Condition]chan struct{} // nil while nobody waits; see connection.go
	lifetime

	// These hold within one step.
	now      time.Duration
	arrival  *link.Batch   // the one in hand, or nil
	waiting  verbs.Waiting // whether it may wait for the application's code
	declined bool          // it would have had to
	grh      []byte        // scratch for the header area of a UD receive

	ended     error // why there are no more steps
	destroyed bool
}

// lifetime is what a reset clears.
type lifetime struct {
	recv      recvWQE // the receive that is being filled, if recvTaken
	recvTaken bool

	draining bool  // EventSQDrained is owed
	flushed  bool  // the entry to ERR has been dealt with
	cutOff   error // why an operation of the peer was not finished, if the queue pair was winding down
	nextCNP  time.Duration

	heard        bool          // an acceptable packet has come from the peer
	stranger     link.Envelope // of the latest packet with the wrong addresses
	earlierICRCs uint64        // how many were bad before
}

type handle = engine.Hidden[engine.Owner]

// New returns a queue pair in RESET. It is for package transport; programs call Device.NewQP.
func New(eng *engine.Engine, emit func(Event), pd *mr.PD, cfg Config) (*QP, error) {
	q, err := NewRingQP(eng, emit, pd, cfg, nil)
	return q.QP, err
}

// build makes a queue pair without its goroutine.
func build(eng *engine.Engine, emit func(Event), pd *mr.PD, cfg Config, rings Rings) (*QP, error) {
	cfg, err := cfg.withDefaults(eng.Limits)
	if err != nil {
		return nil, err
	}
	if cfg.SendCQ == nil && rings == nil {
		return nil, errors.New("it needs a CQ")
	}
	q := &QP{eng: eng, cfg: cfg, emit: emit, rings: rings, detached: make(chan struct{})}
	*engine.Reveal(&q.handle) = (*owner)(q)
	if q.dma, err = mr.NewDMA(eng, pd); err != nil {
		return nil, err
	}
	q.task = eng.Sched.NewTask((*stepper)(q))
	defer q.task.Unlock() // the engine may call as soon as q has a slot
	q.flow = eng.Peers.NewFlow(q.task)
	q.sq.init(cfg.SendDepth)
	if err = q.attachQueues(); err == nil {
		q.slot, err = eng.OpenSlot(cfg.QPN, (*owner)(q), q.task)
	}
	if err != nil {
		q.release()
		return nil, err
	}
	q.cfg.QPN = q.slot.QPN
	q.reset()
	q.admit(Reset)
	return q, nil
}

// attachQueues ties q to its CQs and its receive queue.
func (q *QP) attachQueues() error {
	if srq := q.cfg.SRQ; srq != nil {
		if err := srq.attach(q.eng); err != nil {
			return err
		}
		q.rq, q.recvDMA = &srq.queue, srq.dma
	} else {
		q.rq, q.recvDMA = &recvQueue{maxSGE: q.cfg.MaxSGE}, q.dma
	}
	if q.rings != nil {
		return nil
	}
	if q.cfg.SRQ == nil {
		q.rq.ring = make([]recvWQE, q.cfg.RecvDepth)
	}
	return errors.Join(q.cfg.SendCQ.attach(q), q.cfg.RecvCQ.attach(q))
}

// release lets go of whatever build took.
func (q *QP) release() {
	if q.rings == nil {
		q.cfg.SendCQ.detach(q)
		q.cfg.RecvCQ.detach(q)
	}
	if q.cfg.SRQ != nil && q.rq != nil {
		q.cfg.SRQ.detach()
	}
	if q.slot != nil {
		q.slot.Close()
	}
	q.dma.Close()
}

// Destroy sends any acknowledgement that is owed, and ends the queue pair. Its outstanding requests
// vanish without completions, except that [QP.Do] returns an error. Once Destroy returns, the
// engine is done with all their memory. The queue pair leaves its multicast groups, and its type 2
// memory windows are unbound. A second call does nothing.
func (q *QP) Destroy() error {
	q.stop(errDestroyed, true)
	q.task.Lock()
	defer q.task.Unlock()
	if !q.destroyed {
		q.destroyed = true
		q.release()
		q.sq.ring = nil // an unread event may keep q itself alive
	}
	return nil
}

// stop ends the goroutine, and the outstanding requests with or without
// completions.
func (q *QP) stop(cause error, discard bool) {
	q.lock()
	if q.ended == nil {
		q.ended = cause
		q.admit(Err) // from here on nothing is posted
		q.endRequests(cause, discard)
		q.task.End()
	}
	q.unlock()
	<-q.task.Stopped()
}

// endRequests fails the queue pair, sends its last ACK, and lets go of its requests, its
// packets and its path.
func (q *QP) endRequests(cause error, discard bool) {
	q.results.discard = discard
	q.fail(cause)
	q.conclude()
	q.results.discard = false
	q.dma.UnbindAll()
	q.member.Store(nil) // which it has left in conclude
	q.flow.Close()
	q.inbox = q.slot.Free(q.slot.Take(q.inbox))
}

// An Endpoint is what a peer must know to connect to a queue pair. Send it over
// any other channel; it marshals to JSON.
type Endpoint struct {
	_ struct{} // keyed literals only

	Addr netip.AddrPort `json:"addr"` // a port of 0 means 4791
	QPN  packet.QPN     `json:"qpn"`
	PSN  packet.PSN     `json:"psn"` // the first packet sequence number that its owner will send
	MTU  int            `json:"mtu"` // the largest path MTU that its owner can use; 0 if unknown
}

// Endpoint returns this end of the connection. On a device that serves every address, Addr is a
// wildcard until the queue pair is connected: replace its IP address and the MTU with those from
// Device.Route. A reset chooses a new PSN.
func (q *QP) Endpoint() Endpoint {
	s := q.shown.settings()
	if s.route.Src.IsValid() {
		return Endpoint{Addr: s.route.Src, QPN: q.slot.QPN, PSN: s.SendPSN, MTU: s.MTU}
	}
	addr, mtu := q.eng.Sockets.Addr()
	return Endpoint{Addr: addr, QPN: q.slot.QPN, PSN: s.SendPSN, MTU: mtu}
}

// QPN returns the queue pair's number.
func (q *QP) QPN() packet.QPN { return q.slot.QPN }

// State returns the queue pair's state.
func (q *QP) State() State { return q.shown.getState() }

// Failed returns a channel that is closed when the queue pair enters ERR or ends. After a reset,
// Failed returns a new channel.
func (q *QP) Failed() <-chan struct{} {
	q.shown.mu.Lock()
	defer q.shown.mu.Unlock()
	return q.shown.failed
}

// Err returns why the queue pair is in ERR or SQE, or nil if it is not. Destroying
// it, or closing its device, leaves it in ERR.
func (q *QP) Err() error {
	q.shown.mu.Lock()
	defer q.shown.mu.Unlock()
	return q.shown.cause
}

// Fail moves the queue pair to ERR, as [QP.Modify] does but from any state, with
// cause as the reason that [QP.Err] and the flushed requests give. If the queue
// pair has failed already, it keeps its first reason.
func (q *QP) Fail(cause error) {
	if cause == nil {
		cause = errFailedOnRequest
	}
	q.lock()
	defer q.unlock()
	if q.ended == nil {
		q.failOnRequest(cause)
	}
}
