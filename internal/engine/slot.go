package engine

import (
	"fmt"
	"net/netip"
	"sync"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/peer"
	"github.com/goroce/roce/internal/sched"
	"github.com/goroce/roce/packet"
)

const (
	// One inbox may hold this part of a device's receive memory, while that is at most half full.
	// From there on it may hold a smaller part of what is free.
	inboxShares, reserveShares = 8, 32

	minReceiveMemory = inboxShares * 256 << 10

	batchOverhead = 256 // a Batch beside its buffer

	// Linux keeps the QP numbers below this for itself, and tools read them as unset.
	firstRandomQPN = 16
)

// An Owner is the queue pair behind a Slot.
type Owner interface {
	Stop() // the device is closing; returns when the goroutine has ended
	AddressGone(addr netip.Addr)
	// Refuse makes the queue pair fail as if it had refused a request that its peer then
	// completed with status, a qp.Status. It does not wait.
	Refuse(status uint8)

	Connection

	peer.QP
	// Member returns the queue pair's place at its peer, or nil if it has no peer. It does not wait.
	Member() *peer.Member
}

// Hidden is a field of a public type that the library's other packages can reach, and programs
// cannot. The type embeds it under an unexported name, and so has no method that is only for them.
type Hidden[T any] struct{ value T }

func (h *Hidden[T]) reveal() *T { return &h.value }

// Reveal returns the field that a type has hidden.
func Reveal[T any](from interface{ reveal() *T }) *T { return from.reveal() }

// ValueOf returns what is hidden in h. Unlike Reveal, it does not make the value around h escape to the heap.
func ValueOf[T any](h Hidden[T]) T { return h.value }

// OwnerOf returns the engine's view of a *qp.QP.
func OwnerOf(q interface{ reveal() *Owner }) Owner { return *q.reveal() }

// A Slot is one queue pair's place in an Engine: its number, inbox and counters.
type Slot struct {
	Engine *Engine
	QPN    packet.QPN

	// WasConnection says that a handshake has connected the queue pair. The step lock guards it.
	WasConnection bool

	owner Owner
	task  *sched.Task
	tally tally

	mu     sync.Mutex // guards what follows
	closed bool
	inbox  []*link.Batch
	queued int // bytes in the inbox, or taken and not yet freed
}

// OpenSlot gives owner the number qpn, or a random one if that is 0. As soon as the
// slot exists the engine may call owner, and have task run for packets that arrive.
func (e *Engine) OpenSlot(qpn packet.QPN, owner Owner, task *sched.Task) (*Slot, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	switch {
	case e.closed:
		return nil, ErrClosed
	case e.slotCount >= e.Limits.QPs:
		return nil, fmt.Errorf("%w: the device allows %d QPs", ErrLimit, e.Limits.QPs)
	case qpn == packet.ManagementQPN || qpn >= packet.MulticastQPN:
		return nil, fmt.Errorf("QP number %v is reserved or over 24 bits", qpn)
	case e.slots.get(qpn) != nil:
		return nil, fmt.Errorf("QP number %v is taken", qpn)
	}
	for qpn == 0 || e.slots.get(qpn) != nil {
		qpn = firstRandomQPN + packet.QPN(e.Random()%uint64(packet.MulticastQPN-firstRandomQPN))
	}
	s := &Slot{Engine: e, QPN: qpn, owner: owner, task: task}
	e.slots.put(qpn, s)
	e.slotCount++
	return s, nil
}

// Close gives back the number, the groups and the inbox. It is called once,
// when nothing is taken from the inbox any more.
func (s *Slot) Close() {
	s.leaveAll()
	s.Engine.mu.Lock()
	if s.WasConnection {
		s.Engine.departed.add(s.QPN, s.Engine.Clock.Now())
	}
	s.Engine.slots.remove(s.QPN)
	s.Engine.slotCount--
	s.Engine.mu.Unlock()

	s.mu.Lock()
	s.closed = true
	s.mu.Unlock()
	s.Free(s.Take(nil))
}

// CountJoined counts n packets as received, which have shared the datagrams of others.
func (s *Slot) CountJoined(n int) { s.Engine.traffic.packetsReceived.Add(uint64(n)) }

func cost(b *link.Batch) int { return cap(b.Buf) + batchOverhead }

// canPin reports whether b may wait in an inbox as it is. A buffer that is mostly
// empty may only while the device holds little; otherwise a copy takes its place.
func (e *Engine) canPin(b *link.Batch) bool {
	const spareShares = 16 * inboxShares
	return 2*len(b.Buf) > cap(b.Buf) || e.queued.Load()+int64(cost(b)) <= int64(e.Limits.ReceiveMemory/spareShares)
}

// inboxLimit returns how much one inbox may hold while all hold total bytes. It falls as the memory
// fills, so stalled queue pairs leave room for those that keep up and so hold little.
func (e *Engine) inboxLimit(total int64) int64 {
	limit := int64(e.Limits.ReceiveMemory)
	if total <= limit/2 {
		return limit/inboxShares + int64(len(link.Batches{})*batchOverhead) // so that the least holds one read
	}
	return (limit - total) / reserveShares
}

// put takes b over, and reports whether there was room to queue it. An empty inbox always takes one
// batch, so that no number of stalled queue pairs can stop another.
func (s *Slot) put(b *link.Batch) bool {
	e, n := s.Engine, cost(b)
	s.mu.Lock()
	closed := s.closed
	total := e.queued.Add(int64(n))
	fits := !closed && (s.queued == 0 || int64(s.queued+n) <= e.inboxLimit(total))
	if fits {
		s.inbox, s.queued = append(s.inbox, b), s.queued+n
	}
	s.mu.Unlock()
	if fits {
		return true
	}
	e.queued.Add(-int64(n))
	for i := 0; i < b.Len() && !closed; i++ {
		s.Drop(packet.Drop{Reason: packet.DropInboxFull, Peer: b.Src})
	}
	b.Free()
	return false
}

// Take moves the inbox's batches to the end of taken. They stay charged to the slot
// until Free.
func (s *Slot) Take(taken []*link.Batch) []*link.Batch {
	s.mu.Lock()
	defer s.mu.Unlock()
	taken = append(taken, s.inbox...)
	clear(s.inbox)
	s.inbox = s.inbox[:0]
	return taken
}

// Free recycles what Take returned, and returns the emptied slice.
func (s *Slot) Free(batches []*link.Batch) (spare []*link.Batch) {
	if len(batches) == 0 {
		return batches
	}
	n := 0
	for _, b := range batches {
		n += cost(b)
		b.Free()
	}
	clear(batches)
	s.mu.Lock()
	s.queued -= n
	s.mu.Unlock()
	s.Engine.queued.Add(-int64(n))
	return batches[:0]
}
