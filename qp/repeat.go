package qp

import (
	"sort"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/selective"
	"github.com/goroce/roce/packet"
)

// This file is the requester's side of selective repeat: it takes the responses and the
// news that come from beyond a gap, and sends again only what was lost.

// repeatsSelectively reports whether lost packets are sent again one by one. That spends no
// retry, so it is not for a queue pair that is meant to fail at its first loss.
func (r *requester) repeatsSelectively() bool { return r.selective && r.set.retries > 0 }

// receiveRanges takes the list of packets that the responder keeps beyond packet expected.
func (r *requester) receiveRanges(ranges []byte, expected seq) {
	delivered := r.news.Delivered
	for kept := range selective.Ranges(ranges) {
		r.receiveRange(expected+seq(kept.First), min(expected+seq(kept.End), r.next))
	}
	if r.news.Delivered > delivered {
		r.waitFrom(r.now)
	}
}

// receiveRange takes the packets from first up to end. Every ACK repeats the highest range,
// so what has landed of that is remembered and passed over.
func (r *requester) receiveRange(first, end seq) {
	landed := stretch{first: first, end: end}
	for s := first; s < end; s++ {
		switch {
		case s >= r.landed.first && s < r.landed.end:
			s = r.landed.end - 1
		case r.at(s).fetch:
			r.park(s)
			landed.first = s + 1
		default:
			r.land(s)
		}
	}
	if end >= r.landed.end {
		r.landed = landed
	}
}

// park notes that the request for response s has arrived, and so have overtaken those before it.
// That request is for the rest of its piece too.
func (r *requester) park(s seq) {
	p := r.at(s)
	if p.parked {
		return
	}
	if !p.again && r.newest.before(p.serial) {
		r.newest = p.serial
	}
	for end := min(r.pieceEnd(s), r.next); s < end; s++ {
		r.at(s).parked, r.at(s).timed = true, false
	}
}

// unparkUpToGap is called when the responder is known to have reached packet unacked. It has then
// answered all the requests that waited, up to the next one that may be missing.
func (r *requester) unparkUpToGap() {
	for s := r.unacked; s < r.next && (r.at(s).parked || r.at(s).fate == arrived); s++ {
		r.at(s).parked = false
	}
}

// receiveBeyondGap takes a response to packet s, which vouches for all before through,
// while an earlier fetch still lacks its result.
func (r *requester) receiveBeyondGap(p *packet.Packet, datagram []byte, s, through seq) {
	plain := p.Opcode == packet.RCAcknowledge
	// After going back, what was on its way is of no use, since it will all come again.
	usable := s < r.next && (!plain || p.AETH.Syndrome.IsACK()) && (r.selective || !r.repairing)
	switch {
	case !usable:
	case plain:
		r.vouchFor(through)
		return
	case !r.at(s).fetch || r.early.has(s):
		drop(r.common, packet.DropStaleResponse, r.psnOf(r.unacked), p.PSN)
		return
	case r.early.put(r.common, s, r.withPushesBefore(s), r.unacked, datagram):
		r.vouchFor(through)
		r.land(s)
		r.waitFrom(r.now)
		return
	}
	drop(r.common, packet.DropOutOfSequence, r.psnOf(r.unacked), p.PSN)
	if !r.selective || s < r.next && (plain || r.early.len() == 0) {
		r.repairGap()
	}
}

// withPushesBefore returns response s, with the packets of the WRITEs and SENDs just before it.
func (r *requester) withPushesBefore(s seq) stretch {
	first := s
	for first > r.unacked && !r.at(first-1).fetch {
		first--
	}
	return stretch{first: first, end: s + 1}
}

// vouchFor notes that the responder has carried out all the requests before end. The
// responses to those that are fetches have been overtaken, if they have not arrived.
func (r *requester) vouchFor(end seq) {
	for r.executed = max(r.executed, r.unacked); r.executed < end; r.executed++ {
		if p := r.at(r.executed); !p.fetch {
			r.land(r.executed)
		} else if !p.again {
			r.suspect(r.executed)
		}
	}
}

// catchUp goes on with what came from beyond a gap that has just been filled.
func (r *requester) catchUp() {
	for r.state != Err {
		r.acknowledgeUpTo(r.executed)
		datagram := r.early.take(r.unacked)
		if datagram == nil {
			return
		}
		var p packet.Packet
		engine.Decode(&p, datagram) // which succeeded when it arrived
		r.receiveResult(&p, r.sq.at(r.head))
		r.recycle(datagram)
	}
}

// hasReneged reports whether the responder, which expects packet s, said before that it
// had it. It may drop what it keeps, and the NAK that tells of that may have been lost.
func (r *requester) hasReneged(s seq) bool {
	return s >= r.executed && s < r.next && r.hasFate(s, arrived) && !r.at(s).fetch
}

// sendLost sends the packets that were lost, and reports whether that was all of them.
func (r *requester) sendLost(t *turn) bool {
	for r.losses.len() > 0 {
		s := r.losses.first()
		if !r.hasFate(s, lost) {
			r.losses.pop(1)
			continue
		}
		w := r.requestOf(s)
		if t.Over() || !t.Fits(int(w.weight)) {
			return false
		}
		end := r.lostEnd(t, w, s)
		if w.err != nil || !r.putRequest(t, w, s, end, true) {
			return false // if w has failed, nothing after it can take effect
		}
		r.losses.pop(int(end - s))
		for ; s < end; s++ {
			r.relaunch(s)
			t.Charge(int(w.weight))
		}
		r.resent++
		r.probeFrom = r.now
	}
	return true
}

// lostEnd returns the end of the lost packets, from s on, that one request can make up for.
func (r *requester) lostEnd(t *turn, w *sendWQE, s seq) seq {
	n := 1
	for w.op == Read && n < r.losses.len() && r.losses.all()[n] == s+seq(n) && s+seq(n) < w.end &&
		r.hasFate(s+seq(n), lost) && (n+1)*int(w.weight) <= t.Room() {
		n++
	}
	return s + seq(n)
}

// requestOf returns the request that packet s belongs to, which is outstanding.
func (r *requester) requestOf(s seq) *sendWQE {
	i := sort.Search(int(r.started-r.head), func(i int) bool { return r.sq.at(r.head+uint64(i)).end > s })
	return r.sq.at(r.head + uint64(i))
}

// readFlags returns the flags for a READ request.
func (r *requester) readFlags(s seq) selective.Flags {
	switch {
	case !r.selective:
		return 0
	case r.orderedEnd > r.unacked && s > r.unacked:
		return selective.Extended
	}
	return selective.Extended | selective.Unordered
}
