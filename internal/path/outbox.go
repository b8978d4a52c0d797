package path

import (
	"sync"

	"github.com/goroce/roce/internal/link"
)

// maxHeld bounds an outbox. With more kinds of packet than this, few would share anyway.
const maxHeld = 16

// An outbox is where the short batches of different flows wait to share a send. Whoever
// puts packets there has it flushed at the end of its round of steps.
type outbox struct {
	// mu is also held while the batches are sent. A flow that finds its packets gone
	// therefore knows that they have left, and that its next ones cannot overtake them.
	mu      sync.Mutex
	batches []*link.Batch // in the order of sending, each with datagrams of one size
	senders []sender
}

// A sender is a flow with packets in the outbox's batches from first to last.
type sender struct {
	flow        *Flow
	first, last int
}

// hold copies f's batch into the outbox.
func (p *Path) hold(f *Flow, b *link.Batch) {
	o := &p.outbox
	o.mu.Lock()
	defer o.mu.Unlock()
	f.held.Store(true)
	s, filled := sender{flow: f}, false
	for i, datagram := range b.All() {
		s.last = o.batchFor(b.Envelope, len(datagram), s.last) // never ahead of the flow's earlier ones
		if i == 0 {
			s.first = s.last
		}
		into := o.batches[s.last]
		into.Buf = append(into.Buf, datagram...)
		filled = filled || !hasRoom(into)
	}
	o.senders = append(o.senders, s)
	if filled || len(o.batches) > maxHeld {
		p.sendHeld()
	}
}

// batchFor returns the index of a batch that can take a datagram, looking no earlier than from.
func (o *outbox) batchFor(e link.Envelope, size, from int) int {
	for i := from; i < len(o.batches); i++ {
		if b := o.batches[i]; b.Size == size && b.Envelope == e && hasRoom(b) {
			return i
		}
	}
	b := link.NewBatch(size * link.Segments(size))
	b.Envelope, b.Size = e, size
	o.batches = append(o.batches, b)
	return len(o.batches) - 1
}

func hasRoom(b *link.Batch) bool { return len(b.Buf) < b.Size*link.Segments(b.Size) }

// Flush sends what waits in the outbox.
func (p *Path) Flush() {
	p.outbox.mu.Lock()
	defer p.outbox.mu.Unlock()
	p.sendHeld()
}

func (p *Path) sendHeld() {
	o := &p.outbox
	if len(o.batches) == 0 {
		return
	}
	for i := 0; i < len(o.batches); i++ {
		b, first := o.batches[i], i
		if i+1 < len(o.batches) && canEnd(b, o.batches[i+1]) {
			i++
			b.Buf = append(b.Buf, o.batches[i].Buf...)
		}
		if err := p.send(b); err != nil {
			o.blame(first, i, err)
		}
	}
	now := p.now()
	for _, s := range o.senders {
		s.flow.leftAt.Store(int64(now))
		s.flow.held.Store(false)
	}
	for _, b := range o.batches {
		b.Free()
	}
	clear(o.senders)
	clear(o.batches)
	o.senders, o.batches = o.senders[:0], o.batches[:0]
}

// canEnd reports whether next is one datagram that can be the shorter last one of b.
func canEnd(b, next *link.Batch) bool {
	return next.Len() == 1 && next.Size < b.Size && next.Envelope == b.Envelope && hasRoom(b)
}

// blame tells the flows with packets in the batches from first to last that those failed.
func (o *outbox) blame(first, last int, err error) {
	for _, s := range o.senders {
		if s.first <= last && first <= s.last {
			s.flow.noteFailure(err)
		}
	}
}
