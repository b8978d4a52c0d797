package engine

import (
	"fmt"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goroce/roce/internal/keepalive"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/path"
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
	Stop()         // the device is closing; returns when the goroutine has ended
	Sending() bool // a send request is outstanding
	AddressGone(addr netip.Addr)

	keepalive.Conn

	// MarkAsConnection says that a handshake has connected the RC queue pair, so that its
	// peer was up. Bounced then tells it of a request that may have found the peer's port closed.
	MarkAsConnection()
	Bounced(packet.PSN)

	// HasSent reports whether a quote is the start of one of the latest packets that went to a peer.
	HasSent(peer netip.AddrPort, quote []byte) bool

	// Reading does not wait.
	Reading() Reading

	// IsConnectedTo reports whether the queue pair works, and has this peer. It does not wait.
	IsConnectedTo(arrived link.Envelope, qpn packet.QPN) bool

	// Follow has the next Connect take the way of a handshake: from its port, in its form and its session.
	Follow(way link.Envelope)

	// Route returns the way to the peer, or the zero value if there is none. It does not wait.
	Route() link.Envelope

	// HeardIn returns the session of the peer's latest packet, if the queue pair is connected by hand.
	HeardIn() link.Session

	// Sever fails the queue pair as if its retries had run out, if its bond is broken.
	Sever(isBroken func(Bond) bool, why error)

	// Introduce is [path.Flow.Introduce], for the queue pair's flow.
	Introduce(*path.Peer)
	Introduced() *path.Peer

	// Path returns the path of an RC queue pair that is connected, or else nil.
	Path() *path.Path

	// UncapReads says that the queue pair's InitiatorDepth came from a handshake between
	// defaults, so that it is no limit on READs which take no slot at the peer.
	UncapReads()

	// AgreeToLeisure lets short messages of both ends go without asking for an ACK, which then
	// follows within a few milliseconds. The peer's queue pair must be told the same.
	AgreeToLeisure()

	// Refuse makes the queue pair fail as if it had refused a request that its peer then
	// completed with status, a qp.Status. It does not wait.
	Refuse(status uint8)

	// WindDown lets the peer begin no new operation, and tells how far it has come with
	// those that it has begun. It may be called again and again.
	WindDown() Service

	// Progress does not wait.
	Progress() Progress

	// Detach makes the queue pair of a closed connection let go of the program's memory. Calls and
	// receives fail with [ErrDetached], and the peer's requests are no longer carried out. Requests
	// that have been posted go on from a copy, and Ping still works.
	Detach()
}

// ErrDetached is the cause of the failures that [Owner].Detach brings about.
var ErrDetached = fmt.Errorf("disconnecting: %w", net.ErrClosed)

// A Reading is what a connected queue pair adds to the statistics of its peer.
type Reading struct {
	Sent, Resent uint64 // packets
	MTU          int
	Peer         *path.Peer // nil if unknown
}

// A Progress tells a queue pair whose requests get through from one whose peer takes nothing.
type Progress struct {
	Count   uint64        // grows with each packet that gets through
	Overdue time.Duration // how long it may stand still on a path that works
}

// Plus returns the progress of two queue pairs together.
func (p Progress) Plus(q Progress) Progress {
	return Progress{p.Count + q.Count, max(p.Overdue, q.Overdue)}
}

// A Service is how far a responder has come with its peer's operations.
type Service struct {
	Busy       bool          // a message is partly received, or a reply partly sent
	Unreliable bool          // the rest of that message may never come
	Silence    time.Duration // since the last progress
	CutOff     error         // if set, the queue pair failed while it was busy

	ReadMayGoOn bool          // the last request may have been a piece of a longer READ
	Reads       uint64        // counts such requests
	ReadGap     time.Duration // the longest wait so far for a piece of that READ
}

// A Slot is one queue pair's place in an Engine: its number, inbox and counters.
type Slot struct {
	Engine *Engine
	QPN    packet.QPN

	remote       remoteQP // of its latest connection, if any; guarded by the step lock
	checksBounce atomic.Bool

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
	s.LeaveAll()
	s.Engine.mu.Lock()
	if s.remote != (remoteQP{}) {
		s.Engine.connections.removeIf(s.remote, s)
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
		return limit / inboxShares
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
