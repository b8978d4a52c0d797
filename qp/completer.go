package qp

import (
	"encoding/binary"
	"slices"

	"github.com/goroce/roce/internal/selective"
	"github.com/goroce/roce/internal/verbs"
	"github.com/goroce/roce/packet"
)

// This file is the part of the requester that takes responses and completes requests.

// receiveResponse handles an ACK, a NAK, or the result of a fetch.
func (r *requester) receiveResponse(p *packet.Packet, datagram []byte) {
	s := r.unacked + seq(p.PSN.Sub(r.psnOf(r.unacked)))
	r.noteResponse(p, s)
	plain, syndrome := p.Opcode == packet.RCAcknowledge, p.AETH.Syndrome

	// Any response vouches for the SENDs and WRITEs before it, and an ACK for its own too.
	through, hasRanges := s, false
	if plain && syndrome.IsACK() {
		through, hasRanges = s+1, r.flagsOf(datagram)&selective.Extended != 0
	}
	switch {
	case hasRanges && !selective.Valid(p.Payload):
		drop(r.common, packet.DropBadResponse, "ascending ranges", len(p.Payload))
		return
	case s >= r.high || s < r.unacked && (!hasRanges || through < r.unacked):
		if !r.set.isConnection || s < 0 || s >= r.high { // or else a probe has drawn a second answer
			drop(r.common, packet.DropStaleResponse, r.psnOf(r.unacked), p.PSN)
		}
		r.noteEcho()
		return
	case hasRanges && through+seq(selective.Reach(p.Payload)) > r.high:
		drop(r.common, packet.DropBadResponse, "ranges of packets that were sent", p.PSN.Add(int(selective.Reach(p.Payload))))
		return
	case hasRanges:
		r.selective = true
		r.receiveRanges(p.Payload, through)
	case plain && !syndrome.IsACK() && !syndrome.IsRNR():
		r.slot.Count(verbs.NAKsReceived, 1)
	}

	answersProbe, first := r.probing && (s == r.unacked || hasRanges && s > r.unacked), !r.answered
	if first {
		r.noteFirstAnswer()
	}
	if !r.acknowledgeUpTo(through) {
		if r.state != Err {
			r.receiveBeyondGap(p, datagram, s, through)
		}
		return
	}
	switch {
	case !plain:
		r.receiveResult(p, r.sq.at(r.head))
		if r.executed > r.unacked || r.early.len() > 0 {
			r.catchUp()
		}
		if answersProbe && r.selective && p.Opcode.IsFirst() && p.Opcode.IsLast() {
			r.probeAnswered()
		}
	case syndrome.IsACK():
		switch {
		case r.selective && r.hasReneged(through):
			r.resendAfterLoss()
		case answersProbe && first:
			// The first probes are sent blind, so this may well answer the original. The
			// next packet has not asked for an ACK, and a probe with that one will tell.
			r.probeDue = r.unacked < r.next && !r.at(r.unacked).timed
		case answersProbe:
			r.probeAnswered()
		}
	case syndrome.IsRNR():
		r.receiverNotReady(syndrome.RNRDelay())
	case syndrome == packet.NAKSequence:
		r.repairGap()
	default:
		r.failHead(r.explainNAK(syndrome))
	}
}

// acknowledgeUpTo takes the packets before end as delivered. It reports false if a
// fetch among them still lacks its result, or the queue pair has failed.
func (r *requester) acknowledgeUpTo(end seq) bool {
	if reach := r.firstFetched(end); reach > r.unacked {
		if r.advance(reach); r.state != Err {
			r.progressed()
		}
	}
	return r.state != Err && r.unacked >= end
}

// firstFetched returns the oldest packet that only its own response can acknowledge, or end if
// there is none before that.
func (r *requester) firstFetched(end seq) seq {
	for i := r.head; r.fetching > 0 && i < r.started && r.sq.at(i).first < end; i++ {
		if w := r.sq.at(i); w.class == classFetch && w.end > w.first {
			return w.first
		}
	}
	return end
}

// advance moves unacked up to end, and completes the requests that are then done.
func (r *requester) advance(end seq) {
	for s := r.unacked; s < min(end, r.next); s++ {
		r.land(s)
	}
	r.unacked, r.next = end, max(r.next, end)
	if r.unacked == r.next {
		r.clearFlight()
	}
	r.retire()
}

// receiveResult handles the response that w, the oldest request, is waiting for.
func (r *requester) receiveResult(p *packet.Packet, w *sendWQE) {
	data, offset := p.Payload, uint32(r.unacked-w.first)*uint32(r.set.mtu)
	want, size := packet.OpReadResponse, 0
	switch w.op {
	case Read:
		size = int(min(w.length-offset, uint32(r.set.mtu)))
	case CompareSwap, FetchAdd:
		want = packet.OpAtomicAcknowledge
		data = binary.NativeEndian.AppendUint64(r.word[:0], p.AtomicAckETH.Original)
	}
	// A resumed READ may start over with a First, or go on with a Middle. Selective repeat
	// asks for parts, which may end anywhere.
	if w.class != classFetch || p.Opcode.Operation() != want || !p.AETH.Syndrome.IsACK() ||
		len(p.Payload) != size || !r.selective && p.Opcode.IsLast() != (r.unacked+1 == r.fetches[0]) {
		drop(r.common, packet.DropBadResponse, w.op, p.Opcode)
		r.failHead(r.explainBadResponse(p, w, size))
		return
	}
	if err := r.storeResult(w, int(offset), data); err != nil {
		r.failHead(&Error{Status: LocalProtectionError, Cause: err})
		return
	}
	if r.unacked+1 == r.fetches[0] {
		r.fetches = slices.Delete(r.fetches, 0, 1)
	}
	r.advance(r.unacked + 1)
	r.progressed()
}

// storeResult copies data into w's buffers, unless their owner has taken them back.
func (r *requester) storeResult(w *sendWQE, offset int, data []byte) error {
	w.lock()
	defer w.unlock()
	if w.abandoned() {
		return nil
	}
	return r.store(w, offset, data)
}

// retire completes the requests that are done, in order.
func (r *requester) retire() {
	for r.head < r.started {
		switch w := r.sq.at(r.head); {
		case w.err != nil:
			r.failHead(w.err)
		case w.end > r.unacked:
			r.noteSizePassed(w)
			return
		case w.doomed:
			r.failHead(&Error{Status: Status(w.rare.fault.Status), Cause: errInjected})
		default:
			r.noteSizePassed(w)
			r.completeHead(w, nil)
		}
	}
}

// failHead fails the oldest request, and with it the send queue.
func (r *requester) failHead(err *Error) {
	w := r.sq.at(r.head)
	if w.doomed && w.rare.fault.Struck != nil {
		w.rare.fault.Struck()
	}
	err.Sent = w.sent
	if r.typ == RC {
		r.fail(err)
	} else {
		r.setState(SQE, err)
	}
	r.completeHead(w, err)
	r.flush()
}

// completeHead ends w, the oldest request, with success if err is nil.
func (r *requester) completeHead(w *sendWQE, err *Error) {
	if w.class == classFetch && r.head < r.started {
		r.fetching--
		r.behind.drop()
	}
	if c := w.call; c != nil {
		if c.completeOldest(w, err) {
			r.results.calls = append(r.results.calls, c)
			r.results.any = true
		}
	} else {
		if err != nil || w.flags&Signaled != 0 {
			r.complete(&r.results.sends, Completion{ID: w.id, Op: opcodes[w.op].completion, Len: int(w.length)}, false, err)
		}
		w.release()
	}
	r.head++
	r.cursor, r.started = max(r.cursor, r.head), max(r.started, r.head)
}

// flush ends every posted request, because of the queue pair's failure.
func (r *requester) flush() {
	for r.head < r.posted {
		w := r.sq.at(r.head)
		r.completeHead(w, &Error{Status: Flushed, Sent: w.sent, Cause: r.cause})
	}
	r.unacked, r.next, r.fetches = r.high, r.high, nil
	r.unaskedWeight, r.draining = 0, false
	r.clearFlight()
	r.rnrUntil, r.probeDue, r.smallTestDue = 0, false, false
}
