package qp

import (
	"time"

	"github.com/goroce/roce/internal/sched"
)

// This file follows each packet of an RC requester from when it is sent until it is known
// to have arrived or to be lost. For a READ, the packets are its responses.
//
// Loss is told from lateness by time, as in RACK (RFC 8985). A packet is overtaken when one
// that was sent after it arrives, and it is lost if it stays so for the path's grace.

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

	fetch  bool // its arrival is that of a response, which no ACK can stand in for
	timed  bool // it asked for an answer, which will tell the round trip
	full   bool // it is timed, and has a whole MTU of payload
	second bool // it went again after going back, and the first copy may yet be answered
	again  bool // it was found lost before
	parked bool // its request waits at the responder, behind a gap
}

// keptRing is the most entries that a queue pair keeps while it is idle. They are enough
// for the window of a short path at MTU 1024.
const keptRing = 2048

// flight is the requester's record of the packets from unacked to next.
type flight struct {
	ring []sentPacket // indexed by the low bits of a seq

	inFlight   int // the weight of those that are flying or overtaken
	lostWeight int

	serial  serial // of the latest transmission
	newest  serial // the latest that is known to have arrived
	checked seq    // first transmissions before this have arrived or were overtaken

	lastLost  serial
	lostInRow int // transmissions up to that one

	landed stretch // packets beyond a gap that are known to have arrived

	// These are in order of time. A packet whose fate has changed since is skipped.
	repeats, suspects, losses seqQueue
}

// A seqQueue is a queue of packets that reuses its memory. A pause of either host makes packets seem
// lost, so even a path without loss has use for one.
type seqQueue struct {
	items  []seq
	popped int
}

func (q *seqQueue) all() []seq { return q.items[q.popped:] }
func (q *seqQueue) len() int   { return len(q.items) - q.popped }
func (q *seqQueue) first() seq { return q.items[q.popped] }
func (q *seqQueue) pop(n int)  { q.popped += n }

func (q *seqQueue) push(s seq) {
	if q.popped > q.len() {
		q.items, q.popped = append(q.items[:0], q.all()...), 0
	}
	q.items = append(q.items, s)
}

func (q *seqQueue) emptied() seqQueue { return seqQueue{items: q.items[:0]} }

func (f *flight) at(s seq) *sentPacket { return &f.ring[int(s)&(len(f.ring)-1)] }

// launch records the first transmission of the packets of w from next up to end.
func (r *requester) launch(w *sendWQE, end seq) {
	if int(end-r.unacked) > len(r.ring) {
		r.growRing(int(end - r.unacked))
	}
	for s := r.next; s < end; s++ {
		r.serial++
		p := r.at(s)
		*p = sentPacket{} // a literal with the fields would be built elsewhere and then copied
		p.sentAt, p.serial, p.weight, p.fetch, p.second = r.now, r.serial, w.weight, w.class == classFetch, s < r.high
	}
	r.inFlight += int(end-r.next) * int(w.weight)
}

func (r *requester) growRing(least int) {
	old, size := flight{ring: r.ring}, max(1, len(r.ring))
	for size < least {
		size *= 2
	}
	r.ring = make([]sentPacket, size)
	for s := r.unacked; s < r.next; s++ {
		*r.at(s) = *old.at(s)
	}
}

// relaunch records that packet s, which was overtaken or lost, is flying again.
func (r *requester) relaunch(s seq) {
	p := r.at(s)
	if p.fate == lost {
		r.lostWeight -= int(p.weight)
		r.inFlight += int(p.weight)
	}
	r.serial++
	p.sentAt, p.serial, p.fate = r.now, r.serial, flying
	p.timed, p.again, p.parked = false, true, false
	r.repeats.push(s)
}

// land records that packet s has arrived.
func (r *requester) land(s seq) {
	p, news := r.at(s), &r.news
	switch p.fate {
	case arrived:
		return
	case lost:
		r.lostWeight -= int(p.weight)
	default:
		r.inFlight -= int(p.weight)
	}
	news.Delivered += int(p.weight)
	r.relaxCaution(int(p.weight))

	// An answer that comes sooner than a round trip after the copy is to the original.
	at := r.arrival.Arrived
	needless := p.again && at-p.sentAt < r.timing.LeastRTT
	if p.fate != flying || needless {
		news.Late = max(news.Late, at-p.overtakenAt)
	}
	if p.fate == lost || needless {
		news.Found += int(p.weight)
	}
	p.fate = arrived
	if needless {
		return
	}
	if r.newest.before(p.serial) {
		r.newest = p.serial
	}
	news.NewestSent = max(news.NewestSent, p.sentAt)
	if (p.timed || p.fetch && !p.again && !r.measured) && s >= r.ambiguous && (!p.second || r.measured && at-p.sentAt >= r.timing.LeastRTT) {
		r.timePacket(p.sentAt, p.full)
	}
}

// timePacket takes the batch in hand as the answer to a packet that left at sentAt.
func (r *requester) timePacket(sentAt time.Duration, full bool) {
	news := &r.news
	news.Timed, news.TimedFull, news.TimedFrom, news.Sample = true, full, sentAt, max(0, r.arrival.Arrived-sentAt)
	r.measured, r.doubt, r.lastRTT = true, 0, news.Sample
}

// findOvertaken makes suspects of the packets that were sent before the newest to arrive.
func (r *requester) findOvertaken() {
	for r.checked = max(r.checked, r.unacked); r.checked < r.next && r.at(r.checked).serial.before(r.newest); r.checked++ {
		r.suspect(r.checked)
	}
	for ; r.repeats.len() > 0; r.repeats.pop(1) {
		if s := r.repeats.first(); r.hasFate(s, flying) {
			if !r.at(s).serial.before(r.newest) {
				break
			}
			r.suspect(s)
		}
	}
}

func (r *requester) hasFate(s seq, f fate) bool { return s >= r.unacked && r.at(s).fate == f }

func (r *requester) suspect(s seq) {
	if p := r.at(s); p.fate == flying {
		p.fate, p.overtakenAt = overtaken, r.now
		r.suspects.push(s)
	}
}

// verdictDue returns when the grace of the oldest suspect ends.
func (r *requester) verdictDue() time.Duration {
	for ; r.suspects.len() > 0; r.suspects.pop(1) {
		if s := r.suspects.first(); r.hasFate(s, overtaken) {
			return r.at(s).overtakenAt + r.grace()
		}
	}
	return sched.Never
}

// grace returns how long a packet that has been overtaken may still take. On a path that has never
// been timed it is generous, since a packet that is sent again gives no sample.
func (r *requester) grace() time.Duration {
	if r.timing.LeastRTT == 0 && !r.measured {
		return r.lastRTT
	}
	return r.timing.Grace
}

// findLost gives up on the packets whose grace has ended.
func (r *requester) findLost() {
	r.findOvertaken()
	for r.now >= r.verdictDue() {
		s := r.suspects.first()
		r.suspects.pop(1)
		switch p := r.at(s); {
		case !r.repeatsSelectively():
			r.repairGap()
		case p.parked && s > max(r.unacked, r.executed):
			r.relaunch(s) // its answer will come with that of the packet which fills the gap
			p.parked = true
		default:
			r.lose(s)
		}
	}
}

// lose records that packet s will not arrive.
func (r *requester) lose(s seq) {
	p := r.at(s)
	p.fate = lost
	r.inFlight -= int(p.weight)
	r.lostWeight += int(p.weight)
	r.losses.push(s)
	r.lossyUntil = r.now + lossMemory

	if p.serial != r.lastLost+1 {
		r.lostInRow = 0
	}
	r.lastLost, r.lostInRow = p.serial, r.lostInRow+1
	r.news.Lost += int(p.weight)
	if r.lostInRow > 2 {
		r.news.InBursts += int(p.weight)
	}
}

// clearFlight forgets all packets, once unacked and next are the same.
func (r *requester) clearFlight() {
	next := flight{serial: r.serial, newest: r.serial, checked: r.next}
	if len(r.ring) <= keptRing {
		next.ring, next.repeats, next.suspects, next.losses = r.ring, r.repeats.emptied(), r.suspects.emptied(), r.losses.emptied()
	}
	r.flight = next
	r.early.clear(r.common, r.psnOf(r.unacked))
	r.executed = r.unacked
}
