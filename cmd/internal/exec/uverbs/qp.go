//go:build linux && (amd64 || arm64)

package uverbs

import (
	"cmp"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"go.uber.org/zap"

	"github.com/goroce/roce/cmd/internal/exec/abi"
	"github.com/goroce/roce/cmd/internal/exec/child"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
)

// flushInterval is how often a queue pair in ERR looks for newly posted receives, which it must flush.
// Receives have no doorbell.
const flushInterval = 10 * time.Millisecond

// A queuePair joins a queue pair of the engine to the program's rings. It implements [qp.Rings].
type queuePair struct {
	qp.RingQP
	context        *context
	domain         *domain
	tag            abi.Tag
	typ            qp.Type
	sendCQ, recvCQ *completionQueue
	recvs          *recvQueue
	shared         bool          // recvs belongs to an SRQ
	shown          abi.QueriedQP // the attributes as the program gave them
	groups         map[netip.Addr]struct{}
	destroyed      bool
	flushing       atomic.Bool // the timer for late receives is set

	// sendMu serialises doorbells. Steps advance sends.own without it, so doorbells read retired, an atomic
	// copy of that index.
	sendMu   sync.Mutex
	sends    *ring
	taken    uint32 // the index after the last entry that the engine has
	retired  atomic.Uint32
	sendSGL  []mr.Span
	poster   child.Thread // the latest
	manyPost bool
	late     *lateQueue // nil without a checker

	recvSGL []mr.Span // used only within steps
}

type createdQP struct {
	abi.QP
	abi.QPRings
}

type createdExtendedQP struct {
	abi.QP
	abi.Extension
	abi.QPRings
}

func (c *context) createQPExtended(caller child.Caller, in *abi.ExtendedCreateQP) (out createdExtendedQP, _ error) {
	if in.Mask != 0 || in.Flags != 0 {
		return out, child.Refuse(syscall.EOPNOTSUPP, "the device has none of the QP flags %#x, and no indirection tables", in.Flags)
	}
	q, err := c.createQP(caller, &in.CreateQP)
	return createdExtendedQP{q.QP, abi.Extension{Length: uint32(abi.Len[abi.QP]() + abi.Len[abi.Extension]())}, q.QPRings}, err
}

func (c *context) createQP(_ child.Caller, in *abi.CreateQP) (out createdQP, err error) {
	q := &queuePair{context: c, tag: in.Tag, typ: qp.Type(in.Type), shared: in.HasSRQ != 0, groups: make(map[netip.Addr]struct{})}
	if err := cmp.Or(q.checkType(), c.checkCapacity(in.Capacity, q.shared)); err != nil {
		return out, err
	}
	cfg := qp.Config{Type: q.typ, SignalAll: in.SignalAll != 0}
	if err := q.findQueues(in, &cfg); err != nil {
		return out, err
	}
	if err := c.qps.take(1); err != nil {
		return out, err
	}
	if err = q.makeRings(in.Capacity); err == nil {
		cfg.SendDepth = max(int(q.sends.capacity()), 1)
		q.RingQP, err = qp.NewRingQP(c.Engine, q.relay, q.domain.pd, cfg, q)
	}
	if err != nil {
		q.freeRings()
		return out, err
	}
	if c.Checker != nil {
		q.late = &lateQueue{SendQueue: c.Checker.NewSendQueue(q.place("", nil), q.shown.SendWR, q.sendCQ.taken)}
	}
	c.counters.qps.Add(1)
	q.shown.SignalAll = in.SignalAll
	q.domain.users++
	q.sendCQ.users++
	q.recvCQ.users++
	out = createdQP{abi.QP{Handle: c.add(q), QPN: q.QPN(), Capacity: q.shown.Capacity}, abi.QPRings{Send: q.sends.mapping()}}
	if !q.shared {
		out.Recv = q.recvs.ring.mapping()
	}
	return out, nil
}

func (q *queuePair) checkType() error {
	if q.typ < qp.RC || q.typ > qp.UD {
		return child.Refuse(syscall.EOPNOTSUPP, "the device has RC, UC and UD queue pairs, but not type %d", uint8(q.typ))
	}
	return nil
}

func (c *context) checkCapacity(want abi.Capacity, shared bool) error {
	if shared {
		want.RecvWR, want.RecvSGE = 0, 0
	}
	wrs, sges := c.Engine.Limits.QueueDepth-1, c.Engine.Limits.SGEs
	return cmp.Or(
		checkCount("max_send_wr", want.SendWR, 0, wrs), checkCount("max_send_sge", want.SendSGE, 0, sges),
		checkCount("max_recv_wr", want.RecvWR, 0, wrs), checkCount("max_recv_sge", want.RecvSGE, 0, sges),
		checkCount("max_inline_data", want.Inline, 0, maxInline))
}

func (q *queuePair) findQueues(in *abi.CreateQP, cfg *qp.Config) (err error) {
	c := q.context
	if q.domain, err = find[*domain](c, in.PD); err != nil {
		return err
	}
	if q.sendCQ, err = find[*completionQueue](c, in.SendCQ); err != nil {
		return err
	}
	if q.recvCQ, err = find[*completionQueue](c, in.RecvCQ); err != nil || !q.shared {
		return err
	}
	s, err := find[*sharedQueue](c, in.SRQ)
	if err == nil {
		q.recvs, cfg.SRQ = s.recvQueue, s.srq
	}
	return err
}

// makeRings makes the queue pair's rings, and rounds their sizes up as rxe does. In a send entry, inline data
// (payload copied into the entry) uses the same space as the SGEs.
func (q *queuePair) makeRings(want abi.Capacity) (err error) {
	sgeLen := uint32(abi.Len[abi.SGE]())
	room := max(want.SendSGE*sgeLen, want.Inline)
	if q.sends, err = q.context.rings.newRing(q.context.withSpare(want.SendWR, q.context.Engine.Limits.QueueDepth), abi.Len[abi.SendEntry]()+int(room)); err != nil {
		return err
	}
	q.shown.Capacity = abi.Capacity{SendWR: q.context.granted(want.SendWR, q.sends), SendSGE: room / sgeLen, Inline: room}
	if q.shared {
		return nil
	}
	if q.recvs, err = q.context.newRecvQueue(q.domain, want.RecvWR, want.RecvSGE); err == nil {
		q.shown.RecvWR, q.shown.RecvSGE = q.recvs.ring.capacity(), want.RecvSGE
	}
	return err
}

func (q *queuePair) freeRings() {
	if q.sends.close(); !q.shared && q.recvs != nil {
		q.recvs.ring.close()
	}
	q.context.qps.giveBack(1)
}

func (c *context) destroyQP(_ child.Caller, in *abi.Object) (out abi.Destroyed, _ error) {
	q, err := find[*queuePair](c, in.Handle)
	if err == nil && len(q.groups) > 0 {
		err = child.Refuse(syscall.EBUSY, "the queue pair is still attached to %d groups", len(q.groups))
	}
	if err == nil {
		c.checkReceives(q, "ibv_destroy_qp", nil)
		_, err = remove[*queuePair](c, in.Handle)
	}
	if err != nil {
		return out, err
	}
	return abi.Destroyed{Events: c.events.withdraw(q.tag)}, nil
}

func (q *queuePair) destroy() error {
	err, stats := q.Destroy(), q.Stats()
	if q.destroyed = true; q.late != nil {
		q.deliverHeld(false)
	}
	q.context.counters.pastPackets.Add(stats.PacketsSent + stats.PacketsReceived)
	q.freeRings()
	q.context.attachments.giveBack(len(q.groups))
	q.domain.users--
	q.sendCQ.users--
	q.recvCQ.users--
	return err
}

func (q *queuePair) relay(e qp.Event) {
	if e.Err != nil {
		q.context.log.Warn("a queue pair has failed", zap.Stringer("qp", e.QP.QPN()), zap.Stringer("event", e.Type), zap.String("why", e.Err.Error()))
	}
	if check := q.context.Checker; check != nil {
		check.Failed(q.place("a request of the peer", nil), e.Err)
		q.deliverHeld(false) // which must not come after the news that the queue is drained
	}
	q.context.raise(q.tag, e.Type)
}

// TakeRecv implements [qp.Rings].
func (q *queuePair) TakeRecv() (qp.RecvWR, bool) {
	wr, ok := q.recvs.take(q.recvSGL[:0])
	if ok {
		q.recvSGL = wr.SGL
	} else if !q.shared && q.State() == qp.Err && !q.flushing.Swap(true) {
		time.AfterFunc(flushInterval, q.flushLateReceives)
	}
	return wr, ok
}

// flushLateReceives runs on a timer for as long as the queue pair is in ERR.
func (q *queuePair) flushLateReceives() {
	c := q.context
	c.mu.RLock()
	defer c.mu.RUnlock()
	switch {
	case q.destroyed:
	case q.State() == qp.Err && q.recvs.posted() == 0:
		time.AfterFunc(flushInterval, q.flushLateReceives)
	default:
		q.flushing.Store(false)
		q.Ring()
	}
}

// Complete implements [qp.Rings].
func (q *queuePair) Complete(done []qp.Completion, receives, urgent bool) {
	if q.context.counters.count(done); urgent {
		q.explain(done, receives)
	}
	switch {
	case receives:
		q.recvCQ.push(done, urgent)
	case q.late != nil:
		q.holdCompletions(done, urgent)
	default:
		q.sendCQ.push(done, urgent)
	}
}

// explain logs each failure. Requests that are flushed together share a line.
func (q *queuePair) explain(done []qp.Completion, receives bool) {
	for i, c := range done {
		if c.Err == nil {
			continue
		}
		fields := []zap.Field{zap.Stringer("qp", c.QPN), zap.Uint64("wr_id", c.ID), zap.Stringer("op", c.Op), zap.String("why", c.Err.Error())}
		if c.Status == qp.Flushed {
			q.context.log.Info("work requests are flushed", append(fields, zap.Int("count", len(done)-i))...)
			return
		}
		q.context.log.Warn("a work request has failed", fields...)
		if check := q.context.Checker; check != nil {
			check.Failed(q.place(postVerb(receives), &c.ID), c.Err)
		}
	}
}

func (c *context) attach(_ child.Caller, in *abi.Membership) (out abi.None, _ error) {
	q, err := find[*queuePair](c, in.QP)
	if err != nil {
		return out, err
	}
	group := in.Group.Addr()
	if _, attached := q.groups[group]; attached {
		return out, nil
	}
	if err := c.attachments.take(1); err != nil {
		return out, err
	}
	if err := q.Attach(group); err != nil {
		c.attachments.giveBack(1)
		return out, err
	}
	q.groups[group] = struct{}{}
	return out, nil
}

func (c *context) detach(_ child.Caller, in *abi.Membership) (out abi.None, _ error) {
	q, err := find[*queuePair](c, in.QP)
	if err != nil {
		return out, err
	}
	group := in.Group.Addr()
	if _, attached := q.groups[group]; attached {
		delete(q.groups, group)
		c.attachments.giveBack(1)
	}
	return out, q.Detach(group)
}
