package perftest

import (
	"context"
	"errors"
	"time"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
)

// A latencyRun is the state of a latency test at one size. Each round is one request, or one message and its
// answer.
type latencyRun struct {
	*lane
	side        *Side
	completions [8]qp.Completion
	lastByte    [1]byte

	start  time.Time
	rounds int64
	ended  time.Duration // when the last round ended, measured from start
	rtt    *Latencies
}

// marks holds every byte value at its own index. In write_lat, the peer detects a WRITE by its last byte, the
// mark, which changes each round. A message takes that byte from here, so that no memory changes under a
// request that is outstanding.
var marks = func() (all [256]byte) {
	for i := range all {
		all[i] = byte(i)
	}
	return all
}()

var errTimeUp = errors.New("time is up")

// timeRounds runs a latency test at one size.
func (s *Side) timeRounds(ctx context.Context, size int) (Result, error) {
	r := &latencyRun{lane: s.lanes[0], side: s, rtt: new(Latencies), start: time.Now()}
	play := r.solo
	if s.Config.pingPong() {
		play = r.pingPong
	}
	err := play(ctx, size)
	result := newResult(size, r.rounds, r.ended)
	result.RTT = r.rtt
	return result, err
}

// pace has the client wait for its next turn to post, and returns how long that took.
func (r *latencyRun) pace(ctx context.Context) (time.Duration, error) {
	c := &r.side.Config
	if !r.side.isClient || c.Interval == 0 && c.Gap == 0 {
		return 0, nil
	}
	began := time.Now()
	select {
	case <-time.After(c.Gap + max(0, time.Duration(r.rounds)*c.Interval-began.Sub(r.start))):
	case <-ctx.Done():
	}
	return time.Since(began), ctx.Err()
}

// note records the duration of the round that has just ended, unless the round overlaps a Config.Margin.
func (r *latencyRun) note(began time.Duration) {
	c := &r.side.Config
	if c.Duration > 0 && c.Margin > 0 && (began < c.Margin || r.ended > c.Duration-c.Margin) {
		return
	}
	if r.rtt.add(r.ended - began); c.KeepSamples {
		r.rtt.Samples = append(r.rtt.Samples, r.ended-began)
	}
}

// endRound counts a round, and reports whether another is due.
func (r *latencyRun) endRound() bool {
	r.ended = time.Since(r.start)
	r.rounds++
	r.side.done.Store(r.rounds)
	if c := &r.side.Config; c.Duration > 0 {
		return r.ended < c.Duration
	}
	return r.rounds < int64(r.side.Config.Iters)
}

// solo times each request from its post to its completion.
func (r *latencyRun) solo(ctx context.Context, size int) error {
	r.begin(size, r.side.Config.count(), 1)
	for more := true; more; {
		if _, err := r.pace(ctx); err != nil {
			return err
		}
		began := time.Since(r.start)
		if err := r.post(1); err != nil {
			return err
		}
		if err := r.drainTo(ctx, 0); err != nil {
			return err
		}
		more = r.endRound()
		r.note(began)
	}
	return nil
}

// pingPong times each message from its post to the peer's answer. With a Duration
// each end stops by its own clock, as the stock tools do, so an answer may never come.
func (r *latencyRun) pingPong(ctx context.Context, size int) error {
	c := &r.side.Config
	r.begin(size, c.count(), r.depth/signalsPerQueue)
	if c.Duration > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, c.Duration, errTimeUp)
		defer cancel()
	}
	play := r.answer
	if opens := r.side.isClient != (c.Test == WriteLat); opens { // write_lat's server writes first
		play = r.open
	}
	err := play(ctx)
	if err == nil && c.Duration == 0 {
		err = r.drainTo(ctx, 0)
	}
	if errors.Is(err, context.DeadlineExceeded) && errors.Is(context.Cause(ctx), errTimeUp) {
		if err = nil; r.rtt.count == 0 {
			err = errors.New("the time was up before a round trip could be measured")
		}
	}
	return err
}

// open is the loop of the end that sends first. Its first round is not timed,
// since that waits for the peer to start.
func (r *latencyRun) open(ctx context.Context) error {
	for more := true; more; {
		if _, err := r.pace(ctx); err != nil {
			return err
		}
		began := time.Since(r.start)
		if err := r.send(ctx); err != nil {
			return err
		}
		if err := r.await(ctx); err != nil {
			return err
		}
		if more = r.endRound(); r.rounds > 1 {
			r.note(began)
		}
	}
	return nil
}

// answer is the loop of the end that receives first.
func (r *latencyRun) answer(ctx context.Context) error {
	for more := true; more; {
		if err := r.await(ctx); err != nil {
			return err
		}
		paused, err := r.pace(ctx)
		if err != nil {
			return err
		}
		began := r.ended + paused
		if err := r.send(ctx); err != nil {
			return err
		}
		if more = r.endRound(); r.rounds > 1 {
			r.note(began)
		}
	}
	return nil
}

// send posts this round's message, without waiting for the last one's completion.
func (r *latencyRun) send(ctx context.Context) error {
	if err := r.drainTo(ctx, r.depth-1); err != nil {
		return err
	}
	if r.marked {
		r.sgl = [2]mr.Span{mr.Bytes(r.message(r.posted, r.size-1)), mr.Bytes(marks[r.mark():][:1])}
		r.wr[0].SGL = r.sgl[:]
	}
	return r.post(1)
}

// mark returns the last byte of this round's two messages.
func (r *latencyRun) mark() byte { return byte(r.rounds + 1) }

// await waits for the peer's message of this round.
func (r *latencyRun) await(ctx context.Context) (err error) {
	if r.marked {
		return r.awaitMark(ctx)
	}
	for r.received == r.answered && err == nil {
		err = r.reap(ctx)
	}
	r.answered++
	return err
}

func (r *latencyRun) awaitMark(ctx context.Context) (err error) {
	for landed := false; !landed; landed = r.lastByte[0] == r.mark() {
		if r.writes, err = r.exposed.WaitWrite(ctx, r.writes); err != nil {
			return err
		}
		if _, err = r.exposed.ReadAt(r.lastByte[:], int64(r.size-1)); err != nil {
			return err
		}
	}
	if r.verify {
		r.exposed.Do(func(buf []byte) { err = r.compare(r.answered, buf[:r.size-1]) })
	}
	r.answered++
	return err
}

// drainTo waits until at most the given number of requests are outstanding.
func (r *latencyRun) drainTo(ctx context.Context, outstanding uint64) (err error) {
	for r.posted-r.done > outstanding && err == nil {
		err = r.reap(ctx)
	}
	return err
}

// reap waits for completions, of requests or of receives, and handles them.
func (r *latencyRun) reap(ctx context.Context) error {
	n, err := r.side.sendCQ.Wait(ctx, r.completions[:])
	for i := 0; i < n && err == nil; i++ {
		switch c := &r.completions[i]; {
		case c.Err != nil:
			err = c.Err
		case c.Op&qp.CompletedRecv != 0:
			err = r.accept(c)
		default:
			_, err = r.retire(c)
		}
	}
	return err
}
