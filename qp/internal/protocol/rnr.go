package protocol

import (
	"time"

	"github.com/goroce/roce/internal/verbs"
)

// This file is a requester whose peer answers "receiver not ready" (RNR).

// On a connection, the pause between tries grows to this share of the wait so far, so a peer that
// resumes has its message at most that much later.
const (
	rnrPauseShare = 8
	maxRNRPause   = 250 * time.Millisecond
)

// An rnrWait is a run of RNR NAKs for one packet.
type rnrWait struct {
	naks         int
	began, until time.Duration // the first, and the end of the pause after the latest
	waited       time.Duration // from the first to the latest
	asked        time.Duration // the delay that the latest asked for
}

func (w *rnrWait) holds(now time.Duration) bool { return now < w.until }

// NotReady returns for how long the peer has had no receive for the oldest packet, and the delay that
// it last asked for. Both are 0 if it has not said so.
func (r *Requester) NotReady() (waited, asked time.Duration) { return r.rnr.waited, r.rnr.asked }

// receiverNotReady waits out an RNR NAK for the oldest packet. Meanwhile the queue pair holds none of
// the path's window.
func (r *Requester) receiverNotReady(delay time.Duration) {
	w := &r.rnr
	if w.asked = delay; w.holds(r.now) {
		return
	}
	r.host.Count(verbs.RNRWaits, 1)
	if w.naks++; w.naks == 1 {
		w.began = r.now
	}
	w.waited = r.now - w.began
	switch forever := r.RNRRetries == RNRForever; {
	case !forever && w.naks > r.RNRRetries:
		r.Fail(errorf(RNRRetryExceeded, "no receive was posted at the peer: it sent %d RNR NAKs in a row for PSN %v", w.naks, r.psnOf(r.flight.unacked)))
		return
	case forever && r.IsConnection: // whoever connects by hand or counts the tries reckons with their pace
		delay = max(delay, min(w.waited/rnrPauseShare, maxRNRPause))
	}
	// The peer is alive, so the retries start over. rxe follows this NAK with a sequence NAK, which
	// repairing keeps from counting.
	r.retry.spent, r.retry.repairing, r.probe.count, w.until = 0, true, 0, r.now+delay
	r.restart()
}
