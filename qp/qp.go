package qp

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
)

var errDestroyed = fmt.Errorf("queue pair is destroyed: %w", net.ErrClosed)

// A QP is a queue pair. It has a goroutine of its own until [QP.Destroy], or
// until its device closes.
type QP struct {
	host *engine.Host
	port *engine.Port
	cfg  Config
	dma  *mr.DMA
	emit func(Event)
	sq   sendQueue
	rq   *recvQueue

	stopped chan struct{} // closed when the goroutine has ended

	// mu is held for each step, by the goroutine or whoever stands in for it. Calls
	// that must take effect before they return borrow the machine between steps.
	mu        sync.Mutex
	m         machine
	ended     error // why the goroutine is to stop
	destroyed bool
	failed    chan struct{}
	published bool // there were results in this step
	announced bool // failed is closed
	inbox     []*link.Batch
	timer     *time.Timer
	timerAt   time.Duration
	ack       ackHold
}

// New is for package transport. Programs call Device.NewQP.
func New(host *engine.Host, emit func(Event), pd *mr.PD, cfg Config) (*QP, error) {
	q, err := build(host, emit, pd, cfg)
	if err != nil {
		return nil, fmt.Errorf("qp: new QP: %w", err)
	}
	go q.run()
	return q, nil
}

// build makes a queue pair without its goroutine.
func build(host *engine.Host, emit func(Event), pd *mr.PD, cfg Config) (*QP, error) {
	cfg, err := cfg.withDefaults(host.Limits)
	if err != nil {
		return nil, err
	}
	q := &QP{host: host, cfg: cfg, emit: emit, stopped: make(chan struct{}), failed: make(chan struct{})}
	q.mu.Lock() // the host and the CQs may call as soon as they know of q
	defer q.mu.Unlock()
	if q.dma, err = mr.NewDMA(host, pd); err != nil {
		return nil, err
	}
	recvDMA := q.dma
	if srq := cfg.SRQ; srq == nil {
		q.rq = &recvQueue{maxSGE: cfg.MaxSGE, ring: make([]recvWQE, cfg.RecvDepth)}
	} else if err = srq.attach(host); err == nil {
		q.rq, recvDMA = &srq.queue, srq.dma
	}
	if err == nil {
		q.port, err = host.OpenPort(cfg.QPN, (*owner)(q))
	}
	if err == nil {
		err = errors.Join(cfg.SendCQ.attach(q), cfg.RecvCQ.attach(q))
	}
	if err != nil {
		q.ended = err
		close(q.stopped)
		q.release()
		return nil, err
	}
	q.cfg.QPN = q.port.QPN
	q.sq.init(cfg.SendDepth)
	q.m = machine{typ: cfg.Type, port: q.port, dma: q.dma, recvDMA: recvDMA, sq: &q.sq, rq: q.rq}
	q.m.out.Host = host
	q.m.reset()
	q.admit()
	return q, nil
}

// release lets go of whatever build took.
func (q *QP) release() {
	q.cfg.SendCQ.detach(q)
	q.cfg.RecvCQ.detach(q)
	if q.cfg.SRQ != nil && q.rq != nil {
		q.cfg.SRQ.detach()
	}
	if q.port != nil {
		q.port.Close()
	}
	q.dma.Close()
}

// Destroy sends any acknowledgement that is owed, and ends the queue pair. Its
// outstanding requests vanish without completions, except that [QP.Do] returns
// an error. Once Destroy returns, the engine is done with all their memory. It
// leaves the queue pair's groups and unbinds its type 2 windows. A second call
// does nothing.
func (q *QP) Destroy() error {
	q.stop(errDestroyed, true)
	q.mu.Lock()
	defer q.mu.Unlock()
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
		q.admit()
		q.m.req.posted = q.sq.tail.Load()
		q.m.end(cause, discard)
	}
	q.unlock()
	<-q.stopped
}

// An Endpoint is what a peer must know to connect to a queue pair. Send it over
// any other channel; it marshals to JSON.
type Endpoint struct {
	_ struct{} // keyed literals only

	Addr netip.AddrPort `json:"addr"` // a port of 0 means 4791
	QPN  packet.QPN     `json:"qpn"`
	PSN  packet.PSN     `json:"psn"` // the first that its owner will send
	MTU  int            `json:"mtu"` // the largest path MTU that its owner can use; 0 if unknown
}

// Endpoint returns this end of the connection. On a device that serves every
// address, Addr is a wildcard until the queue pair is connected: replace its IP
// address and the MTU with those from Device.Route. A reset draws a new PSN.
func (q *QP) Endpoint() Endpoint {
	q.mu.Lock()
	defer q.mu.Unlock()
	s := &q.m.set
	if s.route.Src.IsValid() {
		return Endpoint{Addr: s.route.Src, QPN: q.port.QPN, PSN: s.sendPSN, MTU: s.mtu}
	}
	addr, mtu := q.host.Wire.Addr()
	return Endpoint{Addr: addr, QPN: q.port.QPN, PSN: s.sendPSN, MTU: mtu}
}

// QPN returns the queue pair's number.
func (q *QP) QPN() packet.QPN { return q.port.QPN }

// State returns the queue pair's state.
func (q *QP) State() State { return q.m.state.get() }

// Failed returns a channel that is closed when the queue pair enters ERR or
// ends. After a reset there is a new one.
func (q *QP) Failed() <-chan struct{} {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.failed
}

// Err returns why the queue pair is in ERR or SQE, or nil if it is not. Destroying
// it, or closing its device, leaves it in ERR.
func (q *QP) Err() error {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.m.cause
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
	q.fail(cause)
}

// owner is a QP as its host sees it.
type owner QP

func (o *owner) Step() (link.Outcome, bool) { return (*QP)(o).standIn((*QP).step) }

func (o *owner) Stop() { (*QP)(o).stop(engine.ErrClosed, false) }

func (o *owner) Sending() bool { return o.sq.head.Load() != o.sq.tail.Load() }

func (o *owner) AddressGone(addr netip.Addr) {
	q := (*QP)(o)
	q.lock()
	defer q.unlock()
	if q.ended == nil && q.m.set.source.WithZone("") == addr.WithZone("") {
		q.m.failWith(EventQPFatal, fmt.Errorf("the source address %v is gone from this host", addr))
	}
}

// Refuse is called on the peer's goroutine, which must not wait for this one.
func (o *owner) Refuse(status uint8) {
	go func() {
		q := (*QP)(o)
		q.lock()
		defer q.unlock()
		if q.ended == nil {
			q.m.failWith(eventFor(Status(status)), failure(Status(status), "injected: refused the peer's request"))
		}
	}()
}
