package qp

import (
	"errors"
	"fmt"
	"time"

	"go.uber.org/zap"
)

// This file is a requester whose peer keeps answering that it has no receive.

const (
	// The pause between tries grows to this share of the wait so far, so a peer that resumes has
	// its message at most that much later.
	starvedPauseShare = 8
	maxStarvedPause   = 250 * time.Millisecond

	// A wait is worth telling of from this length on.
	starvedAfter = 100 * time.Millisecond
	warnAfter    = time.Second
)

var errNotReceiving = errors.New("the peer is not receiving its messages, and all that follows them waits")

// A starvation is a run of RNR NAKs for one packet.
type starvation struct {
	going, warned bool
	began         time.Duration
}

// pauseFor takes an RNR NAK that asks for a delay, and returns how long to wait.
func (r *requester) pauseFor(delay time.Duration) time.Duration {
	s := &r.starved
	if !s.going {
		*s = starvation{going: true, began: r.now}
	}
	waited := r.now - s.began
	if waited >= starvedAfter {
		r.shown.starved.Store(true)
	}
	if waited >= warnAfter && !s.warned {
		s.warned = true
		r.slot.Engine.Log.Warn("the peer is not receiving", zap.Stringer("qp", r.slot.QPN), zap.Stringer("peer", r.set.peer.Addr))
	}
	if !r.set.isConnection || r.rnrLeft != RNRForever { // whoever connects by hand or counts the tries reckons with their pace
		return delay
	}
	return max(delay, min(waited/starvedPauseShare, maxStarvedPause))
}

func (r *requester) endStarvation() {
	if r.starved.going {
		r.starved.going = false
		r.shown.starved.Store(false)
	}
}

// explainWait adds to the error of a context what has kept its requests waiting, if that is known.
func (q *QP) explainWait(err error) error {
	if q.shown.starved.Load() {
		return fmt.Errorf("%w (%w)", err, errNotReceiving)
	}
	return err
}
