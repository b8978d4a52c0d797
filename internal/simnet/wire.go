package simnet

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/goroce/roce/internal/link"
)

const (
	defaultMTU   = 9000
	defaultQueue = 1 << 20

	// reorderWait is how long a reordered datagram waits to be overtaken.
	reorderWait = 50 * time.Microsecond
)

// Faults describe a wire. The fields are documented on rocetest.Link, which
// converts to this type.
type Faults struct {
	Loss, Duplicate, Reorder, Corrupt float64
	Delay, Jitter                     time.Duration
	Bandwidth                         int64
	Queue, MarkAbove, MTU             int
	HiddenMTU, LossBurst, ReorderBy   int
	ReorderDelay                      time.Duration
}

// Check reports a setting that makes no sense.
func (f Faults) Check() error {
	for _, p := range [...]float64{f.Loss, f.Duplicate, f.Reorder, f.Corrupt} {
		if !(p >= 0 && p <= 1) {
			return fmt.Errorf("probability %v is not between 0 and 1", p)
		}
	}
	if f.Delay < 0 || f.Jitter < 0 || f.Bandwidth < 0 || f.Queue < 0 || f.MarkAbove < 0 || f.MTU < 0 ||
		f.HiddenMTU < 0 || f.LossBurst < 0 || f.ReorderBy < 0 || f.ReorderDelay < 0 {
		return fmt.Errorf("negative setting in %+v", f)
	}
	if f.Bandwidth == 0 && (f.Queue > 0 || f.MarkAbove > 0) {
		return fmt.Errorf("no queue forms without a Bandwidth, in %+v", f)
	}
	if f.ReorderBy > 0 && f.ReorderDelay > 0 {
		return fmt.Errorf("a packet is late by ReorderBy or by ReorderDelay, not both, in %+v", f)
	}
	if burst := float64(f.LossBurst); f.LossBurst > 1 && f.Loss < 1 && f.Loss > burst/(burst+1) {
		return fmt.Errorf("bursts of %d leave no room for a Loss of %v", f.LossBurst, f.Loss)
	}
	return nil
}

// uniform reports whether all the datagrams of a batch fare alike.
func (f Faults) uniform() bool { return f == Faults{Delay: f.Delay, MTU: f.MTU} }

// A wire is one direction of a link. It models a queue, a limited bandwidth and a delay.
type wire struct {
	Faults
	rand *rand.Rand

	idleAt  time.Duration // when the queue will have drained
	lastDue time.Duration // of the newest flight; jitter never overtakes it
	late    []lateFlight  // those that wait to be overtaken, oldest first
	inBurst bool          // the last datagram was lost
}

// A lateFlight waits on a wire for others to pass it.
type lateFlight struct {
	*flight
	since  uint64 // its order when it began to wait
	behind int    // how many are still to pass
}

// hasLeft reports whether the flight has given up waiting.
func (l lateFlight) hasLeft() bool { return l.index < 0 || l.order != l.since }

func (w *wire) chance(p float64) bool { return p > 0 && w.rand.Float64() < p }

// loses decides whether the next datagram is lost. Bursts follow Gilbert's model: a burst ends with
// one fixed probability after each loss, and begins with another after each datagram that is not
// lost.
func (w *wire) loses() bool {
	p := w.Loss
	if w.LossBurst > 1 && w.Loss > 0 && w.Loss < 1 {
		ends := 1 / float64(w.LossBurst)
		p = ends * w.Loss / (1 - w.Loss)
		if w.inBurst {
			p = 1 - ends
		}
	}
	w.inBurst = w.chance(p)
	return w.inBurst
}

// cross puts f on w at the given time.
func (n *Network) cross(w *wire, f *flight, now time.Duration) {
	// All the random choices are made first, so that what happens to one datagram does not change
	// the numbers that later ones get.
	lose, corrupt, twice, late := w.loses(), w.chance(w.Corrupt), w.chance(w.Duplicate), w.chance(w.Reorder)
	var jitter time.Duration
	if w.Jitter > 0 {
		jitter = time.Duration(w.rand.Int64N(int64(w.Jitter)))
	}
	if w.HiddenMTU > 0 && ipLength(f.batch) > w.HiddenMTU {
		n.discard(f, tooLarge)
		return
	}
	sent, ok := n.transmit(w, f, now)
	switch {
	case !ok:
		n.discard(f, overflowed)
		return
	case lose:
		n.discard(f, lost)
		return
	case corrupt:
		// One flipped bit always fails the UDP checksum, so no socket sees it.
		n.discard(f, corrupted)
		return
	}
	w.lastDue = max(w.lastDue, sent+w.Delay+jitter)
	n.schedule(w, f, late)
	if twice {
		if twin := n.duplicate(f); twin != nil {
			n.agenda.schedule(twin, f.due)
		}
	}
}

// schedule has f reach the end of w at lastDue, or later if it is to be overtaken.
func (n *Network) schedule(w *wire, f *flight, late bool) {
	w.late = slices.DeleteFunc(w.late, lateFlight.hasLeft)
	places := max(w.ReorderBy, 1)
	switch {
	case late && w.ReorderDelay > 0:
		n.agenda.schedule(f, w.lastDue+w.ReorderDelay)
	case late && len(w.late) < places: // some must be left to do the overtaking
		eachPlace := w.Jitter + w.timeFor(cmp.Or(w.MTU, defaultMTU))
		n.agenda.schedule(f, w.lastDue+time.Duration(places)*eachPlace+reorderWait)
		w.late = append(w.late, lateFlight{f, f.order, places})
	default:
		n.agenda.schedule(f, w.lastDue)
		n.overtake(w)
		return
	}
	n.note(f.serial, 1, reordered)
}

// overtake counts the flight that was just scheduled as having passed each flight that waits. A
// flight that has been passed often enough is scheduled right behind it.
func (n *Network) overtake(w *wire) {
	for i := range w.late {
		l := &w.late[i]
		l.behind--
		if l.behind == 0 && w.lastDue <= l.due {
			n.agenda.schedule(l.flight, w.lastDue)
		}
	}
	w.late = slices.DeleteFunc(w.late, func(l lateFlight) bool { return l.behind == 0 })
}

// transmit queues f and returns when its last bit leaves, or false if the queue
// has no room.
func (n *Network) transmit(w *wire, f *flight, now time.Duration) (time.Duration, bool) {
	if w.Bandwidth == 0 {
		return now, true
	}
	backlog, cost := max(w.idleAt-now, 0), w.timeFor(ipLength(f.batch))
	if backlog > 0 && backlog+cost > w.timeFor(cmp.Or(w.Queue, defaultQueue)) {
		return 0, false
	}
	if w.MarkAbove > 0 && backlog > w.timeFor(w.MarkAbove) && f.batch.TrafficClass&link.ECNMask != 0 {
		f.batch.TrafficClass |= link.ECNCongestion
		n.note(f.serial, 1, marked)
	}
	w.idleAt = now + backlog + cost
	return w.idleAt, true
}

// timeFor returns how long w takes to transmit so many bytes.
func (w *wire) timeFor(bytes int) time.Duration {
	if w.Bandwidth == 0 {
		return 0
	}
	return time.Duration(float64(bytes) * 8 * float64(time.Second) / float64(w.Bandwidth))
}

// ipLength returns the size of the largest IP packet in b.
func ipLength(b *link.Batch) int {
	const udpOverIPv4, udpOverIPv6 = 28, 48
	if b.Dst.Addr().Is4() {
		return udpOverIPv4 + b.Size()
	}
	return udpOverIPv6 + b.Size()
}
