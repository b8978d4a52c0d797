package simnet

import (
	"container/heap"
	"time"

	"github.com/goroce/roce/internal/link"
)

// maxInFlight bounds the bytes that delays and holds can pile up.
const maxInFlight = 128 << 20

// A flight is a batch of datagrams on its way to one host.
type flight struct {
	hop
	batch   *link.Batch
	serial  uint64 // of its first datagram in the history
	inbound bool   // it has reached the receiver's inbound wire

	due   time.Duration // when it reaches the end of its wire
	order uint64        // breaks ties: first scheduled, first served
	index int           // in the agenda, or -1
}

// newFlight takes b over. It returns nil if the network is full.
func (n *Network) newFlight(h hop, b *link.Batch, serial uint64) *flight {
	f := &flight{hop: h, batch: b, serial: serial, index: -1}
	n.inFlight += cap(b.Buf)
	if n.inFlight > maxInFlight {
		n.discard(f, overflowed)
		return nil
	}
	return f
}

// duplicate returns a second flight like f, or nil if the network is full.
func (n *Network) duplicate(f *flight) *flight {
	twin := n.newFlight(f.hop, f.batch.Clone(0, len(f.batch.Buf)), f.serial)
	if twin != nil {
		twin.inbound = f.inbound
		n.note(f.serial, 1, duplicated)
	}
	return twin
}

func (n *Network) discard(f *flight, why fate) {
	n.note(f.serial, f.batch.Len(), why)
	n.inFlight -= cap(f.batch.Buf)
	f.batch.Free()
}

// advance moves on every flight that is due, and sets the timer for the next.
func (n *Network) advance(now time.Duration) {
	for len(n.agenda.flights) > 0 && n.agenda.flights[0].due <= now {
		n.arrive(heap.Pop(&n.agenda).(*flight))
	}
	if len(n.agenda.flights) == 0 {
		return
	}
	wait := n.agenda.flights[0].due - now
	if n.timer == nil {
		n.timer = time.AfterFunc(wait, n.tick)
	} else {
		n.timer.Reset(wait)
	}
}

func (n *Network) tick() {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.advance(n.now())
}

// An agenda is a heap of flights, the soonest first.
type agenda struct {
	flights   []*flight
	scheduled uint64
}

// schedule adds f to the agenda or moves it, so that it comes after all else that is due by then.
func (a *agenda) schedule(f *flight, due time.Duration) {
	a.scheduled++
	f.due, f.order = due, a.scheduled
	if f.index < 0 {
		heap.Push(a, f)
	} else {
		heap.Fix(a, f.index)
	}
}

func (a *agenda) Len() int { return len(a.flights) }

func (a *agenda) Less(i, j int) bool {
	f, g := a.flights[i], a.flights[j]
	return f.due < g.due || f.due == g.due && f.order < g.order
}

func (a *agenda) Swap(i, j int) {
	a.flights[i], a.flights[j] = a.flights[j], a.flights[i]
	a.flights[i].index, a.flights[j].index = i, j
}

func (a *agenda) Push(x any) {
	f := x.(*flight)
	f.index, a.flights = len(a.flights), append(a.flights, f)
}

func (a *agenda) Pop() any {
	last := len(a.flights) - 1
	f := a.flights[last]
	a.flights[last] = nil
	f.index, a.flights = -1, a.flights[:last]
	return f
}
