package qp

import (
	"time"

	"github.com/goroce/roce/packet"
)

// This file is how a connection that has been closed goes on delivering without its program, and
// tells whether that still gets anywhere.

// closedDelay is the longest that an RNR NAK can ask for, and so what a detached responder does.
var closedDelay = packet.RNRNAK(time.Hour).RNRDelay()

// isClosedToo reports whether an RNR NAK shows that both ends are detached, and would wait for each
// other in vain. A standard peer means nothing by the delay.
func (r *requester) isClosedToo(delay time.Duration) bool {
	return r.detached && r.selective && delay == closedDelay
}

// ignores reports whether p, which is not the request that is expected next, must go unanswered.
// Only the answer to a SEND or WRITE that comes early or again touches no memory.
func (r *responder) ignores(p *packet.Packet) bool {
	op := p.Opcode.Operation()
	return r.detached && op != packet.OpSend && op != packet.OpWrite
}
