package main

import (
	"context"
	"fmt"
	"log/slog"
	"sync"

	"github.com/goroce/roce/transport"
)

const (
	maxNQN       = 223 // bytes
	maxQueueSize = 128 // commands
	maxIOQueues  = 16  // of one controller
	maxQueues    = 128 // of all controllers together
)

// A target is an NVMe subsystem with one namespace. Each host that attaches gets
// a controller, and each of its queues is an RDMA connection.
type target struct {
	nqn       string
	namespace *namespace
	log       *slog.Logger

	mu          sync.Mutex
	controllers map[uint16]*controller
	lastID      uint16
}

func newTarget(nqn string, d disk, size int64, log *slog.Logger) (*target, error) {
	switch {
	case len(nqn) > maxNQN:
		return nil, fmt.Errorf("the NQN has %d bytes, and at most %d are allowed", len(nqn), maxNQN)
	case size < blockSize:
		return nil, fmt.Errorf("the file has %d bytes, less than one block of %d", size, blockSize)
	}
	ns := &namespace{disk: d, blocks: uint64(size / blockSize), log: log}
	return &target{nqn: nqn, namespace: ns, log: log, controllers: map[uint16]*controller{}}, nil
}

// serve runs a queue for each connection request, until ctx ends or ln fails.
// When it returns, all queues have ended.
func (t *target) serve(ctx context.Context, dev *transport.Device, ln *transport.Listener) error {
	var queues sync.WaitGroup
	defer queues.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	places := make(chan struct{}, maxQueues)
	for {
		req, err := ln.Request(ctx)
		if ctx.Err() != nil {
			return nil
		} else if err != nil {
			return err
		}
		q, reason := t.newQueue(req.Info())
		if q == nil {
			t.reject(req, reason)
			continue
		}
		select {
		case places <- struct{}{}:
			queues.Go(func() {
				err := q.serve(ctx, dev, req)
				t.log.Info("queue ended", "peer", req.Info().Remote, "queue", q.id, "why", err)
				<-places
			})
		default:
			t.reject(req, rejectNoResources)
		}
	}
}

// newQueue returns the queue that req asks for, or else why there is none.
func (t *target) newQueue(req transport.ConnInfo) (*queue, rejectReason) {
	want, ok := decode[queueRequest](req.PrivateData)
	switch {
	case !ok:
		return nil, rejectLength
	case want.Format != 0:
		return nil, rejectFormat
	case want.QueueID > maxIOQueues:
		return nil, rejectQueueID
	case want.SendSize == 0 || want.SendSize >= maxQueueSize:
		return nil, rejectSendSize
	case req.InitiatorDepth == 0: // the host allows no READs, so we could not fetch its data
		return nil, rejectReadDepth
	}
	return &queue{target: t, id: want.QueueID, size: int(want.SendSize) + 1}, 0
}

func (t *target) reject(req *transport.Request, reason rejectReason) {
	err := req.Reject(encode(queueReject{Reason: reason}))
	t.log.Warn("queue rejected", "peer", req.Info().Remote, "reason", reason, "err", err)
}

// add registers c under a free ID. IDs are given out in rotation, so that a freed one is not reused at once.
func (t *target) add(c *controller) {
	const maxID = 0xffef
	t.mu.Lock()
	defer t.mu.Unlock()
	for c.id == 0 || t.controllers[c.id] != nil {
		t.lastID = t.lastID%maxID + 1
		c.id = t.lastID
	}
	t.controllers[c.id] = c
}

func (t *target) find(id uint16) *controller {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.controllers[id]
}

func (t *target) forget(c *controller) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.controllers, c.id)
}
