package qp

import (
	"cmp"
	"errors"
	"fmt"
	"math"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/sched"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp/internal/protocol"
)

// A full queue is routine, so its errors are made once.
var (
	errSendQueueFull = fmt.Errorf("qp: post send: %w", ErrQueueFull)
	errRecvQueueFull = fmt.Errorf("qp: post receive: %w", ErrQueueFull)
)

func postError(kind string, index int, err error) error {
	if errors.Is(err, ErrQueueFull) {
		return err
	}
	return &engine.PostError{Queue: kind, Index: index, Err: err}
}

// PostSend queues requests in order, without waiting for room or for the peer, and returns how many
// it took. If it did not take them all, the error is about the first that it refused, and matches
// [ErrQueueFull] if there was no room. A request's slot in the queue is free again by the time its
// completion can be seen.
//
// A short request with none ahead of it may be sent within the call. PostSend waits for a region,
// or calls an [mr.Store], only to copy the data of an Inline request.
//
// Posting is refused before RTS. In ERR and SQE it succeeds, and the requests are flushed.
func (q *QP) PostSend(wrs ...SendWR) (int, error) {
	n, err := q.postSend(wrs, nil, (*sched.Task).Posted)
	if !needsReadInline(err) {
		return n, err
	}
	inline, unreadable := q.readInline(wrs)
	n, err = q.postSend(wrs[:len(inline)], inline, (*sched.Task).Posted)
	return n, cmp.Or(err, unreadable)
}

func (q *QP) postSend(wrs []SendWR, inline inlineData, posted func(t *sched.Task, bytes int, alone bool)) (int, error) {
	sq := &q.sq
	sq.mu.Lock()
	n, err := q.fill(wrs, inline)
	if needsReadInline(err) {
		sq.discard(n)
		n = 0
	}
	bytes, alone := sq.publish(n)
	sq.mu.Unlock()
	if n > 0 {
		posted(q.task, bytes, alone)
	}
	return n, err
}

// fill copies requests into the slots after the tail, without publishing them.
func (q *QP) fill(wrs []SendWR, inline inlineData) (int, error) {
	sq := &q.sq
	tail, free := sq.tail.Load(), sq.free()
	for i := range wrs {
		err := sq.refusal
		switch {
		case err != nil:
		case i == free:
			err = errSendQueueFull
		default:
			err = q.prepare(sq.ring.claim(tail+uint64(i)), &wrs[i], inline.at(i))
		}
		if err != nil {
			return i, postError("send", i, err)
		}
	}
	return len(wrs), nil
}

// prepare checks wr, and copies it into w.
func (q *QP) prepare(w *sendWQE, wr *SendWR, readAhead []byte) error {
	info := &opcodes[wr.Op]
	if info.kind == 0 || q.cfg.Type > info.weakest {
		return fmt.Errorf("%v is not an operation of %v", wr.Op, q.cfg.Type)
	}
	length, err := q.lengthOf(wr)
	if err != nil {
		return err
	}
	w.id, w.op, w.signaled = wr.ID, wr.Op, wr.Flags&Signaled != 0 || q.cfg.SignalAll
	w.Kind, w.Opcode, w.Fence, w.Solicited = info.kind, info.opcode, wr.Flags&Fence != 0, wr.Flags&Solicited != 0
	w.Addr, w.Key, w.Length, w.Imm = wr.Remote.Addr, wr.Remote.Key, length, wr.Imm
	if err := q.prepareOperands(w, wr); err != nil {
		return err
	}
	if wr.Flags&Inline != 0 {
		return q.prepareInline(w, wr, readAhead)
	}
	w.scattered = len(wr.SGL) > 1
	w.sgl.set(wr.SGL)
	return nil
}

func (q *QP) lengthOf(wr *SendWR) (uint32, error) {
	n, err := measure(wr.SGL, q.cfg.MaxSGE)
	switch {
	case err != nil:
		return 0, err
	case wr.Op == Flush && wr.Selectivity == packet.SelectRegion:
		return 0, nil
	case wr.Op == Flush:
		n = int64(min(wr.Remote.Length, math.MaxInt64))
	}
	if n > longestMessage {
		return 0, fmt.Errorf("the message is longer than the limit of %d bytes", int64(longestMessage))
	}
	// An atomic with a buffer of the wrong size fails in its completion.
	if need := uint64(n); opcodes[wr.Op].remote && need > wr.Remote.Length && (!wr.Op.isAtomic() || need == wordSize) {
		return 0, fmt.Errorf("%v of %d bytes does not fit the remote buffer of %d", wr.Op, n, wr.Remote.Length)
	}
	return uint32(n), nil
}

func (q *QP) prepareOperands(w *sendWQE, wr *SendWR) error {
	switch wr.Op {
	case CompareSwap:
		w.SwapAdd, w.Compare = wr.Swap, wr.Compare
	case FetchAdd:
		w.SwapAdd = wr.Add
	case SendInvalidate, LocalInvalidate:
		w.Imm = wr.Invalidate.Uint32()
	case Flush:
		w.Placement, w.Selectivity = cmp.Or(wr.Placement, packet.PlacementGlobal), wr.Selectivity
		if !protocol.ValidFlush(w.Placement, w.Selectivity) {
			return fmt.Errorf("no FLUSH has placement %d and selectivity %d", wr.Placement, wr.Selectivity)
		}
	case BindWindow:
		if wr.Bind == nil || wr.Bind.Window == nil {
			return errors.New("BIND_MW needs Bind, with a window")
		}
		w.needRare().bind = *wr.Bind
	}
	if q.cfg.Type == UD {
		if wr.To == nil || wr.To.eng != q.eng {
			return errors.New("a UD send needs To, an address handle of this device")
		}
		w.needRare().to = *wr.To
	}
	return nil
}

// PostRecv queues receives as [QP.PostSend] queues sends. It is refused in RESET
// and on a queue pair that has an SRQ. In ERR the receives are flushed.
func (q *QP) PostRecv(wrs ...RecvWR) (int, error) {
	if q.cfg.SRQ != nil {
		return 0, errors.New("qp: post receive: this QP takes its receives from an SRQ")
	}
	n, err := q.rq.post(wrs)
	if q.State() == Err {
		q.task.Wake(0)
	}
	return n, err
}
