package qp

import "time"

// replyTime is how soon an application that answers messages is expected to.
const replyTime = 20 * time.Microsecond

// An ackHold decides whether an ACK should wait to share a send with the application's
// reply, which saves each end a trip through the kernel. It waits only if the last
// message was answered promptly.
type ackHold struct {
	owedAt   time.Duration // when the latest ACK became due
	holding  bool          // that ACK is still waiting
	replying bool          // the application has been answering within replyTime
}

func (h *ackHold) notePost(now time.Duration) { h.replying = now-h.owedAt < replyTime }

// holdACK reports whether the ACK that is owed can be left for a later step, which it
// then arranges. One that has other packets to travel with goes now.
func (q *QP) holdACK() bool {
	h, m := &q.ack, &q.m
	if m.resp.ackDue() != 0 {
		return !q.flow.Unsent()
	}
	wasHolding := h.holding
	if !wasHolding {
		h.owedAt = m.now
	}
	left := h.owedAt + replyTime - m.now
	if left <= 0 {
		h.replying = false
	}
	h.holding = h.replying && m.resp.canDelayACK() && !q.flow.Unsent() && q.task.WakeSoon(left)
	if wasHolding && !h.holding {
		q.task.CancelWakeSoon()
	}
	return h.holding
}
