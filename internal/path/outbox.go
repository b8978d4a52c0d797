package path

import (
	"errors"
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
	senders []*Flow       // whose packets those are
}

// A span is the first and the last of an outbox's batches that have packets of one flow, and
// the size of the largest of those packets.
type span struct{ first, last, largest int }

// hold copies f's batch into the outbox.
func (p *Path) hold(f *Flow, b *link.Batch) {
	o := &p.outbox
	o.mu.Lock()
	defer o.mu.Unlock()
	filled := false
	for _, datagram := range b.All() {
		if f.held.Load() { // it must not get ahead of the flow's earlier packets
			f.heldIn.last = p.batchFor(b.Envelope, len(datagram), f.heldIn.last)
		} else {
			index := p.batchFor(b.Envelope, len(datagram), 0)
			f.heldIn, o.senders = span{first: index, last: index}, append(o.senders, f)
			f.held.Store(true)
		}
		f.heldIn.largest = max(f.heldIn.largest, len(datagram))
		into := o.batches[f.heldIn.last]
		into.Buf = append(into.Buf, datagram...)
		filled = filled || !p.hasRoom(into)
	}
	o.batches[f.heldIn.last].Joined += b.Joined
	if filled || len(o.batches) > maxHeld {
		p.emptyOutbox()
	}
}

// batchFor returns the index of a batch that can take a datagram, looking no earlier than from.
func (p *Path) batchFor(e link.Envelope, size, from int) int {
	o := &p.outbox
	for i := from; i < len(o.batches); i++ {
		if b := o.batches[i]; b.Size() == size && b.Envelope == e && p.hasRoom(b) {
			return i
		}
	}
	b := link.NewBatch(size * link.Segments(size))
	b.Envelope, b.Segment = e, size
	o.batches = append(o.batches, b)
	return len(o.batches) - 1
}

func (p *Path) hasRoom(b *link.Batch) bool {
	return len(b.Buf) < b.Segment*p.device.segments(b.Segment)
}

// Flush sends what waits in the outbox.
func (p *Path) Flush() {
	p.outbox.mu.Lock()
	defer p.outbox.mu.Unlock()
	p.emptyOutbox()
}

func (p *Path) emptyOutbox() {
	o := &p.outbox
	if len(o.batches) == 0 {
		return
	}
	for i := 0; i < len(o.batches); i++ {
		b, first := o.batches[i], i
		if i+1 < len(o.batches) && p.canEnd(b, o.batches[i+1]) {
			i++
			b.Buf, b.Joined = append(b.Buf, o.batches[i].Buf...), b.Joined+o.batches[i].Joined
		}
		err := p.send(b)
		if errors.Is(err, link.ErrTooLarge) && i > first {
			o.blame(first, err) // the shorter one that rode along is not at fault
			err, first = p.send(o.batches[i]), i
		}
		for ; err != nil && first <= i; first++ {
			o.blame(first, err)
		}
	}
	for _, f := range o.senders {
		f.held.Store(false)
	}
	for _, b := range o.batches {
		b.Free()
	}
	clear(o.senders)
	clear(o.batches)
	o.senders, o.batches = o.senders[:0], o.batches[:0]
}

// canEnd reports whether next is one datagram that can be the shorter last one of b.
func (p *Path) canEnd(b, next *link.Batch) bool {
	return next.Len() == 1 && next.Size() < b.Size() && next.Envelope == b.Envelope && p.hasRoom(b)
}

// blame tells the flows with packets in the batch at an index that it could not be sent.
func (o *outbox) blame(index int, err error) {
	for _, f := range o.senders {
		if f.heldIn.first <= index && index <= f.heldIn.last && o.batches[index].Size() <= f.heldIn.largest {
			f.noteFailure(err)
		}
	}
}
