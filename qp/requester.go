package qp

import (
	"errors"
	"slices"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/internal/selective"
	"github.com/goroce/roce/internal/verbs"
	"github.com/goroce/roce/packet"
)

const (
	wordSize = 8

	// The weight of a long queue of requests is estimated from so many.
	sampledRequests = 8
)

// A requester is the sending half of a queue pair. This file chooses what to send next.
// The others start requests (start.go), encode their packets (encode.go), take the
// responses (completer.go), and repair loss (recovery.go).
type requester struct {
	*common
	sq      *sendQueue
	sendErr func() error // why a packet could not be sent, if so; for explaining a silence

	// Places in the send queue, in ascending order.
	head    uint64 // the oldest request that has not completed
	cursor  uint64 // the one that packet next belongs to
	started uint64 // the first that has no packet numbers yet
	posted  uint64 // the end of those that the step has seen

	// Packets, in ascending order.
	unacked seq // the oldest that is not acknowledged
	next    seq // the one to send now
	high    seq // the first that was never sent

	// fetches holds the end of each outstanding READ, atomic or FLUSH packet. A
	// long READ is asked for in pieces, and a retry must keep to their bounds.
	fetches  []seq
	fetching int // how many requests of those kinds have started and not completed

	orderedEnd seq   // the end of the latest packet that was sent and is no READ's
	executed   seq   // the responder has carried out the requests before it
	early      shelf // responses that came while an earlier one was missing

	// See batching.go.
	ahead    readAhead
	behind   staging
	behindAt int

	flight
	news path.News // what the path is yet to hear

	// Sent since an ACK was last asked for.
	unaskedWeight, unaskedMessages int
	unhurried                      bool // the latest packet has left its ACK to the peer's leisure

	waiting  verbs.Waiting  // whether this step may wait for the application's code
	declined bool           // it would have had to
	draining bool           // EventSQDrained is owed
	word     [wordSize]byte // the result of an atomic, on its way to the SGL

	recovery
	seen evidence
}

func (r *requester) reset() {
	n := r.posted
	*r = requester{common: r.common, sq: r.sq, sendErr: r.sendErr, head: n, cursor: n, started: n, posted: n}
	r.seen.badICRCs = r.slot.Counters().Drops[packet.DropBadICRC]
}

func (r *requester) psnOf(s seq) packet.PSN { return r.set.sendPSN.Add(int(s & seq(packet.MaxPSN))) }

func (r *requester) canSend() bool { return (r.state == RTS || r.state == SQD) && r.now >= r.rnrUntil }

// isIdle reports whether there is nothing to send, wait for or report.
func (r *requester) isIdle() bool {
	return r.head == r.posted && r.news == path.News{} && !r.draining
}

// Report implements [path.Requester].
func (r *requester) Report(report *path.Report) {
	*report = path.Report{InFlight: r.inFlight, Want: r.want(), News: r.news}
	if report.Want > 0 && r.lostWeight == 0 && r.sq.at(r.cursor).op == Read {
		report.Pieces = r.pieces()
	}
	r.news = path.News{}
}

// want returns the weight of the packets that only the window holds back. Beyond what
// could pass for short it is an estimate, since a turn gives back what it does not use.
func (r *requester) want() int {
	if r.cursor == r.posted && r.lostWeight == 0 || !r.canSend() {
		return 0
	}
	most := path.MaxWindow
	if r.caution > 0 {
		most = max(0, r.caution-r.inFlight)
	}
	want := int64(r.lostWeight)
	counted := r.posted
	if counted-r.cursor > path.ShortBytes/path.MinWeight {
		counted = r.cursor + sampledRequests
	}
	i, fetches := r.cursor, false
	for ; i < counted && want < int64(most); i++ {
		w := r.sq.at(i)
		if r.isBlocked(i, w) || fetches && w.flags&Fence != 0 {
			break
		}
		fetches = fetches || w.class == classFetch
		if i < r.started {
			want += int64(w.end-max(r.next, w.first)) * int64(w.weight)
		} else if w.class != classLocal && !w.withdrawn() {
			packets, weight := r.measure(w)
			want += int64(packets) * int64(weight)
		}
	}
	if rest := int64(r.posted - counted); rest > 0 && i == counted {
		want += rest * max(want/int64(counted-r.cursor), path.MinWeight)
	}
	return int(min(want, int64(most)))
}

// isBlocked reports whether w, the request at index, waits for more than the window.
func (r *requester) isBlocked(index uint64, w *sendWQE) bool {
	if index >= r.started {
		return r.mustWaitToStart(w)
	}
	return w.err != nil || w.class == classFetch && r.next >= r.high && !r.mayFetch(w)
}

// Pull implements [path.Requester]. It sends from the cursor until something holds it back.
func (r *requester) Pull(granted *path.Turn) {
	t := &turn{Turn: granted}
	r.sendProbes(t)
	repaired := r.canSend() && r.sendLost(t)
	for repaired && r.canSend() && r.cursor < r.posted && !t.Over() && r.sendRequest(t) {
		r.cursor++
	}
	if r.resent > 0 {
		r.slot.Count(verbs.Retransmitted, r.resent)
		r.resent = 0
	}
	switch {
	case r.unaskedWeight == 0:
	case r.canWaitForACK(t):
		r.unaskedWeight, r.unaskedMessages, r.unhurried = 0, 0, true
	default:
		r.askForACK(t)
	}
	r.ahead.drop()
	r.retire()
	if r.draining && r.head == r.started {
		r.draining = false
		r.raise(EventSQDrained, nil)
	}
}

// sendRequest sends what it may of the request at the cursor, and reports whether that
// was the rest of it.
func (r *requester) sendRequest(t *turn) bool {
	w := r.sq.at(r.cursor)
	if r.cursor == r.started && !r.start(t, w) || w.err != nil {
		return false
	}
	if w.withdrawn() {
		w.end = w.first // it was the last to get packet numbers, so it can give them back
	}
	for r.next < w.end {
		if t.Over() || !r.sendPacket(t, w) || r.next+1 < w.end && !r.sendMiddles(t, w) {
			return false
		}
	}
	return true
}

// sendPacket sends packet next, which belongs to w, if it may.
func (r *requester) sendPacket(t *turn, w *sendWQE) bool {
	end := r.next + 1
	if w.class == classFetch {
		end = r.fetchEnd(t, w)
	}
	weight := int(end-r.next) * int(w.weight)
	if weight == 0 || !t.Fits(weight) || end-r.unacked > selective.MaxSpan {
		return false
	}
	if r.typ != RC {
		return r.sendUnreliable(t, w)
	}
	unaskedWeight, unaskedMessages := r.unaskedWeight+weight, r.unaskedMessages
	if end == w.end {
		unaskedMessages++
	}
	// An ACK must come well before the window or the send queue runs dry.
	ask := w.class == classFetch || r.opensPath() || 2*unaskedWeight >= r.window(t) || 2*uint64(unaskedMessages) >= r.sq.depth
	if !r.putRequest(t, w, r.next, end, ask) {
		return false
	}
	r.unaskedWeight, r.unaskedMessages = unaskedWeight, unaskedMessages
	r.launch(w, end)
	if ask {
		r.asked(t, r.next)
	}
	r.noteSent(w, end)
	t.Charge(weight)
	return true
}

// sendMiddles sends the packets of w that follow, up to one that needs a decision from sendPacket.
// They are most of a long message, and are cheaper to account for together. It reports false if
// the turn has room left but their data cannot be read now.
func (r *requester) sendMiddles(t *turn, w *sendWQE) bool {
	if w.class != classPush || r.typ != RC || r.next < r.high {
		return true
	}
	weight := int(w.weight)
	beforeAsking := (r.window(t)-1)/2 - r.unaskedWeight
	end := min(w.end-1, r.next+seq(min(t.Room(), beforeAsking)/weight), r.unacked+selective.MaxSpan)
	s := r.next
	for ; s < end && !t.Over() && r.putRequest(t, w, s, s+1, false); s++ {
		t.Charge(weight)
	}
	if s > r.next {
		r.unaskedWeight += int(s-r.next) * weight
		r.launch(w, s)
		r.noteSent(w, s)
	}
	return s >= end || t.Over()
}

// opensPath reports whether the next packet is the first on a path. That is the best one to
// time, since none of ours is queued ahead of it.
func (r *requester) opensPath() bool { return r.high == 0 && r.timing.LeastRTT == 0 }

// sendUnreliable is sendPacket for UC and UD, whose packets need no answer.
func (r *requester) sendUnreliable(t *turn, w *sendWQE) bool {
	end := r.next + 1
	if !r.putRequest(t, w, r.next, end, false) {
		return false
	}
	r.unacked, r.next, r.high = end, end, end
	return true
}

// noteSent moves next up to end, past packets of w.
func (r *requester) noteSent(w *sendWQE, end seq) {
	if r.next == r.unacked {
		r.waitFrom(r.now)
		r.leaving = true
	}
	if r.high == 0 {
		r.beganAt = r.now
	}
	if r.next < r.high {
		r.resent++
	} else if w.class == classFetch {
		r.fetches = append(r.fetches, end)
	}
	if w.op != Read {
		r.orderedEnd = max(r.orderedEnd, end)
	}
	r.next, r.high = end, max(r.high, end)
}

// window returns the most that this queue pair can hope to have in flight.
func (r *requester) window(t *turn) int {
	if r.caution > 0 {
		return min(r.caution, t.Window())
	}
	return t.Window()
}

// askForACK marks the last packet of a turn, since nothing may follow for a while.
func (r *requester) askForACK(t *turn) {
	if datagram := t.Last(); datagram != nil && r.next > r.unacked {
		link.SetAckReq(datagram)
		r.asked(t, r.next-1)
		return
	}
	// That packet left when the next one was begun, and the next one's data then could
	// not be read. So the latest packet that can still be read goes again, and asks.
	for i := min(r.cursor+1, r.started); i > r.head; i-- {
		w := r.sq.at(i - 1)
		last := min(w.end, r.next) - 1
		if w.err != nil || last < w.first {
			continue
		}
		if w.class == classFetch || r.putRequest(t, w, last, last+1, true) {
			break
		}
		if r.declined {
			return // the step that follows will ask
		}
	}
	r.unaskedWeight, r.unaskedMessages = 0, 0
}

// asked notes that packet s will be answered, and so can be timed.
func (r *requester) asked(t *turn, s seq) {
	r.unaskedWeight, r.unaskedMessages, r.unhurried = 0, 0, false
	p := r.at(s)
	p.timed, p.sentAt = true, t.Now()
	w := r.requestOf(s)
	p.full = uint64(s+1-w.first)*uint64(r.set.mtu) <= uint64(w.length)
}

// pieces returns how many pieces of one READ may be outstanding. A peer that was connected
// by hand may have a single slot, unless the application has named a depth.
func (r *requester) pieces() int {
	switch {
	case r.selective:
		return maxPieces
	case r.set.given&fieldInitiatorDepth == 0:
		return 1
	}
	return max(1, r.set.initiatorDepth)
}

// mayFetch reports whether another piece of w, which has started, may be asked for now.
func (r *requester) mayFetch(w *sendWQE) bool {
	switch {
	case r.selective:
		return len(r.fetches) < maxOpenPieces
	case r.pieces() == 1 && r.high > max(w.first, r.unacked):
		return false
	}
	return len(r.fetches) < r.set.initiatorDepth
}

// fetchEnd returns the end of the piece of w that starts at next, or next itself
// if none may be asked for yet.
func (r *requester) fetchEnd(t *turn, w *sendWQE) seq {
	if r.next < r.high {
		return r.resendEnd(t, w)
	}
	if !r.mayFetch(w) {
		return r.next
	}
	size := min(t.RequestSize(r.pieces()), r.window(t), selective.MaxSpan/2*int(w.weight))
	n := max(1, size/int(w.weight))
	if r.opensPath() && seq(n) < w.end-r.next {
		n = 1 // it takes several pieces in any case
	}
	// A batch has one size of packet, so the First goes with one Middle and the Last
	// alone. The Middles between had best fill their batches.
	const apart = 3
	full := link.Segments(packet.RCReadResponseMiddle.Len(r.set.mtu))
	if t.HasSmallSocket() && n > apart+full && seq(n) < w.end-r.next {
		n -= (n - apart) % full
	}
	return min(w.end, r.next+seq(n))
}

// resendEnd is fetchEnd for a piece that was asked for before. A standard responder has
// given it its bounds for good, or will once it arrives.
func (r *requester) resendEnd(t *turn, w *sendWQE) seq {
	if r.selective {
		return min(r.pieceEnd(r.next), r.next+seq(max(1, t.Room()/int(w.weight))))
	}
	return r.pieceEnd(r.next)
}

// pieceEnd returns the end of the outstanding fetch that covers s.
func (r *requester) pieceEnd(s seq) seq {
	if i, _ := slices.BinarySearch(r.fetches, s+1); i < len(r.fetches) {
		return r.fetches[i]
	}
	return s
}

// declines reports whether err only means that this step may not wait for the memory.
func (r *requester) declines(err error) bool {
	if err != nil && errors.Is(err, verbs.ErrWouldWait) {
		r.declined = true
		return true
	}
	return false
}
