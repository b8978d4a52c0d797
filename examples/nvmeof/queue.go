package main

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
)

const (
	capsuleSize = commandSize + blockSize // a write of one block needs no READ
	workers     = 16                      // commands that a queue carries out at once

	connectTimeout = time.Minute
)

// A queue is an NVMe submission queue and its completion queue, carried by one RDMA queue pair. Commands
// arrive as SENDs, and wait in the RDMA completion queue (cq) until a worker is free.
type queue struct {
	target *target
	id     uint16 // 0 is the admin queue
	size   int

	qp       *qp.QP
	cq       *qp.CQ
	capsules [][capsuleSize]byte // a receive's ID is its index here
	consumed atomic.Uint64

	end      context.CancelCauseFunc
	watchdog *time.Timer // ends the queue if the host falls silent

	connecting sync.Mutex
	controller atomic.Pointer[controller] // set by Connect
}

// serve accepts req and carries out commands until the queue ends. It returns the reason for the end.
func (q *queue) serve(ctx context.Context, dev *transport.Device, req *transport.Request) (err error) {
	// A protection domain holds the memory that a queue pair's peer may access. This one stays empty, because
	// the host needs no access to our memory.
	pd := dev.NewPD()
	defer func() { err = errors.Join(err, pd.Destroy()) }()
	if q.cq, err = dev.NewCQ(q.size); err != nil {
		q.target.reject(req, rejectNoResources)
		return err
	}
	defer func() { err = errors.Join(err, q.cq.Destroy()) }()
	if q.qp, err = dev.NewQP(pd, qp.Config{RecvCQ: q.cq, RecvDepth: q.size, SendDepth: 2 * workers}); err != nil {
		q.target.reject(req, rejectNoResources)
		return err
	}
	defer func() { err = errors.Join(err, q.qp.Destroy()) }()

	conn, err := q.accept(ctx, req)
	if err != nil {
		return err
	}
	defer conn.Close()
	return q.run(ctx)
}

func (q *queue) accept(ctx context.Context, req *transport.Request) (*transport.QPConn, error) {
	if err := q.qp.Modify(qp.Init, qp.Attr{}); err != nil {
		return nil, err
	}
	q.capsules = make([][capsuleSize]byte, q.size)
	for i := range q.capsules {
		if err := q.postCapsule(uint64(i)); err != nil {
			return nil, err
		}
	}
	return req.AcceptQP(ctx, q.qp, transport.QPConnConfig{PrivateData: encode(queueReply{RecvSize: uint16(q.size)})})
}

func (q *queue) postCapsule(i uint64) error {
	_, err := q.qp.PostRecv(qp.RecvWR{ID: i, SGL: sgl(q.capsules[i][:])})
	return err
}

// run runs the workers until one fails. A disconnection completes all posted receives with an error, so the
// workers notice that too.
func (q *queue) run(ctx context.Context) error {
	ctx, q.end = context.WithCancelCause(ctx)
	q.watchdog = time.AfterFunc(connectTimeout, func() { q.end(errSilent) })
	defer q.watchdog.Stop()

	var group sync.WaitGroup
	for range workers {
		group.Go(func() { q.end(q.work(ctx)) })
	}
	group.Wait()
	if c := q.controller.Load(); c != nil {
		c.leave(q)
	}
	return context.Cause(ctx)
}

func (q *queue) work(ctx context.Context) error {
	r := &request{qp: q.qp}
	arrival := make([]qp.Completion, 1)
	for ctx.Err() == nil {
		if _, err := q.cq.Wait(ctx, arrival); err != nil {
			return err
		}
		if err := q.handle(ctx, r, arrival[0]); err != nil {
			return err
		}
	}
	return ctx.Err()
}

// handle takes one command from its arrival to its completion.
func (q *queue) handle(ctx context.Context, r *request, arrival qp.Completion) error {
	if arrival.Err != nil {
		return arrival.Err
	}
	if arrival.Op != qp.CompletedRecv || arrival.Len < commandSize {
		return fmt.Errorf("%v of %d bytes is not a command", arrival.Op, arrival.Len)
	}
	capsule := q.capsules[arrival.ID][:arrival.Len]
	r.command, _ = decode[command](capsule)
	r.inCapsule, r.reply, r.result = capsule[commandSize:], nil, 0
	q.consumed.Add(1)

	outcome := q.execute(ctx, r)
	// Post the buffer again before completing the command, because the host may send its next command as soon
	// as it sees the completion.
	if err := q.postCapsule(arrival.ID); err != nil {
		return err
	}
	var failure status
	switch {
	case errors.Is(outcome, errNoAnswer):
		return nil
	case outcome != nil && !errors.As(outcome, &failure):
		return outcome
	}
	head := uint16(q.consumed.Load() % uint64(q.size))
	return r.complete(ctx, completion{Result: r.result, Head: head, QueueID: q.id, ID: r.ID, Status: failure.field()})
}

func (q *queue) execute(ctx context.Context, r *request) error {
	c, fabrics, kind := q.controller.Load(), r.Opcode == opFabrics, uint8(r.NSID)
	if c != nil {
		defer c.heard() // deferred, since the command may change the keep-alive period
	}
	switch {
	case r.Flags != flagsSGL:
		return invalidField
	case fabrics && kind == fabricsConnect:
		return q.connect(ctx, r)
	case c == nil:
		return sequenceError
	case fabrics && kind == fabricsPropertyGet && q.id == 0:
		return c.getProperty(r)
	case fabrics && kind == fabricsPropertySet && q.id == 0:
		return c.setProperty(r)
	case fabrics:
		return invalidOpcode
	case !c.ready():
		return sequenceError
	case q.id == 0:
		return c.execute(r)
	default:
		return q.target.namespace.execute(ctx, r)
	}
}
