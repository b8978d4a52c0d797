package protocol

import (
	"encoding/binary"
	"time"

	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/internal/selective"
	"github.com/goroce/roce/internal/verbs"
	"github.com/goroce/roce/packet"
)

// This file is the part of the requester that takes responses and completes requests.

// runLimit is [Machine.RunLimit]. A run stops short of the end of a piece.
func (r *Requester) runLimit(p *packet.Packet) int {
	s := r.flight.unacked
	if p.PSN != r.psnOf(s) || r.reads.ends.Len() == 0 || r.early.len() > 0 || !r.host.Request(r.head).isRead() {
		return 1
	}
	return int(r.reads.ends.First() - 1 - s)
}

// receive handles an ACK, a NAK, or the result of a READ or an atomic.
func (r *Requester) receive(p *packet.Packet, datagram []byte, data verbs.Payloads, arrived time.Duration) {
	f := &r.flight
	s := f.unacked + Seq(p.PSN.Sub(r.psnOf(f.unacked)))
	r.evidence.noteResponse(p, s, f, r.reads.ends.All())
	plain, syndrome := p.Opcode == packet.RCAcknowledge, p.AETH.Syndrome
	// Any response vouches for the SENDs and WRITEs before it, and an ACK for its own too.
	through, hasRanges := s, false
	if plain && syndrome.IsACK() {
		through, hasRanges = s+1, r.flagsOf(datagram)&selective.Extended != 0
	}
	r.arrived = arrived
	switch {
	case hasRanges && !selective.Valid(p.Payload):
		drop(r.host, packet.DropBadResponse, "ascending ranges", len(p.Payload))
		return
	case s >= f.high || s < f.unacked && (!hasRanges || through < f.unacked):
		if !r.IsConnection || s < 0 || s >= f.high { // or else a probe has drawn a second answer
			drop(r.host, packet.DropStaleResponse, r.psnOf(f.unacked), p.PSN)
		}
		r.noteEcho()
		return
	case hasRanges && through+Seq(selective.Reach(p.Payload)) > f.high:
		drop(r.host, packet.DropBadResponse, "ranges of packets that were sent", p.PSN.Add(int(selective.Reach(p.Payload))))
		return
	case hasRanges:
		r.recovery = selectiveRepeat{}
		r.receiveRanges(p.Payload, through)
	case plain && !syndrome.IsACK() && !syndrome.IsRNR():
		r.host.Count(verbs.NAKsReceived, 1)
	}
	answersProbe := r.probe.open && (s == f.unacked || hasRanges && s > f.unacked)
	first := !r.probe.answered
	r.probe.answered = true
	if !r.acknowledgeUpTo(through) {
		if !r.stopped {
			r.receiveEarly(p, datagram, s, through)
		}
		return
	}
	switch {
	case !plain:
		r.receiveResult(p, data)
		r.catchUp()
		if answersProbe {
			r.probeAnswered(p.Opcode)
		}
	case syndrome.IsRNR():
		r.receiverNotReady(syndrome.RNRDelay())
	case syndrome == packet.NAKSequence:
		r.repairGap()
	case !syndrome.IsACK():
		r.Fail(r.explainNAK(syndrome))
	case f.hasReneged(through):
		r.goBack()
	case answersProbe && first:
		// The first probes are sent blind, so this may well answer the original. The next packet
		// has not asked for an ACK, and a probe with that one will tell.
		r.probe.due = f.unacked < f.next && !f.at(f.unacked).timed
	case answersProbe:
		r.probeAnswered(p.Opcode)
	}
}

// acknowledgeUpTo takes the packets before end as delivered. It reports false if a READ or an atomic
// among them still lacks its result, or the queue pair has failed.
func (r *Requester) acknowledgeUpTo(end Seq) bool {
	reach := end
	for i := r.head; r.reads.started > 0 && i < r.started; i++ {
		if w := r.host.Request(i); w.first >= end || w.Kind == ReadOrAtomic && w.end > w.first {
			reach = min(end, w.first)
			break
		}
	}
	if reach > r.flight.unacked {
		r.advance(reach)
	}
	return !r.stopped && r.flight.unacked >= end
}

// advance takes the packets before end as done with, and completes the requests that then are.
func (r *Requester) advance(end Seq) {
	f := &r.flight
	for s := f.unacked; s < min(end, f.next); s++ {
		r.land(s)
	}
	f.news.Carried += r.bytesUpTo(end)
	if f.unacked, f.next = end, max(f.next, end); f.unacked == f.next {
		r.clearFlight()
	}
	r.retire()
	r.progressed()
}

// bytesUpTo returns the size of the outstanding packets before end. Their weights will not do for that:
// all of a request's packets have the same, and a small socket lowers those of a READ.
func (r *Requester) bytesUpTo(end Seq) (bytes int) {
	for i, s := r.head, r.flight.unacked; s < end && i < r.started; i++ {
		w := r.host.Request(i)
		if w.end <= s {
			continue
		}
		last := min(end, w.end) - 1
		if bytes += path.Weight(r.sizeOf(w, s)); last > s {
			bytes += int(last-s-1)*path.Weight(r.MTU) + path.Weight(r.sizeOf(w, last))
		}
		s = w.end
	}
	return bytes
}

// land records that packet s has arrived.
func (r *Requester) land(s Seq) {
	if p := r.flight.land(s, r.arrived, r.Timing.LeastRTT); p != nil && r.probe.canTime(p, s, r.arrived, r.Timing.LeastRTT) {
		r.timePacket(p)
	}
	if r.flight.limit >= r.MaxInFlight {
		r.flight.limit = 0
	}
}

func (r *Requester) clearFlight() {
	r.flight.clear()
	r.early.clear(r.host, r.psnOf(r.flight.unacked))
}

// receiveResult handles the response that the oldest request is waiting for.
func (r *Requester) receiveResult(p *packet.Packet, data verbs.Payloads) {
	w, s := r.host.Request(r.head), r.flight.unacked
	offset := r.offsetOf(w, s)
	want, size := packet.OpReadResponse, 0
	switch w.Opcode {
	case packet.RCReadRequest:
		size = r.sizeOf(w, s)
	case packet.RCCompareSwap, packet.RCFetchAdd:
		want = packet.OpAtomicAcknowledge
		data = verbs.Payload(binary.NativeEndian.AppendUint64(r.reads.word[:0], p.AtomicAckETH.Original))
	}
	// A resumed READ may start over with a First, or go on with a Middle.
	if w.Kind != ReadOrAtomic || p.Opcode.Operation() != want || !p.AETH.Syndrome.IsACK() ||
		len(p.Payload) != size || !r.recovery.mayEndRead(r, p.Opcode.IsLast()) {
		drop(r.host, packet.DropBadResponse, w, p.Opcode)
		r.Fail(r.explainBadResponse(p, w, size))
		return
	}
	if err := r.host.Scatter(w, data, int(offset)); err != nil {
		r.Fail(&Error{LocalProtectionError, err})
		return
	}
	if s+1 == r.reads.ends.First() {
		r.reads.finishPiece()
	}
	r.advance(s + Seq(data.Parts()))
}

// receiveEarly takes a response to packet s, which vouches for all before through, while an earlier
// READ or atomic still lacks its result.
func (r *Requester) receiveEarly(p *packet.Packet, datagram []byte, s, through Seq) {
	f, plain := &r.flight, p.Opcode == packet.RCAcknowledge
	switch {
	case s >= f.next: // it answers what was sent before a rewind, and so is ahead of what was sent since
		r.noteEcho()
	case plain && !p.AETH.Syndrome.IsACK() || !r.recovery.keepsEarly(r):
	case plain:
		r.vouchFor(through)
		return
	case !f.at(s).response || r.early.has(s):
		drop(r.host, packet.DropStaleResponse, r.psnOf(f.unacked), p.PSN)
		return
	case r.early.put(r.host, s, f.withDataBefore(s), f.unacked, datagram):
		r.vouchFor(through)
		r.land(s)
		r.restartTimers()
		return
	}
	drop(r.host, packet.DropOutOfSequence, r.psnOf(f.unacked), p.PSN)
	r.recovery.droppedEarly(r, s, plain)
}

// vouchFor notes that the responder has carried out all the requests before end. The responses to
// those have been overtaken, if they have not arrived.
func (r *Requester) vouchFor(end Seq) {
	f := &r.flight
	for f.executed = max(f.executed, f.unacked); f.executed < end; f.executed++ {
		if p := f.at(f.executed); !p.response {
			r.land(f.executed)
		} else if !p.again {
			f.suspect(f.executed, r.now)
		}
	}
}

// catchUp goes on with what came from beyond a gap that has just been filled.
func (r *Requester) catchUp() {
	for f := &r.flight; !r.stopped && (f.executed > f.unacked || r.early.len() > 0); {
		r.acknowledgeUpTo(f.executed)
		datagram := r.early.take(f.unacked)
		if datagram == nil {
			return
		}
		var p packet.Packet
		_ = p.DecodeFromBytes(datagram, nil) // it succeeded when the packet arrived
		r.receiveResult(&p, verbs.Payload(p.Payload))
		recycle(r.host, datagram)
	}
}

// retire completes the requests that are done, in order.
func (r *Requester) retire() {
	for r.head < r.started {
		w := r.host.Request(r.head)
		if passed := min(r.flight.unacked, w.end); passed > w.first { // with a skew the second packet may be the longest
			r.evidence.largest = max(r.evidence.largest, r.sizeOf(w, w.first), r.sizeOf(w, min(w.first+1, passed-1)))
		}
		if w.Err == nil && w.end > r.flight.unacked {
			return
		}
		if !r.complete(w, w.Err) {
			r.Flush()
		}
	}
}

// Fail fails the oldest request, which has started, and flushes the others.
func (r *Requester) Fail(err *Error) {
	r.complete(r.host.Request(r.head), err)
	r.Flush()
}

// complete ends w, the oldest request, and reports whether it has succeeded.
func (r *Requester) complete(w *Request, err *Error) bool {
	if w.Kind == ReadOrAtomic && r.head < r.started {
		r.reads.started--
	}
	r.head++
	r.cursor, r.started = max(r.cursor, r.head), max(r.started, r.head)
	return r.host.Complete(w, err)
}

var flushed = &Error{Status: Flushed}

// Flush ends every request that has been posted.
func (r *Requester) Flush() {
	for r.head < r.posted {
		r.complete(r.host.Request(r.head), flushed)
	}
	r.flight.unacked, r.flight.next = r.flight.high, r.flight.high
	r.reads.ends.Drop(r.reads.ends.Len())
	r.clearFlight()
	r.unasked, r.rnr.until, r.probe.due, r.evidence.testDue = unasked{}, 0, false, false
}
