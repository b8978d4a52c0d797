package protocol

import (
	"cmp"
	"math/bits"
	"time"

	"github.com/goroce/roce/internal/fifo"
	"github.com/goroce/roce/internal/path"
)

// This file follows each packet of an RC requester from when it is sent until it is known to have
// arrived or to be lost. For a READ, the packets are its responses.
//
// Loss is told from lateness by time, as in RACK (RFC 8985). A packet is overtaken when one that
// was sent after it arrives, and it is lost if it stays so for the reordering window.

type fate uint8

const (
	flying fate = iota
	overtaken
	lost // and not yet sent again
	arrived
)

// A serial numbers a queue pair's transmissions, in the order in which they were made.
type serial uint32

func (a serial) before(b serial) bool { return int32(a-b) < 0 }

// A sentPacket is the latest transmission of a packet.
type sentPacket struct {
	sentAt, overtakenAt time.Duration
	serial              serial
	weight              int16
	fate                fate

	response bool // its arrival is that of a response, which no ACK can stand in for
	timed    bool // it asked for an answer, which will tell the round trip
	second   bool // it went again after going back, and the first copy may yet be answered
	again    bool // it was found lost before
	probed   bool // a probe has been a copy of it, so its arrival does not show that it was merely late
	parked   bool // its request waits at the responder, behind a gap
}

// keptRing is the most entries that a queue pair keeps while it is idle. They are enough for the
// window of a short path at MTU 1024.
const keptRing = 2048

// flight is the requester's record of the packets from unacked to next.
type flight struct {
	// These are in ascending order.
	unacked Seq // the oldest packet that is not acknowledged
	next    Seq // the one to send now
	high    Seq // the first that was never sent

	ring       []sentPacket // indexed by the low bits of a Seq
	weight     int          // of those that are flying or overtaken
	lostWeight int

	// After an RNR NAK or a time-out, a full window would probably be wasted, at the expense of the
	// other queue pairs. So this one keeps under a limit, which grows as in slow start until it no
	// longer matters and becomes 0.
	limit int

	serial    serial   // of the latest transmission
	newest    serial   // the latest that is known to have arrived
	checked   Seq      // first transmissions before this have arrived or were overtaken
	executed  Seq      // the responder has carried out the requests before this
	reached   Seq      // the end of the highest range that the responder has listed
	parkedEnd Seq      // of the latest response whose request was known to wait behind a gap
	landed    seqRange // packets beyond a gap that are known to have arrived

	// These are in order of time. A packet whose fate has changed since is skipped. A pause of either
	// host makes packets seem lost, so even a path without loss has use for them.
	repeats, suspects, losses fifo.Queue[Seq]

	news path.News // what the path is yet to hear
}

func (f *flight) at(s Seq) *sentPacket { return &f.ring[int(s)&(len(f.ring)-1)] }

func (f *flight) has(s Seq, fate fate) bool { return s >= f.unacked && f.at(s).fate == fate }

// window returns the part of the path's window that the queue pair may use.
func (f *flight) window(path int) int { return min(path, cmp.Or(f.limit, path)) }

// launch records the transmission of the packets of w from next up to end.
func (f *flight) launch(w *Request, end Seq, now time.Duration) {
	if n := int(end - f.unacked); n > len(f.ring) {
		old := flight{ring: f.ring}
		f.ring = make([]sentPacket, 1<<bits.Len(uint(n-1)))
		for s := f.unacked; s < f.next; s++ {
			*f.at(s) = *old.at(s)
		}
	}
	for s := f.next; s < end; s++ {
		f.serial++
		p := f.at(s)
		*p = sentPacket{} // a literal with the fields would be built elsewhere and then copied
		p.sentAt, p.serial, p.weight, p.response, p.second = now, f.serial, w.weight, w.Kind == ReadOrAtomic, s < f.high
	}
	f.weight += int(end-f.next) * int(w.weight)
	f.next, f.high = end, max(f.high, end)
}

// relaunch records that packet s, which was overtaken or lost, is flying again.
func (f *flight) relaunch(s Seq, now time.Duration) {
	p := f.at(s)
	if p.fate == lost {
		f.lostWeight -= int(p.weight)
		f.weight += int(p.weight)
	}
	f.serial++
	p.sentAt, p.serial, p.fate = now, f.serial, flying
	p.timed, p.again, p.parked = false, true, false
	f.repeats.Push(s)
}

// land records that packet s was known to have arrived at some time. It returns the packet, if this
// is the first answer to its latest transmission.
func (f *flight) land(s Seq, at, leastRTT time.Duration) *sentPacket {
	p, news := f.at(s), &f.news
	switch p.fate {
	case arrived:
		return nil
	case lost:
		f.lostWeight -= int(p.weight)
	default:
		f.weight -= int(p.weight)
	}
	news.Delivered += int(p.weight)
	if f.limit > 0 {
		f.limit += int(p.weight)
	}
	// An answer that comes sooner than a round trip after the copy is to the original.
	needless := p.again && at-p.sentAt < leastRTT
	// A response whose request has waited behind a gap is late through no fault of the path. Nor has
	// it overtaken anything, since it only passes for a later transmission.
	waited := p.response && s < f.parkedEnd
	if !p.probed && !waited && (p.fate != flying || needless) {
		news.Late = max(news.Late, at-p.overtakenAt)
	}
	if !p.probed && (p.fate == lost || needless) {
		news.Found += int(p.weight)
	}
	if p.fate = arrived; needless {
		return nil
	}
	if !waited || !p.again {
		f.overtake(p.serial)
	}
	news.NewestSent = max(news.NewestSent, p.sentAt)
	return p
}

// overtake notes that a transmission has arrived, and so has overtaken those before it.
func (f *flight) overtake(arrived serial) {
	if f.newest.before(arrived) {
		f.newest = arrived
	}
}

// findOvertaken makes suspects of the packets that were sent before the newest to arrive.
func (f *flight) findOvertaken(now time.Duration) {
	for f.checked = max(f.checked, f.unacked); f.checked < f.next && f.at(f.checked).serial.before(f.newest); f.checked++ {
		f.suspect(f.checked, now)
	}
	for f.skipTo(&f.repeats, flying) && f.at(f.repeats.First()).serial.before(f.newest) {
		f.suspect(f.repeats.First(), now)
	}
}

// skipTo drops the packets at the front of q that do not have a fate, and reports whether any is left.
func (f *flight) skipTo(q *fifo.Queue[Seq], fate fate) bool {
	for q.Len() > 0 && !f.has(q.First(), fate) {
		q.Drop(1)
	}
	return q.Len() > 0
}

func (f *flight) suspect(s Seq, now time.Duration) {
	if p := f.at(s); p.fate == flying {
		p.fate, p.overtakenAt = overtaken, now
		f.suspects.Push(s)
	}
}

// oldestSuspect returns the packet that has been overtaken for longest, and when a reordering window
// ends for it; or Never.
func (f *flight) oldestSuspect(window time.Duration) (Seq, time.Duration) {
	if !f.skipTo(&f.suspects, overtaken) {
		return 0, Never
	}
	return f.suspects.First(), f.at(f.suspects.First()).overtakenAt + window
}

// lose records that packet s will not arrive.
func (f *flight) lose(s Seq) {
	p := f.at(s)
	p.fate = lost
	f.weight -= int(p.weight)
	f.lostWeight += int(p.weight)
	f.losses.Push(s)
	// The responses to READs that have waited leave in one burst, whose losses say nothing of our pace.
	if !p.response || s >= f.parkedEnd {
		f.noteLoss(int(p.weight), p.sentAt)
	}
}

func (f *flight) noteLoss(weight int, sentAt time.Duration) {
	f.news.Lost, f.news.LostSent = f.news.Lost+weight, max(f.news.LostSent, sentAt)
}

// firstLost returns the packet that has been lost for longest. There must be one.
func (f *flight) firstLost() Seq {
	f.skipTo(&f.losses, lost)
	return f.losses.First()
}

// lostUpTo returns the end of the run of lost packets that begins with the first, but no more than
// end unless the run would be empty.
func (f *flight) lostUpTo(end Seq) Seq {
	s := f.losses.First() + 1
	for _, other := range f.losses.All()[1:] {
		if s >= end || other != s || !f.has(s, lost) {
			break
		}
		s++
	}
	return s
}

// hasReneged reports whether the responder, which expects packet s, said before that it had it. It
// may drop what it keeps, and the NAK that tells of that may have been lost.
func (f *flight) hasReneged(s Seq) bool {
	return s >= f.executed && s < f.next && f.has(s, arrived) && !f.at(s).response
}

// withDataBefore returns response s, with the packets of the WRITEs and SENDs just before it.
func (f *flight) withDataBefore(s Seq) seqRange {
	first := s
	for first > f.unacked && !f.at(first-1).response {
		first--
	}
	return seqRange{first: first, end: s + 1}
}

// clear forgets all packets, once unacked and next are the same.
func (f *flight) clear() {
	f.weight, f.lostWeight, f.landed = 0, 0, seqRange{}
	f.newest, f.checked, f.executed, f.parkedEnd = f.serial, f.next, f.next, f.next
	for _, q := range [...]*fifo.Queue[Seq]{&f.repeats, &f.suspects, &f.losses} {
		if q.Drop(q.Len()); len(f.ring) > keptRing {
			*q = fifo.Queue[Seq]{}
		}
	}
	if len(f.ring) > keptRing {
		f.ring = nil
	}
}
