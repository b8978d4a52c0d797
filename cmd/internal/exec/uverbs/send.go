//go:build linux && (amd64 || arm64)

package uverbs

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"

	"github.com/goroce/roce/cmd/internal/exec/abi"
	"github.com/goroce/roce/cmd/internal/exec/child"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp"
)

// A doorbell is the body of POST_SEND. The provider first puts the requests in the ring, so the command
// itself carries none.
type doorbell struct {
	_  abi.Address
	QP abi.Handle
}

func (c *context) postSend(caller child.Caller, in *doorbell) (out abi.None, _ error) {
	q, err := find[*queuePair](c, in.QP)
	if err != nil {
		return out, err
	}
	if state := q.State(); state < qp.RTS {
		q.dropSends() // the program is told that they failed, so a later doorbell must not find them
		return out, child.Invalid("the queue pair is in %v, and sends need RTS", state)
	}
	if err := q.failOnCue(caller.Thread()); err != nil {
		return out, err
	}
	if q.late != nil {
		q.holdSends(caller.Thread())
		return out, nil
	}
	if err = q.addSends(); q.sendCQ.isStreaming(c.Engine.Clock.Now()) {
		q.Wake()
	} else {
		c.Loop.Do(q.Ring)
	}
	q.sendCQ.rungAt.Store(int64(c.Engine.Clock.Now()))
	return out, err
}

// addSends hands the ring's new entries to the engine. The caller has the context's lock.
func (q *queuePair) addSends() error {
	q.sendMu.Lock()
	defer q.sendMu.Unlock()
	for range q.postedAfter(q.taken) {
		if err := q.addSend(); err != nil {
			return err
		}
	}
	return nil
}

// postedAfter returns how many entries there are from an index on. Only a program that overwrites its own index can
// seem to post more than there is room for.
func (q *queuePair) postedAfter(index uint32) uint32 {
	return min(q.sends.postedAfter(index), q.sends.capacity()-(index-q.retired.Load()))
}

func (q *queuePair) addSend() error {
	var to qp.AddressHandle
	wr, refusal := q.translate(q.sends.slot(q.taken), &to)
	if err := q.Add(&wr, refusal); err != nil {
		return err
	}
	q.taken++
	if q.context.counters.posted.Add(1); wr.Op == qp.Send || wr.Op == qp.SendImm || wr.Op == qp.SendInvalidate {
		q.context.counters.sends.Add(1)
	}
	return nil
}

// failOnCue returns the error of a post that is planned to fail, and then removes its requests, which the provider has
// put in the ring before it rang. Nothing tells whose they are if several threads post, so those calls do not count.
func (q *queuePair) failOnCue(poster child.Thread) error {
	q.sendMu.Lock()
	defer q.sendMu.Unlock()
	q.manyPost, q.poster = q.manyPost || q.poster != nil && q.poster != poster, poster
	next := q.taken
	if q.late != nil {
		next = q.late.seen
	}
	if q.manyPost || q.postedAfter(next) == 0 {
		return nil
	}
	err := q.context.Calls.Count("ibv_post_send", q.context.Name)
	if err != nil {
		q.sends.cutAt(next)
	}
	return err
}

// dropSends empties the ring of a queue pair that has not reached RTS. Such a one has no sends outstanding,
// so no step touches the ring.
func (q *queuePair) dropSends() {
	q.sendMu.Lock()
	defer q.sendMu.Unlock()
	q.sends.consume(q.sends.postedAfter(q.sends.own))
	q.taken = q.sends.own
	if q.retired.Store(q.taken); q.late != nil {
		q.late.seen = q.taken
		q.late.Reset()
	}
}

// Retire implements [qp.Rings].
func (q *queuePair) Retire(n int) {
	q.retired.Add(uint32(n)) // first, so that a post into the freed slots finds room
	if q.sends.consume(uint32(n)); q.late != nil {
		q.late.Retire(n)
	}
}

// translate converts the send entry in a slot to a work request. If the entry is invalid, refusal says why,
// and wr has enough to report the failure in a completion. For a datagram, translate stores the destination
// in *to, and wr points to it.
func (q *queuePair) translate(slot []byte, to *qp.AddressHandle) (wr qp.SendWR, refusal error) {
	entry, _ := abi.Read[abi.SendEntry](slot)
	const known = qp.Fence | qp.Signaled | qp.Solicited | qp.Inline
	wr = qp.SendWR{ID: entry.ID, Op: qp.Opcode(min(entry.Opcode, math.MaxUint8)), Flags: qp.SendFlags(entry.Flags) & known}
	wr.Imm, wr.Invalidate = binary.BigEndian.Uint32(entry.Imm[:]), packet.RKeyFromUint32(binary.NativeEndian.Uint32(entry.Imm[:]))
	return wr, errors.Join(q.translateData(&wr, &entry, slot[abi.Len[abi.SendEntry]():]), q.translateOperands(&wr, &entry, to))
}

func (q *queuePair) translateData(wr *qp.SendWR, entry *abi.SendEntry, data []byte) error {
	switch wr.Op {
	case qp.BindWindow, qp.LocalInvalidate, qp.Flush: // the slot may still have an earlier request's data
		wr.Flags &^= qp.Inline
		return nil
	default:
	}
	// ibv_wr_set_inline_data and ibv_wr_atomic_write set no flag, and leave only a length without SGEs.
	if entry.SGEs == 0 && entry.Length > 0 {
		wr.Flags |= qp.Inline
	}
	switch inline := wr.Flags&qp.Inline != 0; {
	case inline && entry.Length > uint32(len(data)):
		return fmt.Errorf("%d bytes inline do not fit the queue's entries", entry.Length)
	case inline:
		q.sendSGL = append(q.sendSGL[:0], mr.Bytes(data[:entry.Length]))
	case entry.SGEs > q.shown.SendSGE:
		return fmt.Errorf("%d SGEs are more than max_send_sge, which is %d", entry.SGEs, q.shown.SendSGE)
	default:
		q.sendSGL = q.domain.spans(q.sendSGL[:0], data, entry.SGEs)
	}
	wr.SGL = q.sendSGL
	return nil
}

func (q *queuePair) translateOperands(wr *qp.SendWR, entry *abi.SendEntry, to *qp.AddressHandle) error {
	operands := entry.Operands[:]

	// Unlike an mr.Remote, a send entry does not say how long the peer's buffer is.
	remote := func(addr uint64, key uint32) mr.Remote {
		return mr.Remote{Addr: addr, Key: packet.RKeyFromUint32(key), Length: math.MaxUint64}
	}
	switch {
	case q.typ == qp.UD:
		o, _ := abi.Read[abi.Datagram](operands)
		ah, ok := q.context.objects[o.AH].(*addressHandle)
		if !ok || ah.domain != q.domain {
			return errors.New("the address handle is destroyed, or of another protection domain")
		}
		*to, wr.To = q.Address(ah.route, o.QPN&packet.MulticastQPN, o.QKey), to
	case wr.Op == qp.CompareSwap || wr.Op == qp.FetchAdd:
		o, _ := abi.Read[abi.Atomic](operands)
		wr.Remote, wr.Compare, wr.Add, wr.Swap = remote(o.Addr, o.RKey), o.CompareOrAdd, o.CompareOrAdd, o.Swap
	case wr.Op == qp.Flush:
		o, _ := abi.Read[abi.Flush](operands)
		wr.Remote, wr.Placement, wr.Selectivity = remote(o.Addr, o.RKey), o.Placement, o.Selectivity
		wr.Remote.Length = uint64(entry.Length)
	case wr.Op == qp.BindWindow:
		o, _ := abi.Read[abi.Bind](operands)
		keys := q.domain.keys
		wr.Bind = &mr.Binding{
			Window: keys.Window(packet.RKeyFromUint32(o.WindowKey)), Access: mr.Access(o.Access), Tag: uint8(o.NewKey),
			Span: keys.Span(packet.RKeyFromUint32(o.RegionKey), o.Addr, int(min(o.Length, math.MaxInt))),
		}
	default:
		o, _ := abi.Read[abi.RDMA](operands)
		wr.Remote = remote(o.Addr, o.RKey)
	}
	return nil
}
