//go:build linux && (amd64 || arm64)

package uverbs

import (
	"cmp"
	"sync"
	"syscall"

	"github.com/goroce/roce/cmd/internal/exec/abi"
	"github.com/goroce/roce/cmd/internal/exec/child"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
)

// A recvQueue is a ring of receives, which are buffers for incoming messages. The program posts them without
// a doorbell, so we look at the ring when a message arrives.
type recvQueue struct {
	domain *domain
	sges   uint32 // the most SGEs that an entry may have

	mu      sync.Mutex // guards what follows, and is taken within steps
	ring    *ring
	limit   uint32 // onLimit is called once when an SRQ has fewer receives than this
	onLimit func()
}

func (c *context) newRecvQueue(d *domain, entries, sges uint32) (*recvQueue, error) {
	r, err := c.rings.newRing(int(entries), abi.Len[abi.RecvEntry]()+int(sges)*abi.Len[abi.SGE]())
	return &recvQueue{domain: d, sges: sges, ring: r}, err
}

// take removes the oldest receive, and appends the receive's memory ranges to list.
func (rq *recvQueue) take(list []mr.Span) (_ qp.RecvWR, ok bool) {
	rq.mu.Lock()
	defer rq.mu.Unlock()
	posted := rq.ring.postedAfter(rq.ring.own)
	if posted == 0 {
		return qp.RecvWR{}, false
	}
	slot := rq.ring.slot(rq.ring.own)
	entry, _ := abi.Read[abi.RecvEntry](slot)
	list = rq.domain.spans(list, slot[abi.Len[abi.RecvEntry]():], min(entry.SGEs, rq.sges))
	if rq.ring.consume(1); posted-1 < rq.limit {
		rq.limit = 0
		rq.onLimit()
	}
	return qp.RecvWR{ID: entry.ID, SGL: list}, true
}

func (rq *recvQueue) posted() uint32 {
	rq.mu.Lock()
	defer rq.mu.Unlock()
	return rq.ring.postedAfter(rq.ring.own)
}

func (rq *recvQueue) empty() {
	rq.mu.Lock()
	defer rq.mu.Unlock()
	rq.ring.consume(rq.ring.postedAfter(rq.ring.own))
}

// A sharedQueue is an SRQ. Its receives are in the ring. The engine's SRQ in srq stays empty, and only ties
// queue pairs to the SRQ's protection domain.
type sharedQueue struct {
	*recvQueue
	tag abi.Tag
	srq *qp.SRQ
}

func (c *context) createSRQExtended(caller child.Caller, in *abi.CreateXSRQ) (abi.SRQ, error) {
	if in.Type != 0 {
		return abi.SRQ{}, child.Refuse(syscall.EOPNOTSUPP, "the device has only basic SRQs")
	}
	return c.createSRQ(caller, &abi.CreateSRQ{Tag: in.Tag, PD: in.PD, SRQAttr: in.SRQAttr})
}

func (c *context) createSRQ(_ child.Caller, in *abi.CreateSRQ) (out abi.SRQ, _ error) {
	d, err := find[*domain](c, in.PD)
	limits := c.Engine.Limits
	if err = cmp.Or(err, checkCount("max_wr", in.MaxWR, 1, limits.QueueDepth-1), checkCount("max_sge", in.MaxSGE, 0, limits.SGEs)); err != nil {
		return out, err
	}
	if err := c.srqs.take(1); err != nil {
		return out, err
	}
	s := &sharedQueue{tag: in.Tag}
	if s.recvQueue, err = c.newRecvQueue(d, in.MaxWR, max(in.MaxSGE, 1)); err == nil {
		s.srq, err = c.Transport.NewSRQ(d.pd, qp.SRQConfig{Depth: 1})
	}
	if err != nil {
		s.ring.close()
		c.srqs.giveBack(1)
		return out, err
	}
	s.onLimit = func() { c.raise(s.tag, qp.EventSRQLimit) }
	d.users++
	handle := c.add(s)
	return abi.SRQ{Handle: handle, Number: handle, MaxWR: s.ring.capacity(), MaxSGE: s.sges, Ring: s.ring.mapping()}, nil
}

func (c *context) modifySRQ(caller child.Caller, in *abi.ModifySRQ) (out abi.None, _ error) {
	s, err := find[*sharedQueue](c, in.SRQ)
	if err != nil {
		return out, err
	}
	var mapping abi.Mapping
	if mapping, err = s.modify(in); err != nil || in.Mask&abi.SRQMaxWR == 0 {
		return out, err
	}
	return out, caller.Write(abi.Bytes(&mapping), in.Ring)
}

func (s *sharedQueue) modify(in *abi.ModifySRQ) (abi.Mapping, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	limit, entries := s.limit, s.ring.capacity()
	if in.Mask&abi.SRQLimit != 0 {
		limit = in.Limit
	}
	if in.Mask&abi.SRQMaxWR != 0 {
		entries = in.MaxWR
	}
	err := cmp.Or(checkCount("max_wr", entries, 1, s.domain.Engine.Limits.QueueDepth-1), checkCount("srq_limit", limit, 0, int(entries)))
	if err != nil {
		return abi.Mapping{}, err
	}
	if in.Mask&abi.SRQMaxWR != 0 {
		resized, err := s.ring.resized(int(entries), s.ring.own, s.ring.postedAfter(s.ring.own))
		if err != nil {
			return abi.Mapping{}, err
		}
		s.ring = resized
	}
	s.limit = limit
	return s.ring.mapping(), nil
}

func (c *context) querySRQ(_ child.Caller, in *abi.Object) (out abi.SRQAttr, _ error) {
	s, err := find[*sharedQueue](c, in.Handle)
	if err != nil {
		return out, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return abi.SRQAttr{MaxWR: s.ring.capacity(), MaxSGE: s.sges, Limit: s.limit}, nil
}

func (c *context) destroySRQ(_ child.Caller, in *abi.Object) (out abi.Destroyed, _ error) {
	c.checkReceives(c.objects[in.Handle], "ibv_destroy_srq", nil)
	s, err := remove[*sharedQueue](c, in.Handle)
	if err != nil {
		return out, err
	}
	return abi.Destroyed{Events: c.events.withdraw(s.tag)}, nil
}

func (s *sharedQueue) destroy() error {
	if err := s.srq.Destroy(); err != nil {
		return err
	}
	s.ring.close()
	s.domain.users--
	s.domain.srqs.giveBack(1)
	return nil
}
