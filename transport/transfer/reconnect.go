package transfer

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/internal/conn"
	"github.com/goroce/roce/transport/transfer/internal/control"
)

// This file makes an association's connections, one after another.

const (
	sendDepth = 1024

	// redialPause is the wait between dials, which spares a server that is starting or full.
	redialPause = 100 * time.Millisecond

	// However long a server has been silent, this part of the client's patience is left for a new connection.
	dialShare = 8

	// After maxFruitless connections in a row have broken without ending an operation, the
	// operations fail.
	maxFruitless = 8

	goodbyeTimeout = time.Second
	goodbyeTrips   = 4 // enough to dial, and then to say it
)

var errFruitless = fmt.Errorf("%w: its connections keep breaking", transport.ErrUnreachable)

// An attempt is one connection, or the failure to make it.
type attempt struct {
	settled chan struct{} // is closed once conn and err may be read
	retired chan struct{} // is closed when the connection is gone
	conn    *transport.Conn
	err     error

	// The first dial has the deadline of the Open that began it, so that its error says what it was waiting for.
	deadline time.Time
	since    time.Time // when that call began to wait
}

// connection returns the current attempt, whose connection was working a moment ago. If there is no
// connection, it asks for one and waits.
func (a *association) connection(ctx context.Context) (*attempt, error) {
	return a.connectionSince(ctx, time.Now())
}

func (a *association) connectionSince(ctx context.Context, since time.Time) (*attempt, error) {
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	deadline, _ := ctx.Deadline()
	a.client.mu.Lock()
	if a.attempt == nil {
		a.want(since, deadline)
	}
	try := a.attempt
	a.client.mu.Unlock()
	select {
	case <-try.settled:
	case <-a.over.Done():
	case <-ctx.Done():
	}
	if !try.deadline.IsZero() && !time.Now().Before(try.deadline) {
		select {
		case <-try.settled:
			if try.err != nil && !deadline.Equal(try.deadline) {
				return a.connectionSince(ctx, since)
			} else if try.err != nil {
				return nil, try.err
			}
		case <-a.over.Done():
		}
	}
	if err := cmp.Or(context.Cause(ctx), context.Cause(a.over)); err != nil {
		return nil, err
	}
	return try, try.err
}

// want asks for the next connection. The caller holds the client's lock.
func (a *association) want(since, deadline time.Time) {
	if since.Sub(a.lostAt).Abs() < redialPause { // the wait has begun on the connection that is lost
		since, a.silence = since.Add(-a.silence), 0
	}
	a.attempt = &attempt{settled: make(chan struct{}), retired: make(chan struct{}), since: since}
	if !a.begun {
		a.attempt.deadline = deadline
	}
	a.wanted <- a.attempt
}

// run makes a connection whenever one is wanted, until the association is over.
func (a *association) run() {
	var latest *transport.Conn
	for a.over.Err() == nil {
		select {
		case try := <-a.wanted:
			if try.conn, try.err = a.connect(try.since, try.deadline); try.err == nil {
				latest = try.conn
				a.serve(try)
			} else {
				a.update(func() { a.attempt = nil })
				close(try.settled)
			}
		case <-a.over.Done():
		}
	}
	if latest != nil {
		a.leave(latest)
	}
}

// serve returns when the attempt's connection has ended and is closed, or the association is over.
func (a *association) serve(try *attempt) {
	defer close(try.retired)
	c := newControlConn(try.conn, &a.client.workers)
	a.update(func() { a.begun = true; a.moveTo(c) })
	close(try.settled)
	why := c.receive(a.over, a.take)
	if errors.Is(why, control.ErrMalformed) {
		a.end(why)
	}
	if a.over.Err() == nil {
		abort(try.conn)
	}
	a.update(func() {
		cfg := &a.client.cfg
		a.lostAt, a.silence = time.Now(), min(conn.SilenceBefore(why, cfg.PeerTimeout), cfg.Patience-cfg.Patience/dialShare)
		// After a bad request the server is still there. Without a connection it would not learn of segments that are
		// closed, and would in the end forget the others.
		if a.attempt, a.conn = nil, nil; isBadRequest(try.conn.Err()) {
			a.want(time.Now(), time.Time{})
		}
	})
}

// leave tells the server that the association is over, if need be on a new connection. If the message
// is lost, the server forgets the association after a time-out.
func (a *association) leave(latest *transport.Conn) {
	defer abort(latest)
	if why := context.Cause(a.over); !errors.Is(why, net.ErrClosed) && !errors.Is(why, ErrDraining) {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), goodbyeTimeout)
	defer cancel()
	if a.client.cancelled.Load() { // a caller who cancels does not want to wait for a silent server
		a.client.workers.Go(func() {
			awaitSilence(ctx, latest, 0)
			cancel()
		})
	}
	c, err := latest, latest.Err()
	if err != nil {
		c, err = a.dial(ctx, control.Resume)
	}
	if err == nil {
		_ = c.Send(ctx, (&control.Message{Kind: control.Goodbye}).Encode())
		_, _ = c.Shutdown(ctx), c.Close()
	}
}

// awaitSilence returns when nothing has come on c for a few round trips and at least for some time, or
// with true when ctx has ended.
func awaitSilence(ctx context.Context, c *transport.Conn, least time.Duration) (ended bool) {
	heard, at := c.Stats().PacketsReceived, time.Now()
	return conn.AwaitWhileMoving(ctx.Done(), func() engine.Progress {
		stats := c.Stats()
		if stats.PacketsReceived != heard {
			heard, at = stats.PacketsReceived, time.Now()
		}
		return engine.Progress{Silence: time.Since(at), Overdue: max(least, goodbyeTrips*stats.RTT)}
	})
}

// connect dials once for a new association, by a deadline unless that is zero, and again and again for one that has
// had a connection. Neither takes longer than ClientConfig.Patience.
func (a *association) connect(since, deadline time.Time) (*transport.Conn, error) {
	patience, purpose := a.client.cfg.Patience, control.Resume
	if a.instance == nil {
		purpose = control.Begin
	}
	if a.fruitless.CompareAndSwap(maxFruitless, 0) {
		return nil, errFruitless
	}
	impatient := !deadline.IsZero() && deadline.Sub(since) <= patience
	if !impatient {
		deadline = since.Add(patience)
	}
	ctx, cancel := context.WithDeadline(a.over, deadline)
	defer cancel()
	for {
		conn, err := a.dial(ctx, purpose)
		switch isAbsent := errors.Is(err, transport.ErrUnreachable) || errors.Is(err, transport.ErrRefused); {
		case err == nil, errors.Is(err, net.ErrClosed), a.over.Err() != nil, purpose == control.Begin && (impatient || ctx.Err() == nil):
			return conn, err
		case isAbsent && ctx.Err() == nil && engineOf(a.client.dev).FailFast:
			return nil, fmt.Errorf("%w: no new connection: %w", transport.ErrUnreachable, err)
		}
		select {
		case <-time.After(redialPause):
		case <-ctx.Done():
			a.fruitless.Store(0)
			//nolint:errorlint // the deadline in it is not the caller's, and must not match
			return nil, fmt.Errorf("%w: no new connection within %v: %v", transport.ErrUnreachable, patience, err)
		}
	}
}

// cutShortMessages amends a connection's terms. No operation is promised to take effect in one piece.
func cutShortMessages(_ transport.ConnInfo, terms *engine.Terms) error { //nolint:unparam // as every amendment
	terms.CutsShort = true
	return nil
}

// dial makes one connection. It ends the association if the server's answer shows that it will never
// accept the association.
func (a *association) dial(ctx context.Context, purpose control.Purpose) (*transport.Conn, error) {
	cfg := transport.ConnConfig{
		PrivateData: control.Greeting{Purpose: purpose, ID: a.id}.Encode(),
		MaxMessage:  control.MaxLen, SendDepth: sendDepth, PeerTimeout: a.client.cfg.PeerTimeout,
	}
	*engine.Reveal(&cfg) = cutShortMessages
	conn, err := a.client.dev.DialWith(ctx, a.addr, cfg)
	if rejection, ok := errors.AsType[*transport.RejectError](err); ok {
		switch verdict := a.checkGreeting(rejection.PrivateData); {
		case verdict == nil:
		case !errors.Is(verdict, control.ErrForeign):
			a.end(verdict)
		case len(bytes.Trim(rejection.PrivateData, "\x00")) > 0:
			err = fmt.Errorf("%w: %w", verdict, err)
		}
	}
	if err != nil {
		return nil, err
	}
	if verdict := a.checkGreeting(conn.Info().PrivateData); verdict != nil {
		a.end(verdict)
		_ = conn.Close() // nothing was sent
		return nil, verdict
	}
	a.fruitless.Add(1)
	return conn, nil
}

// checkGreeting returns nil if a server's greeting welcomes this association, and otherwise the reason.
func (a *association) checkGreeting(privateData []byte) error {
	g, err := control.ParseGreeting(privateData)
	switch {
	case err != nil:
		return err
	case a.instance != nil && g.ID != *a.instance:
		return ErrRestarted
	case g.Purpose == control.NotNow:
		return ErrDraining
	case g.Purpose != control.Welcome:
		return errForgotten
	}
	a.instance = &g.ID
	return nil
}
