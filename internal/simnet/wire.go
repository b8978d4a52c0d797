package simnet

import (
	"cmp"
	"fmt"
	"math/rand/v2"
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
}

// Check reports a setting that makes no sense.
func (f Faults) Check() error {
	for _, p := range [...]float64{f.Loss, f.Duplicate, f.Reorder, f.Corrupt} {
		if !(p >= 0 && p <= 1) {
			return fmt.Errorf("probability %v is not between 0 and 1", p)
		}
	}
	if f.Delay < 0 || f.Jitter < 0 || f.Bandwidth < 0 || f.Queue < 0 || f.MarkAbove < 0 || f.MTU < 0 {
		return fmt.Errorf("negative setting in %+v", f)
	}
	if f.Bandwidth == 0 && (f.Queue > 0 || f.MarkAbove > 0) {
		return fmt.Errorf("no queue forms without a Bandwidth, in %+v", f)
	}
	return nil
}

// uniform reports whether all the datagrams of a batch fare alike.
func (f Faults) uniform() bool { return f == Faults{Delay: f.Delay, MTU: f.MTU} }

// A wire is a queue, a transmitter and a distance.
type wire struct {
	Faults
	rand *rand.Rand

	idleAt  time.Duration // when the queue will have drained
	lastDue time.Duration // of the newest flight; jitter never overtakes it
	late    *flight       // waits to be overtaken
	lateAs  uint64        // its order when it began to wait
}

func (w *wire) chance(p float64) bool { return p > 0 && w.rand.Float64() < p }

// cross puts f on w at the given time.
func (n *Network) cross(w *wire, f *flight, now time.Duration) {
	// Drawn together, so that each datagram uses up the same amount of luck.
	lose, corrupt, twice, late := w.chance(w.Loss), w.chance(w.Corrupt), w.chance(w.Duplicate), w.chance(w.Reorder)
	var jitter time.Duration
	if w.Jitter > 0 {
		jitter = time.Duration(w.rand.Int64N(int64(w.Jitter)))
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
	if late && !w.waiting() {
		n.agenda.schedule(f, w.lastDue+w.Jitter+w.timeFor(cmp.Or(w.MTU, defaultMTU))+reorderWait)
		w.late, w.lateAs = f, f.order
		n.note(f.serial, 1, reordered)
	} else {
		n.agenda.schedule(f, w.lastDue)
		if w.waiting() && w.lastDue <= w.late.due {
			n.agenda.schedule(w.late, w.lastDue)
		}
		w.late = nil
	}
	if twice {
		if twin := n.duplicate(f); twin != nil {
			n.agenda.schedule(twin, f.due)
		}
	}
}

// waiting reports whether a flight is still on w, waiting to be overtaken.
func (w *wire) waiting() bool {
	return w.late != nil && w.late.index >= 0 && w.late.order == w.lateAs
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
		return udpOverIPv4 + min(b.Size, len(b.Buf))
	}
	return udpOverIPv6 + min(b.Size, len(b.Buf))
}
