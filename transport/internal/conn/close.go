package conn

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/goroce/roce/internal/chans"
	"github.com/goroce/roce/internal/engine"
)

// This file is the orderly end of a connection. It has up to three stages: the peer acknowledges
// what this end has sent, this end finishes what the peer has begun, and the connection is released.

const (
	// A peer does not count as silent sooner than a busy host may take to run it.
	leastSilence = 100 * time.Millisecond

	// stallLimit is how long a closed connection goes on while its peer takes nothing.
	stallLimit = 2 * time.Minute

	// serveTimeout is how long an operation of the peer may make no progress. It outlasts the
	// retries of a peer with default settings.
	serveTimeout = 10 * time.Second

	// readQuiet is the least silence after which a peer's READ counts as over. The peer may ask for
	// a long READ in pieces, and asks again for responses that were lost. Nothing in the protocol
	// tells this end that the peer has asked for the last time.
	readQuiet = 250 * time.Millisecond
)

var (
	// ErrUndelivered is transport.ErrUndelivered.
	ErrUndelivered = errors.New("data may not have been delivered")

	// ErrUnderWay is why a Close has returned before its data was acknowledged.
	ErrUnderWay = errors.New("the peer is silent, and the data is still under way")

	errStalled = fmt.Errorf("the peer has taken nothing for %v", stallLimit)
)

// A Closer is a connection as its end sees it. Each method may be called again, from any goroutine.
type Closer interface {
	// Flush refuses further calls. It returns a channel that is closed once the peer has
	// acknowledged all that was sent, or never will.
	Flush() <-chan struct{}

	// Progress tells whether that data is getting through.
	Progress() engine.Progress

	// Release disconnects and frees everything, and returns an error if data is left undelivered.
	// If the flush was not waited for, gaveUp says why.
	Release(gaveUp error) error
}

// Close is [Deliver], except that it calls silent once the peer has taken nothing for a few round
// trips. If that reports true, Close returns its error and leaves the rest to the background.
func Close(c Closer, silent func() (leave bool, err error)) error {
	if !AwaitWhileMoving(c.Flush(), c.Progress) {
		if leave, err := silent(); leave {
			go Deliver(c) //nolint:errcheck // only a shutdown can still report it
			return err
		}
	}
	return Deliver(c)
}

// Deliver flushes c and releases it. It gives up after two minutes without progress.
func Deliver(c Closer) error {
	if !awaitWhileMoving(c.Flush(), c.Progress, stallLimit) {
		return c.Release(errStalled)
	}
	return c.Release(nil)
}

// Await waits until done is closed. It returns ctx's error only if done is still open.
func Await(ctx context.Context, done <-chan struct{}) error {
	select {
	case <-done:
	case <-ctx.Done():
	}
	if chans.IsReady(done) {
		return nil
	}
	return ctx.Err()
}

// AwaitWhileMoving waits until done is closed. It returns false as soon as progress is overdue.
func AwaitWhileMoving(done <-chan struct{}, progress func() engine.Progress) bool {
	return awaitWhileMoving(done, progress, leastSilence)
}

// awaitWhileMoving sleeps until the silence could have grown too long, so progress wakes nobody.
func awaitWhileMoving(done <-chan struct{}, progress func() engine.Progress, least time.Duration) bool {
	began, wait, overdue := time.Now(), least, false
	for !chans.IsReady(done) {
		select {
		case <-done:
			return true
		case <-time.After(wait):
		}
		p := progress()
		limit := min(max(least, p.Overdue), stallLimit)
		wait = limit - min(p.Silence, time.Since(began))
		if overdue && wait <= 0 {
			return false
		}
		// It may be this process that has paused. So there is a second look, which comes the later
		// the more the first one was late.
		if overdue = wait <= 0; overdue {
			wait = min(leastSilence/8-wait, limit)
		}
	}
	return true
}

// FinishServing lets the peer of q begin no new operation, and returns when those that it has begun
// are over. It fails if one of them is cut off, stalls, or is under way when ctx ends. If it may
// post on q, it can tell that a READ is over however long the path is, which a fixed wait cannot.
func FinishServing(ctx context.Context, q engine.Connection, mayPost bool) error {
	var flushed uint64 // the peer has received all responses to so many READs
	for {
		s := q.WindDown()
		until, limit, failure := engine.ReadOver, readQuiet, error(nil)
		switch {
		case s.Busy && s.Unreliable: // the rest of the message may just have been lost
			until = engine.Served
		case s.Busy:
			until, limit, failure = engine.Served, serveTimeout, fmt.Errorf("an operation of the peer made no progress for %v", serveTimeout)
		case !s.ReadMayGoOn:
			return s.CutOff
		case s.Reads == flushed:
		case mayPost && s.Silence < serveTimeout:
			if flushed = s.Reads; q.Flush(ctx) != nil && ctx.Err() != nil {
				return underWay(ctx)
			}
			continue
		default: // another piece is likely until the silence is clearly longer than those between the others
			limit += 2 * s.ReadGap
		}
		switch {
		case s.Silence >= limit:
			return failure
		case ctx.Err() != nil && (failure != nil || !s.Busy && s.Reads != flushed && s.Silence <= 2*s.ReadGap):
			return underWay(ctx)
		case ctx.Err() != nil:
			return nil
		}
		select {
		case <-q.When(until):
		case <-time.After(limit - s.Silence):
		case <-ctx.Done():
		}
	}
}

func underWay(ctx context.Context) error {
	return fmt.Errorf("an operation of the peer was under way: %w", ctx.Err())
}
