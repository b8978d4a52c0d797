package protocol

import (
	"sort"
	"time"

	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/internal/selective"
	"github.com/goroce/roce/internal/verbs"
	"github.com/goroce/roce/packet"
)

// The weight of a long queue of requests is estimated from so many.
const sampledRequests = 8

// A Requester is the sending half of a queue pair. This file chooses what to send next, and
// completer.go takes the responses.
type Requester struct {
	*common

	// These are places in the send queue, in ascending order.
	head    uint64 // the oldest request that has not completed
	cursor  uint64 // the one that the next packet belongs to
	started uint64 // the first that has no packet numbers yet
	posted  uint64

	// Draining keeps further requests from starting, as in the state SQD.
	Draining bool
	// Timing is the path's, as of the latest turn.
	Timing path.Timing
	// MovedAt, unless it is 0, is when a packet of this connection last got through, in either direction.
	MovedAt time.Duration

	flight   flight
	reads    reads
	early    reorderBuffer // responses that came while an earlier one was missing
	unasked  unasked
	retry    retry
	probe    probe
	rnr      rnrWait
	evidence evidence

	arrived time.Duration // when the response in hand was read
	resent  uint64        // packets of this turn that were not new
}

// Post tells the machine where the send queue ends.
func (m *Machine) Post(tail uint64) {
	if tail != m.Requester.posted {
		m.Requester.posted = tail
		m.Responder.ack.notePost(m.now)
	}
}

// Head returns the index of the oldest request that has not completed.
func (r *Requester) Head() uint64 { return r.head }

// IsDrained reports whether all requests that have started have completed.
func (r *Requester) IsDrained() bool { return r.head == r.started }

// IsIdle reports whether there is nothing to send, wait for or report.
func (r *Requester) IsIdle() bool { return r.head == r.posted && r.flight.news == path.News{} }

// Span returns the oldest packet that is not acknowledged, and the first that was never sent.
func (r *Requester) Span() (unacked, high Seq) { return r.flight.unacked, r.flight.high }

// NextPSN returns the first PSN that was never sent.
func (r *Requester) NextPSN() packet.PSN { return r.psnOf(r.flight.high) }

// InFlight returns the weight of the packets that are on their way.
func (r *Requester) InFlight() int { return r.flight.weight }

// Progress returns a count that grows with each packet that gets through.
func (r *Requester) Progress() uint64 { return uint64(r.flight.unacked + r.probe.echoed) }

// NoteCongestion takes a router's mark, of which the path is to hear.
func (r *Requester) NoteCongestion() { r.flight.news.Marked = true }

func (r *Requester) psnOf(s Seq) packet.PSN { return r.SendPSN.Add(int(s & Seq(packet.MaxPSN))) }

func (r *Requester) withdrawn(w *Request) bool { return w.Cancellable && r.host.Withdrawn(w) }

// Report implements [path.Requester].
func (r *Requester) Report(report *path.Report) {
	f := &r.flight
	*report = path.Report{InFlight: f.weight, Want: r.Want(), News: f.news}
	report.Announced = r.DelayedACK && f.weight+report.Want > 0
	if report.Want > 0 && f.lostWeight == 0 && r.host.Request(r.cursor).isRead() {
		report.Pieces = r.readLimits().pieces
		if f.next < f.high {
			report.Least = int(r.recovery.rereadEnd(r, f.next, 1)-f.next) * int(r.host.Request(r.cursor).weight)
		}
	}
	f.news = path.News{}
}

// Want returns the weight of the packets that only the window holds back. Beyond what could pass
// for short it is an estimate, since a turn gives back what it does not use.
func (r *Requester) Want() int {
	f := &r.flight
	if r.cursor == r.posted && f.lostWeight == 0 || r.rnr.holds(r.now) {
		return 0
	}
	most := int64(max(0, f.window(path.MaxWindow+f.weight)-f.weight))
	want, counted := int64(f.lostWeight), r.posted
	if counted-r.cursor > path.ShortBytes/path.MinWeight {
		counted = r.cursor + sampledRequests
	}
	i, afterRead := r.cursor, false
	for ; i < counted && want < most; i++ {
		w := r.host.Request(i)
		if r.isBlocked(i, w) || afterRead && w.Fence {
			break
		}
		afterRead = afterRead || w.Kind == ReadOrAtomic
		if i < r.started {
			want += int64(w.end-max(f.next, w.first)) * int64(w.weight)
		} else if w.Kind != Local && !r.withdrawn(w) {
			packets, weight := r.measure(w)
			want += int64(packets) * int64(weight)
		}
	}
	if rest := int64(r.posted - counted); rest > 0 && i == counted {
		want += rest * max(want/int64(counted-r.cursor), path.MinWeight)
	}
	return int(min(want, most))
}

// isBlocked reports whether w, the request at index, waits for more than the window: for the state,
// a fence, the depth or its failure.
func (r *Requester) isBlocked(index uint64, w *Request) bool {
	if index < r.started {
		return w.Err != nil || w.Kind == ReadOrAtomic && r.flight.next >= r.flight.high && !r.mayAsk(w)
	}
	blocked := r.Draining || w.Fence && r.reads.ends.Len() > 0 || w.Kind == ReadOrAtomic && r.reads.started >= r.depthFor(w)
	return blocked && !r.withdrawn(w)
}

// measure returns how many packet numbers w takes, and what each counts in the window.
func (r *Requester) measure(w *Request) (packets Seq, weight int) {
	if r.Transport == packet.UD || w.Kind != SendOrWrite && !w.isRead() {
		return 1, path.MinWeight
	}
	return r.packetsFor(w.Length, 0), path.Weight(int(min(w.Length, uint32(r.MTU))))
}

// Pull implements [path.Requester]. It sends from the cursor until something holds it back.
func (r *Requester) Pull(granted *path.Turn) {
	t := &turn{Turn: granted}
	t.Apart(true) // copies must not share a fate, and a datagram's size may be what has lost them
	r.sendProbes(t)
	repaired := !r.rnr.holds(r.now) && r.sendLost(t)
	if t.Apart(false); repaired {
		for r.cursor < r.posted && !t.Over() && r.sendRequest(t) {
			r.cursor++
		}
	}
	if r.resent > 0 {
		r.host.Count(verbs.Retransmitted, r.resent)
		r.resent = 0
	}
	r.askForACK(t)
	r.retire()
}

// sendLost sends the packets that were lost, and reports whether that was all of them.
func (r *Requester) sendLost(t *turn) bool {
	// The responses to READs that wait behind a gap count in the window, and may fill one that has shrunk.
	// What fills the gap then goes beyond it.
	f, beyond := &r.flight, 0
	if f.lostWeight > 0 && f.parkedEnd > f.unacked && f.has(f.unacked, lost) {
		beyond = r.window(t) / 2
	}
	for f.lostWeight > 0 {
		s := f.firstLost()
		w, end := r.requestOf(s), s+1
		if t.Over() || !t.Fits(int(w.weight)) && beyond <= 0 {
			return false
		}
		if w.isRead() {
			end = f.lostUpTo(min(w.end, s+Seq(max(t.Room(), beyond)/int(w.weight))))
		}
		if w.Err != nil || !r.put(t, w, s, end, true) {
			return false // if w has failed, nothing after it can take effect
		}
		for first := s; s < end; s++ {
			f.relaunch(s, r.now)
			t.Charge(int(w.weight))
			beyond -= int(w.weight)
			f.at(s).timed = s == first // as in RACK, or a long repair would leave the path without samples
		}
		r.resent++
		r.probe.from = r.now
	}
	return true
}

// sendRequest sends what it may of the request at the cursor, and reports whether that was the rest
// of it.
func (r *Requester) sendRequest(t *turn) bool {
	w := r.host.Request(r.cursor)
	if r.cursor == r.started && !r.start(t, w) || w.Err != nil {
		return false
	}
	if r.withdrawn(w) {
		w.end = w.first // it was the last to get packet numbers, so it can give them back
	}
	for r.flight.next < w.end {
		if t.Over() || !r.sendPacket(t, w) || r.flight.next+1 < w.end && !r.sendMiddles(t, w) {
			return false
		}
	}
	return true
}

// start gives w its packet numbers, or has it carried out if it is local. It reports false if w
// must wait.
func (r *Requester) start(t *turn, w *Request) bool {
	if r.isBlocked(r.started, w) || w.Kind != Local && !t.Fits(1) && !r.withdrawn(w) || !r.host.Start(w) {
		return false
	}
	r.started++
	w.first, w.end, w.weight = r.flight.high, r.flight.high, path.MinWeight
	if w.Kind == ReadOrAtomic {
		r.reads.started++
	}
	if w.Err == nil && w.Kind != Local {
		packets, weight := r.measure(w)
		if w.isRead() {
			weight = t.ResponseWeight(weight)
		}
		if skew := r.skewFor(t, w); skew > 0 { // which may add a packet, but adds no weight
			skewed := r.packetsFor(w.Length, skew)
			w.Skew, packets, weight = int16(skew), skewed, int(Seq(weight)*packets/skewed)
		}
		w.end, w.weight = w.first+packets, int16(weight)
	}
	return true
}

// sendPacket sends the next packet, which belongs to w, if it may.
func (r *Requester) sendPacket(t *turn, w *Request) bool {
	f := &r.flight
	s, end := f.next, f.next+1
	if w.Kind == ReadOrAtomic {
		end = r.nextPieceEnd(t, w)
	}
	weight := int(end-s) * int(w.weight)
	if weight == 0 || !t.Fits(weight) || end-f.unacked > selective.MaxSpan {
		return false
	}
	unasked := r.unasked.plus(weight, end == w.end)
	// An ACK must come well before the window or the send queue runs dry.
	ask := w.Kind == ReadOrAtomic || r.opensPath() || unasked.weight >= r.askEvery(t) || 2*unasked.messages >= r.SendDepth
	if !r.put(t, w, s, end, ask && r.Transport == packet.RC) {
		return false
	}
	if r.Transport != packet.RC { // which needs no answer
		f.unacked, f.next, f.high = end, end, end
		return true
	}
	if r.packs && w.isRead() {
		r.expectResponses(t, w, s, end)
	}
	r.launch(w, end)
	t.Charge(weight)
	if r.unasked = unasked; ask {
		r.asked(s)
	}
	return true
}

// sendMiddles sends the packets of w that follow, up to one that needs a decision from sendPacket.
// They are most of a long message, and are cheaper to account for together. It reports false if
// the turn has room left but their data cannot be read now.
func (r *Requester) sendMiddles(t *turn, w *Request) bool {
	f := &r.flight
	if w.Kind != SendOrWrite || r.Transport != packet.RC || f.next < f.high {
		return true
	}
	weight := int(w.weight)
	beforeAsking := r.askEvery(t) - 1 - r.unasked.weight
	end := min(w.end-1, f.next+Seq(min(t.Room(), beforeAsking)/weight), f.unacked+selective.MaxSpan)
	s := f.next
	for n := 1; n > 0 && s < end && !t.Over(); s += Seq(n) {
		n = r.putMiddles(t, w, s, end)
		t.Charge(n * weight)
	}
	if s > f.next {
		r.unasked.weight += int(s-f.next) * weight
		r.launch(w, s)
	}
	return s >= end || t.Over()
}

// launch records that the packets of w up to end have been sent.
func (r *Requester) launch(w *Request, end Seq) {
	f := &r.flight
	if f.next == f.unacked {
		r.restartTimers()
		r.retry.leaving = true
	}
	if f.high == 0 {
		r.probe.beganAt = r.now
	}
	if f.next < f.high {
		r.resent++
	} else if w.Kind == ReadOrAtomic {
		r.reads.ends.Push(end)
	}
	if !w.isRead() {
		r.reads.orderedEnd = max(r.reads.orderedEnd, end)
	}
	f.launch(w, end, r.now)
}

// opensPath reports whether the next packet is the first on a path. That is the best one to time,
// since none of ours is queued ahead of it.
func (r *Requester) opensPath() bool { return r.flight.high == 0 && r.Timing.LeastRTT == 0 }

// window returns the most that this queue pair can hope to have in flight.
func (r *Requester) window(t *turn) int { return r.flight.window(t.Window()) }

// askEvery returns after how much to ask for an ACK.
func (r *Requester) askEvery(t *turn) int { return min(t.Quantum(), r.window(t)/2) }

// requestOf returns the request that packet s belongs to, which is outstanding.
func (r *Requester) requestOf(s Seq) *Request {
	i := sort.Search(int(r.started-r.head), func(i int) bool { return r.host.Request(r.head+uint64(i)).end > s })
	return r.host.Request(r.head + uint64(i))
}
