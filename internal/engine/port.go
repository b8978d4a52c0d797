package engine

import (
	"fmt"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet"
)

const (
	// inboxShares is how many stalled queue pairs it takes to use up a device's
	// receive memory.
	inboxShares      = 8
	minReceiveMemory = inboxShares * 256 << 10

	batchOverhead = 256 // a Batch beside its buffer

	// Linux keeps the QP numbers below this for itself, and tools read them as unset.
	firstRandomQPN = 16
)

// An Owner is the queue pair behind a Port.
type Owner interface {
	// Step does the goroutine's work in its place, unless it must be left to that.
	Step() (outcome link.Outcome, taken bool)

	Stop()         // the device is closing; returns when the goroutine has ended
	Sending() bool // a send request is outstanding
	AddressGone(addr netip.Addr)
	Refuse(status uint8) // see [Host.Refuse]
}

// A Port is one queue pair's place in a Host: its number, its inbox, and the
// bell that wakes its goroutine.
type Port struct {
	Host *Host
	QPN  packet.QPN

	owner   Owner
	bell    chan struct{}
	pending atomic.Bool // an AfterPoll
	wanted  atomic.Bool // the wake-up that it is for
	tally   tally

	mu     sync.Mutex
	closed bool
	inbox  []*link.Batch
	queued int // bytes in the inbox, or taken and not yet freed
}

// OpenPort gives owner the number qpn, or a random one if that is 0. The host
// may call owner as soon as the port exists.
func (h *Host) OpenPort(qpn packet.QPN, owner Owner) (*Port, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	switch {
	case h.closed:
		return nil, ErrClosed
	case len(h.ports) >= h.Limits.QPs:
		return nil, fmt.Errorf("%w: the device allows %d QPs", ErrLimit, h.Limits.QPs)
	case qpn == packet.ManagementQPN || qpn >= packet.MulticastQPN:
		return nil, fmt.Errorf("QP number %v is reserved or over 24 bits", qpn)
	case h.ports[qpn] != nil:
		return nil, fmt.Errorf("QP number %v is taken", qpn)
	}
	for qpn == 0 || h.ports[qpn] != nil {
		qpn = firstRandomQPN + packet.QPN(h.Random()%uint64(packet.MulticastQPN-firstRandomQPN))
	}
	p := &Port{Host: h, QPN: qpn, owner: owner, bell: make(chan struct{}, 1)}
	h.ports[qpn] = p
	return p, nil
}

// Close gives back the number, the groups and the inbox. It is called once,
// when nothing is taken from the inbox any more.
func (p *Port) Close() {
	p.LeaveAll()
	p.Host.mu.Lock()
	delete(p.Host.ports, p.QPN)
	p.Host.mu.Unlock()

	p.mu.Lock()
	p.closed = true
	p.mu.Unlock()
	p.Free(p.Take(nil))
}

// Wake makes a current or the next Sleep return.
func (p *Port) Wake() {
	select {
	case p.bell <- struct{}{}:
	default:
	}
}

// Run implements [link.Job].
func (p *Port) Run() link.Outcome {
	if outcome, taken := p.owner.Step(); taken {
		return outcome
	}
	p.Wake()
	return link.Outcome{Woke: true}
}

// Sleep waits for Wake.
func (p *Port) Sleep() { <-p.bell }

// Woken is Sleep for a driver that cannot wait: it reports whether Sleep would
// have returned.
func (p *Port) Woken() bool {
	select {
	case <-p.bell:
		return true
	default:
		return false
	}
}

// WakeAfterPoll reports whether the socket for local is polling, and if so has
// it wake the port within d, unless CancelWake comes first.
func (p *Port) WakeAfterPoll(local netip.Addr, d time.Duration) bool {
	p.wanted.Store(true)
	if p.pending.Swap(true) || p.Host.Wire.Socket(local).AfterPoll(d, (*pollWaker)(p)) {
		return true
	}
	p.pending.Store(false)
	return false
}

// CancelWake undoes WakeAfterPoll.
func (p *Port) CancelWake() { p.wanted.Store(false) }

type pollWaker Port

func (w *pollWaker) Wake() {
	if w.pending.Store(false); w.wanted.Load() {
		(*Port)(w).Wake()
	}
}

func cost(b *link.Batch) int { return cap(b.Buf) + batchOverhead }

// canPin reports whether b may wait in an inbox as it is. A buffer that is mostly
// empty may only while the device holds little; otherwise a copy takes its place.
func (h *Host) canPin(b *link.Batch) bool {
	const spareShares = 16 * inboxShares
	return 2*len(b.Buf) > cap(b.Buf) || h.queued.Load()+int64(cost(b)) <= int64(h.Limits.ReceiveMemory/spareShares)
}

// put takes b over, and queues it if there is room.
func (p *Port) put(b *link.Batch, loan *link.Loan) {
	h, n := p.Host, cost(b)
	p.mu.Lock()
	fits := h.queued.Add(int64(n)) <= int64(h.Limits.ReceiveMemory) &&
		p.queued+n <= h.Limits.ReceiveMemory/inboxShares && !p.closed
	if fits {
		p.inbox, p.queued = append(p.inbox, b), p.queued+n
	}
	p.mu.Unlock()
	if fits {
		loan.Assign(p)
		return
	}
	h.queued.Add(-int64(n))
	for range b.Len() {
		p.Drop(packet.Drop{Reason: packet.DropInboxFull, Peer: b.Src})
	}
	b.Free()
}

// Take swaps the inbox for spare, which is empty. The batches stay charged to
// the port until Free.
func (p *Port) Take(spare []*link.Batch) []*link.Batch {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.inbox) == 0 {
		return spare
	}
	taken := p.inbox
	p.inbox = spare
	return taken
}

// Free recycles what Take returned, and returns the emptied slice.
func (p *Port) Free(batches []*link.Batch) (spare []*link.Batch) {
	if len(batches) == 0 {
		return batches
	}
	n := 0
	for _, b := range batches {
		n += cost(b)
		b.Free()
	}
	clear(batches)
	p.mu.Lock()
	p.queued -= n
	p.mu.Unlock()
	p.Host.queued.Add(-int64(n))
	return batches[:0]
}
