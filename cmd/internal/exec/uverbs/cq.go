//go:build linux && (amd64 || arm64)

package uverbs

import (
	"cmp"
	"encoding/binary"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"go.uber.org/zap"

	"github.com/goroce/roce/cmd/internal/exec/abi"
	"github.com/goroce/roce/cmd/internal/exec/child"
	"github.com/goroce/roce/qp"
)

// An arming says which completion makes a CQ send an event to its channel: none, the next urgent one, or the
// next of any kind. A completion is urgent if it failed, or if the sender marked its message as solicited.
type arming uint8

const (
	unarmed arming = iota
	armedSolicited
	armedAll
)

// A completionQueue is a CQ. The program polls its ring directly, without a system call.
type completionQueue struct {
	context *context
	tag     abi.Tag
	channel *eventPipe // or nil
	users   int

	eventsRead uint32 // from its channel, once it is destroyed

	// These tell whether the program streams. They count only as hints, so doorbells need no lock for them.
	rungAt         atomic.Int64 // when the last doorbell of one of its send queues ended
	polled, streak atomic.Uint32

	mu         sync.Mutex // guards what follows, and is taken within steps
	ring       *ring
	size       uint32 // as the program was told
	pushed     uint64
	isExtended bool
	armed      arming
	overflowed bool // the latest completion found no room
}

type createdCQ struct {
	abi.CQ
	Ring abi.Mapping
}

func (c *context) createCQ(caller child.Caller, in *abi.CreateCQ) (out createdCQ, err error) {
	cq := &completionQueue{context: c, tag: in.Tag}
	if in.Channel >= 0 {
		if cq.channel, _ = caller.File(int(in.Channel)).(*eventPipe); cq.channel == nil || cq.channel.recordLen != abi.Len[abi.Tag]() {
			return out, child.Refuse(syscall.EBADF, "descriptor %d is no completion channel", in.Channel)
		}
	}
	if err := cmp.Or(checkCount("comp_vector", in.Vector, 0, vectors-1), checkCount("cqe", in.Entries, 1, c.Engine.Limits.CQSize-1)); err != nil {
		return out, err
	}
	if err := c.cqs.take(1); err != nil {
		return out, err
	}
	if cq.ring, err = c.rings.newRing(c.withSpare(in.Entries, c.Engine.Limits.CQSize), abi.Len[abi.Completion]()); err != nil {
		c.cqs.giveBack(1)
		return out, err
	}
	cq.size = c.granted(in.Entries, cq.ring)
	return createdCQ{abi.CQ{Handle: c.add(cq), Entries: cq.size}, cq.ring.mapping()}, nil
}

type createdExtendedCQ struct {
	abi.CQ
	abi.Extension
	Ring abi.Mapping
}

func (c *context) createCQExtended(caller child.Caller, in *abi.ExtendedCreateCQ) (out createdExtendedCQ, _ error) {
	if in.Flags != 0 {
		return out, child.Refuse(syscall.EOPNOTSUPP, "the device has none of the CQ flags %#x", in.Flags)
	}
	cq, err := c.createCQ(caller, &in.CreateCQ)
	if err == nil {
		c.objects[cq.Handle].(*completionQueue).isExtended = true
	}
	return createdExtendedCQ{cq.CQ, abi.Extension{Length: uint32(abi.Len[abi.CQ]() + abi.Len[abi.Extension]())}, cq.Ring}, err
}

func (c *context) resizeCQ(_ child.Caller, in *abi.ResizeCQ) (out abi.ResizedCQ, _ error) {
	cq, err := find[*completionQueue](c, in.CQ)
	if err = cmp.Or(err, checkCount("cqe", in.Entries, 1, c.Engine.Limits.CQSize-1)); err != nil {
		return out, err
	}
	cq.mu.Lock()
	defer cq.mu.Unlock()
	unread := cq.ring.unread()
	if err := checkCount("cqe", in.Entries, int(unread), c.Engine.Limits.CQSize-1); err != nil {
		return out, err
	}
	resized, err := cq.ring.resized(c.withSpare(in.Entries, c.Engine.Limits.CQSize), cq.ring.own-unread, unread)
	if err != nil {
		return out, err
	}
	cq.ring, cq.size, resized.own = resized, c.granted(in.Entries, resized), unread
	return abi.ResizedCQ{Entries: cq.size, Ring: resized.mapping()}, nil
}

func (c *context) notifyCQ(_ child.Caller, in *abi.NotifyCQ) (out abi.None, _ error) {
	cq, err := find[*completionQueue](c, in.CQ)
	if err != nil {
		return out, err
	}
	cq.mu.Lock()
	defer cq.mu.Unlock()
	if cq.armed = max(cq.armed, armedSolicited); in.SolicitedOnly == 0 {
		cq.armed = armedAll
	}
	return out, nil
}

func (c *context) destroyCQ(_ child.Caller, in *abi.Object) (out abi.DestroyedCQ, _ error) {
	cq, err := remove[*completionQueue](c, in.Handle)
	if err != nil {
		return out, err
	}
	return abi.DestroyedCQ{CompEvents: cq.eventsRead, AsyncEvents: c.events.withdraw(cq.tag)}, nil
}

func (cq *completionQueue) destroy() error {
	if cq.users > 0 {
		return child.Refuse(syscall.EBUSY, "%d queues still report to the CQ", cq.users)
	}
	cq.eventsRead = cq.channel.withdraw(cq.tag) // the channel may outlive the context
	cq.ring.close()
	cq.context.cqs.giveBack(1)
	return nil
}

// push adds completions to the ring, and is called within a step. A completion that finds no room is lost, as
// on rxe. It returns how many the CQ has ever had.
func (cq *completionQueue) push(done []qp.Completion, urgent bool) (total uint64) {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	cq.pushed += uint64(len(done))
	for i := range done {
		entry := cq.context.describe(&done[i])
		if check := cq.context.Checker; check != nil && cq.ring.unread() >= cq.size {
			at := cq.context.place(postVerb(done[i].Op >= qp.CompletedRecv))
			at.QPN, at.ID = done[i].QPN, &done[i].ID
			check.Overfull(at, cq.size)
		}
		hadOverflowed := cq.overflowed
		if cq.overflowed = !cq.ring.produce(abi.Bytes(&entry)); cq.overflowed && !hadOverflowed {
			cq.context.log.Warn("a CQ has overflowed; poll it sooner or make it larger", zap.Uint32("cqe", cq.ring.capacity()))
			cq.context.raise(cq.tag, qp.EventCQError)
		}
	}
	if cq.armed == armedAll || cq.armed == armedSolicited && urgent {
		if cq.armed = unarmed; cq.channel != nil {
			cq.channel.put(abi.AsyncEvent{Tag: cq.tag})
		}
	}
	return cq.pushed
}

// isStreaming takes a doorbell, and reports whether the program has long been posting without waiting for anything.
// Its requests are then better left to another processor. The caller has the context's lock.
func (cq *completionQueue) isStreaming(now time.Duration) bool {
	const pause, enough = 20 * time.Microsecond, 8 // a peer's answer takes longer
	polled, streak := cq.ring.consumed(), min(cq.streak.Load()+1, 4*enough)
	if cq.polled.Swap(polled) != polled || now-time.Duration(cq.rungAt.Load()) > pause {
		streak /= 2
	}
	cq.streak.Store(streak)
	return streak > enough
}

// describe returns the entry for a completion.
func (d *Device) describe(c *qp.Completion) abi.Completion {
	entry := abi.Completion{
		ID: c.ID, Status: uint32(c.Status), Opcode: uint32(c.Op), Length: uint32(c.Len),
		QPN: c.QPN, SrcQP: c.SrcQP, Flags: uint32(c.Flags), Port: Port,
	}
	if binary.BigEndian.PutUint32(entry.Imm[:], c.Imm); c.Flags&qp.WithInvalidate != 0 {
		binary.NativeEndian.PutUint32(entry.Imm[:], c.Invalidated.Uint32())
	}
	// RoCE does not use InfiniBand's service level (SL), so hardware NICs report a datagram's IP version in
	// that field. The UCX library relies on this.
	const overIPv6, overIPv4 = 1, 2
	if c.Flags&qp.WithGRH != 0 {
		if entry.SL = overIPv6; d.Transport.Addr().Addr().Is4() {
			entry.SL = overIPv4
		}
	}
	return entry
}
