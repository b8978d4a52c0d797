package transport

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/goroce/roce/internal/backoff"
	"github.com/goroce/roce/internal/engine"
)

// This file is how a graceful shutdown waits for the operations that a peer has begun.

const (
	// finishPatience is how long such an operation may make no progress. It outlasts the
	// retries of a peer with default settings.
	finishPatience = 10 * time.Second

	// readQuiet is the least silence after which a peer's READ counts as over. The peer may ask for
	// a long READ in pieces, and asks again for responses that were lost. Nothing in the protocol
	// tells this end that the peer has asked for the last time.
	readQuiet = 250 * time.Millisecond
)

// A finisher waits for the operations that the peer of one queue pair has begun.
type finisher struct {
	owner engine.Owner

	// ping, if set, returns once the peer has received all that was sent before. It shows that a
	// READ is over however long the path is, which a fixed wait cannot.
	ping func(context.Context) error
}

// wait lets the peer begin no new operation, and returns when those that it has begun are
// over. It fails if one of them is cut off, stalls, or is under way when ctx ends.
func (f finisher) wait(ctx context.Context) error {
	for {
		last, err := f.awaitPause(ctx)
		if err != nil || !last.ReadMayGoOn {
			return err
		}
		if over, err := f.confirmReadIsOver(ctx, last); over || err != nil {
			return err
		}
	}
}

// awaitPause waits until no message is partly received, and no reply partly sent.
func (f finisher) awaitPause(ctx context.Context) (engine.Service, error) {
	s := f.owner.WindDown()
	err := backoff.Until(ctx, func() (bool, error) {
		s = f.owner.WindDown()
		return !s.Busy || s.Silence >= finishPatience || s.Unreliable && s.Silence >= readQuiet, nil
	})
	switch {
	case !s.Busy || s.Unreliable: // the rest of an unreliable message may just have been lost
		return s, s.CutOff
	case err != nil:
		return s, underWay(err)
	}
	return s, fmt.Errorf("an operation of the peer made no progress for %v", finishPatience)
}

// confirmReadIsOver waits for signs that the peer will ask for no further piece of its last READ.
// It reports false if the peer does ask for one.
func (f finisher) confirmReadIsOver(ctx context.Context, last engine.Service) (bool, error) {
	// Another piece is likely until the peer has answered a ping, or has been silent for clearly
	// longer than it was between the earlier pieces.
	likelyFor := 2 * last.ReadGap
	if f.ping != nil && last.Silence < finishPatience {
		likelyFor = 0
		if err := f.ping(ctx); err != nil && ctx.Err() != nil {
			return false, underWay(ctx.Err())
		}
	}
	s := f.owner.WindDown()
	goesOn := func() bool { return s.Busy || s.Reads != last.Reads }
	err := backoff.Until(ctx, func() (bool, error) {
		s = f.owner.WindDown()
		return goesOn() || !s.ReadMayGoOn || s.Silence >= likelyFor+readQuiet, nil
	})
	if err != nil && (goesOn() || s.ReadMayGoOn && s.Silence <= likelyFor) {
		return false, underWay(err)
	}
	return !goesOn(), s.CutOff
}

func underWay(cause error) error {
	return fmt.Errorf("an operation of the peer was under way: %w", cause)
}

// finishAll is [finisher.wait] for all of a device's queue pairs.
func (d *Device) finishAll(ctx context.Context) (failure error) {
	owners := d.eng.Owners()
	for _, o := range owners {
		o.WindDown() // all begin now, so that their waits overlap
	}
	for _, o := range owners {
		failure = cmp.Or(failure, finisher{owner: o}.wait(ctx))
	}
	return failure
}
