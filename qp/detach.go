package qp

import (
	"time"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/packet"
)

// This file is how a connection that has been closed goes on delivering, without its program.

const (
	// An answer is overdue after so many round trips.
	overdueTrips = 4

	// On a slow link a flight takes far longer than the round trip of the short packets before it.
	// Until a higher rate is known, the link is taken to carry this many bytes a second.
	slowRate = 64 << 10

	// A window that takes longer than this was opened by round trips that were long too.
	longestFlight = 500 * time.Millisecond
)

func (o *owner) Progress() engine.Progress {
	p := engine.Progress{Count: o.shown.progress.Load()}
	if path := o.shown.getPath(); path != nil {
		view := path.View()
		flight := float64(o.shown.inFlight.Load()) / max(view.Rate, slowRate)
		p.Overdue = max(overdueTrips*view.RTT, min(time.Duration(flight*float64(time.Second)), longestFlight))
	}
	return p
}

// Detach ends the calls of Do and the receives, and keeps the peer away from all memory.
func (o *owner) Detach() {
	q := (*QP)(o)
	q.borrow()
	defer q.giveBack()
	if r := &q.m.resp; !r.detached && r.state != Err {
		q.receiveNow()
		r.detached, r.operation, r.lastRead.Length = true, 0, 0
		r.dropWork(engine.ErrDetached)
		close(q.detached)
	}
}

// ignores reports whether p, which is not the request that is expected next, must go unanswered.
// Only the answer to a SEND or WRITE that comes early or again touches no memory.
func (r *responder) ignores(p *packet.Packet) bool {
	op := p.Opcode.Operation()
	return r.detached && op != packet.OpSend && op != packet.OpWrite
}
