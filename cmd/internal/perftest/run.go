package perftest

import (
	"context"
	"errors"
	"fmt"
	"math"
	"sync"
	"time"

	"github.com/goroce/roce/cmd/internal/handshake"
	"github.com/goroce/roce/cmd/internal/stall"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
)

// reorderWindow is how long after a record the packets that were sent before it may still arrive.
const reorderWindow = 200 * time.Millisecond

// Run runs the test and closes its connections. It calls report for each size whose figures this end learns. If ctx
// ends early, it reports what it has measured so far. Calls of report may come from another goroutine, but
// never overlap. An Infinite run ends without an error when ctx ends, or when the peer leaves.
func (s *Side) Run(ctx context.Context, report func(Result)) error {
	defer s.channel.close()
	var helpers sync.WaitGroup
	defer helpers.Wait()
	var reporting sync.Mutex
	s.interrupted, s.report = ctx, func(r Result) {
		reporting.Lock()
		defer reporting.Unlock()
		report(r)
	}
	if s.Config.Infinite && (s.isClient || s.Config.Bidirectional) {
		ctx = context.WithoutCancel(ctx) // so that this end can still take leave of its peer
	}
	running, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	if s.recvCQ != nil {
		s.receiver = &receiver{arrived: make(chan struct{}, 1), meter: meter{start: time.Now()}}
		helpers.Go(func() {
			// A receive fails with Flushed when the peer disconnects. That is no error here, since the
			// disconnection may overtake the peer's last record.
			if err := s.receive(running); !errors.Is(err, qp.Flushed) {
				stop(err)
			}
		})
	}
	unreported, err := s.runSizes(running)
	if err == nil {
		err = s.finish(running)
	}
	isOver := s.Config.Infinite && (ctx.Err() != nil || errors.Is(err, handshake.ErrHungUp) || errors.Is(err, transport.ErrClosedByPeer))
	if (ctx.Err() != nil || isOver || !s.isClient && !s.Config.Test.Latency()) && unreported.Iters > 0 {
		s.report(unreported)
	}
	if isOver {
		return nil
	}
	return s.explain(running, err)
}

// explain replaces an error with the one that led to it, if this end knows that.
func (s *Side) explain(ctx context.Context, err error) error {
	if err == nil {
		return nil
	}
	for _, l := range s.lanes {
		if cause := l.qp.Err(); misfit(cause) {
			return fmt.Errorf("%w; %s", cause, sameOptions)
		}
	}
	return stall.Cause(ctx, err)
}

// misfit reports whether err means that a request did not fit the buffer that it was aimed at, which suggests
// that the two ends have different options.
func misfit(err error) bool {
	return errors.Is(err, qp.RemoteAccessError) || errors.Is(err, qp.RemoteInvalidRequest) ||
		errors.Is(err, qp.LocalAccessError) || errors.Is(err, qp.LocalLengthError)
}

// runSizes runs every size, with the records in the stock tools' order. With an error it returns the result
// that had been measured but not yet reported.
func (s *Side) runSizes(ctx context.Context) (r Result, err error) {
	c := s.Config
	if !s.isClient && !c.consumes() && !c.symmetric() && !c.Verify {
		if c.Test.Latency() {
			return Result{}, nil
		}
		return s.lend(ctx)
	}
	for _, size := range s.sizes {
		if r, err = s.runSize(ctx, size); err != nil {
			return r, err
		}
		if (s.isClient || c.symmetric() || c.consumes() && !c.Test.Latency()) && !c.Infinite {
			s.report(r)
		}
	}
	if c.Test.Latency() || c.consumes() || c.Bidirectional {
		return Result{}, nil
	}
	if r, err = s.tradeLastReport(ctx, r); err == nil && !s.isClient {
		s.report(r)
	}
	return Result{}, err
}

func (s *Side) tradeLastReport(ctx context.Context, ours Result) (Result, error) {
	if err := s.barrier(ctx); err != nil {
		return Result{}, err
	}
	return s.swapReports(ctx, ours)
}

func (s *Side) runSize(ctx context.Context, size int) (r Result, err error) {
	c := s.Config
	if s.receiver != nil {
		s.receiver.restart(s.newMeter(size))
	}
	if c.consumes() || c.Bidirectional && !c.Infinite || c.Verify {
		if err := s.barrier(ctx); err != nil {
			return r, err
		}
	}
	if r, err = s.measure(ctx, size); err != nil {
		return r, err
	}
	if c.Verify && !c.pingPong() {
		if err := s.confirm(ctx, r.Iters); err != nil {
			return r, err
		}
	}
	if c.Test == WriteBW && c.AllSizes && c.WithImm || c.Bidirectional && c.AllSizes && c.Test != SendBW {
		if err := s.barrier(ctx); err != nil {
			return r, err
		}
	}
	if c.Bidirectional && !c.Infinite {
		if r, err = s.addOtherDirection(ctx, r); err != nil {
			return r, err
		}
	}
	if c.Test == SendBW && c.AllSizes {
		err = s.barrier(ctx)
	}
	return r, err
}

// measure plays this end's part at one size.
func (s *Side) measure(ctx context.Context, size int) (r Result, err error) {
	var helpers sync.WaitGroup
	defer helpers.Wait()
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	active := s.isClient || s.Config.symmetric()
	if s.Config.Progress != nil && (active || s.receiver != nil) {
		s.done.Store(0)
		helpers.Go(func() { s.showProgress(ctx, size, active) })
	}
	if !active {
		return s.serve(ctx, size)
	}
	helpers.Go(func() { stop(s.guard(ctx)) })
	if s.Config.Test.Latency() {
		r, err = s.timeRounds(ctx, size)
	} else {
		r, err = s.stream(ctx, size)
	}
	return r, stall.Cause(ctx, err)
}

// serve waits for the client to finish a size, and returns what has arrived.
func (s *Side) serve(ctx context.Context, size int) (Result, error) {
	err := s.prompt(ctx)
	if err == nil {
		err = s.awaitPeer(ctx)
	}
	if s.receiver == nil {
		return Result{}, err
	}
	if err == nil {
		s.receiver.await(ctx, int64(s.Config.QueuePairs)*int64(s.Config.count()), reorderWindow)
	}
	return s.receiver.result(size), err
}

// prompt writes the record that follows a measurement at its start, if this end has dialled. That is so in a
// reversed run, where the client says nothing until it has read that record.
func (s *Side) prompt(ctx context.Context) error {
	if !s.dialled || s.Config.Infinite {
		return nil
	}
	record := s.keysRecord(0)
	if s.Config.Verify {
		record = encode(int64(0)) // the count for confirm
	}
	s.prompted = true
	return s.channel.write(ctx, record)
}

// guard watches the peer during a measurement. It returns the reason once the peer has hung up or gone quiet,
// or ctx has ended.
func (s *Side) guard(ctx context.Context) error {
	c := s.Config
	if c.Type == qp.RC || c.pingPong() { // in other tests no packets come back, so silence is normal
		var cancel context.CancelFunc
		ctx, cancel = s.watch(ctx)
		defer cancel()
	}
	err := s.channel.awaitHangUp(ctx)
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	linger := reorderWindow // a negative acknowledgement may yet bring a better explanation
	if !s.ownPeer && c.Test == WriteLat {
		linger = s.timeout / 10 // the stock tool just hangs up when its own time is up, perhaps before ours
	}
	select {
	case <-time.After(linger):
		return err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (s *Side) showProgress(ctx context.Context, size int, active bool) {
	ticker, start := time.NewTicker(time.Second/2), time.Now()
	defer ticker.Stop()
	for p := (Progress{Size: size}); ; {
		s.Config.Progress(p)
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
		if p.Iters, p.Elapsed = s.done.Load(), time.Since(start); !active {
			p.Iters = s.receiver.result(size).Iters
		}
	}
}

// confirm returns once each end has checked all that the other sent.
func (s *Side) confirm(ctx context.Context, sent int64) error {
	want, err := swapValue(ctx, s, sent)
	if err != nil {
		return err
	}
	switch {
	case s.receiver == nil:
	case s.Config.Type != qp.RC:
		s.receiver.await(ctx, want, reorderWindow)
	default:
		if got := s.receiver.await(ctx, want, s.timeout); got != want {
			return fmt.Errorf("--verify: %d messages arrived, of %d sent", got, want)
		}
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return s.barrier(ctx)
}

// addOtherDirection adds the peer's rates to ours.
func (s *Side) addOtherDirection(ctx context.Context, ours Result) (_ Result, err error) {
	c := s.Config
	var theirs Result
	if c.consumes() && c.Duration > 0 { // no reports are swapped
		theirs = s.receiver.result(ours.Size)
	} else if theirs, err = s.swapReports(ctx, ours); err != nil {
		return ours, err
	}
	ours.Own, ours.Other = ours.Rate, theirs.Rate
	ours.Rate, ours.PeakRate = ours.Rate+theirs.Rate, ours.PeakRate+theirs.PeakRate
	return ours, nil
}

var errNonsense = errors.New("the peer's report makes no sense; " + sameOptions)

// swapReports exchanges results. A report's bandwidths are in whichever unit its sender prints, so we use the
// peer's message rate, and take only the ratio of peak to mean from its bandwidths.
func (s *Side) swapReports(ctx context.Context, ours Result) (theirs Result, err error) {
	gbits := s.Config.Gbits
	fields := []uint64{
		uint64(ours.Size), uint64(ours.Iters),
		math.Float64bits(ours.Bandwidth(ours.PeakRate, gbits)), math.Float64bits(ours.Bandwidth(ours.Rate, gbits)),
		math.Float64bits(ours.Rate / 1e6),
	}
	for i := range fields {
		if fields[i], err = swapValue(ctx, s, fields[i]); err != nil {
			return theirs, err
		}
	}
	if s.isClient && !s.Config.Bidirectional {
		return theirs, nil // a stock server's report is uninitialised memory
	}
	peak, mean, rate := math.Float64frombits(fields[2]), math.Float64frombits(fields[3]), math.Float64frombits(fields[4])*1e6
	theirs = Result{Size: int(fields[0]), Iters: int64(fields[1]), Rate: rate, PeakRate: rate}
	if mean > 0 && peak > mean {
		theirs.PeakRate *= peak / mean
	}
	if fields[0] > qp.MaxMessage || theirs.Iters < 0 || !(rate >= 0 && theirs.PeakRate < 1e12) {
		return theirs, errNonsense
	}
	return theirs, nil
}

// finish ends the run in step with the peer, so that neither end leaves while the other may still need an
// acknowledgement.
func (s *Side) finish(ctx context.Context) error {
	switch c := s.Config; {
	case c.Infinite && (c.consumes() || c.Bidirectional): // the stock tools have no closing records for these
		return nil
	case c.Test == WriteLat && !s.ownPeer:
		if c.CM && !s.dialled { // from release 24.04 on, a stock client waits for us to disconnect
			var cancel context.CancelFunc
			ctx, cancel = context.WithTimeout(ctx, reorderWindow)
			defer cancel()
		}
		_ = s.awaitPeer(ctx) // the stock tool sends no record, and only hangs up
		return nil
	}
	if err := s.barrier(ctx); err != nil {
		return err
	}
	if !s.Config.overCM() {
		_ = s.channel.write(ctx, []byte("done\x00")) // nobody reads it
	}
	return nil
}
