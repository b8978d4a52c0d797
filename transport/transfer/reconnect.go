package transfer

import (
	"bytes"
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

// This file makes a session's connections, one after another.

const (
	sendDepth = 1024

	// redialPause is the wait between dials, which spares a server that is starting or full.
	redialPause = 100 * time.Millisecond

	// After maxFruitless connections in a row have broken without ending an operation, the
	// operations fail.
	maxFruitless = 8

	goodbyePatience = time.Second
	goodbyeTrips    = 4 // enough to dial, and then to say it
)

var (
	errSegmentClosed = fmt.Errorf("the segment is closed: %w", net.ErrClosed)
	errFruitless     = fmt.Errorf("%w: its connections keep breaking", transport.ErrUnreachable)
)

// An attempt is one connection, or the failure to make it.
type attempt struct {
	wanted  chan struct{} // holds a token once somebody needs it
	settled chan struct{} // is closed once conn and err may be read
	retired chan struct{} // is closed when the next attempt has taken its place
	conn    *transport.Conn
	err     error
}

func newAttempt() *attempt {
	return &attempt{wanted: make(chan struct{}, 1), settled: make(chan struct{}), retired: make(chan struct{})}
}

// connection returns the current attempt, whose connection was working a moment ago. If there is no
// connection, it asks for one and waits.
func (s *session) connection(ctx context.Context) (*attempt, error) {
	s.mu.Lock()
	a := s.attempt
	s.mu.Unlock()
	select {
	case a.wanted <- struct{}{}:
	default:
	}
	select {
	case <-a.settled:
	case <-s.over.Done():
	case <-ctx.Done():
	}
	switch {
	case ctx.Err() != nil:
		return nil, context.Cause(ctx)
	case s.over.Err() != nil:
		return nil, context.Cause(s.over)
	}
	return a, a.err
}

// run makes a connection whenever one is wanted, until the session is over.
func (s *session) run() {
	defer s.returnToLeave()
	for a := s.attempt; s.over.Err() == nil; {
		select {
		case <-a.wanted:
		case <-s.over.Done():
			return
		}
		if a.conn, a.err = s.connect(); a.err == nil {
			close(a.settled)
			s.serve(a.conn)
		}
		next := newAttempt()
		s.mu.Lock()
		if s.fruitless++; s.progress || a.err != nil {
			s.fruitless = 0
		}
		s.attempt, s.line, s.progress = next, nil, false
		s.mu.Unlock()
		if a.err != nil {
			close(a.settled)
		}
		close(a.retired)
		a = next
	}
}

// serve returns once conn has ended and is closed.
func (s *session) serve(conn *transport.Conn) {
	l, left := newLine(conn), make(chan struct{})
	s.latest = conn
	s.mu.Lock()
	s.moveTo(l)
	s.mu.Unlock()
	stop := context.AfterFunc(s.over, func() {
		defer close(left)
		ctx, cancel := s.goodbyeContext()
		defer cancel()
		s.sayGoodbye(ctx, conn)
	})
	err := l.run(s.take)
	if !stop() {
		<-left
	}
	l.cutOff()
	if errors.Is(err, control.ErrMalformed) {
		s.end(err)
	}
}

// goodbyeContext bounds the time for leaving. A caller who cancels does not want to wait for a
// server that is silent.
func (s *session) goodbyeContext() (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithTimeout(context.Background(), goodbyePatience)
	if latest := s.latest; s.client.cancelled.Load() {
		s.client.workers.Go(func() {
			heard, at := latest.Stats().PacketsReceived, time.Now()
			conn.AwaitWhileMoving(ctx.Done(), func() engine.Progress {
				stats := latest.Stats()
				if stats.PacketsReceived != heard {
					heard, at = stats.PacketsReceived, time.Now()
				}
				return engine.Progress{Silence: time.Since(at), Overdue: goodbyeTrips * stats.RTT}
			})
			cancel()
		})
	}
	return ctx, cancel
}

// sayGoodbye tells the server that the session is over, and closes conn. If the message is lost,
// the server forgets the session after a time-out.
func (s *session) sayGoodbye(ctx context.Context, conn *transport.Conn) {
	s.hasLeft = true
	_ = conn.Send(ctx, (&control.Message{Kind: control.Goodbye}).Encode())
	_ = conn.Shutdown(ctx)
}

// returnToLeave reconnects just to say goodbye, if the session has ended while it had no
// connection.
func (s *session) returnToLeave() {
	if why := context.Cause(s.over); s.latest == nil || s.hasLeft || !errors.Is(why, net.ErrClosed) && !errors.Is(why, ErrDraining) {
		return
	}
	ctx, cancel := s.goodbyeContext()
	defer cancel()
	if conn, err := s.dial(ctx, control.Resume); err == nil {
		s.sayGoodbye(ctx, conn)
	}
}

// connect dials once for a new session, and for as long as the client's patience lasts for one that
// has had a connection.
func (s *session) connect() (*transport.Conn, error) {
	switch {
	case s.fruitless >= maxFruitless:
		return nil, errFruitless
	case !s.hasLife:
		return s.dial(s.over, control.Begin)
	}
	ctx, cancel := context.WithTimeout(s.over, s.client.cfg.Patience)
	defer cancel()
	for {
		conn, err := s.dial(ctx, control.Resume)
		if err == nil || errors.Is(err, net.ErrClosed) || s.over.Err() != nil {
			return conn, err
		}
		select {
		case <-time.After(redialPause):
		case <-ctx.Done():
			//nolint:errorlint // the deadline in it is not the caller's, and must not match
			return nil, fmt.Errorf("%w: no new connection within %v: %v", transport.ErrUnreachable, s.client.cfg.Patience, err)
		}
	}
}

// dial makes one connection. It ends the session if the server's answer shows that it will never
// accept the session.
func (s *session) dial(ctx context.Context, purpose control.Purpose) (*transport.Conn, error) {
	conn, err := s.client.dev.DialWith(ctx, s.addr, transport.ConnConfig{
		PrivateData: control.Greeting{Purpose: purpose, ID: s.id}.Encode(),
		MaxMessage:  control.MaxLen, SendDepth: sendDepth, PeerTimeout: s.client.cfg.PeerTimeout,
	})
	if rejection, ok := errors.AsType[*transport.RejectError](err); ok {
		switch verdict := s.checkGreeting(rejection.PrivateData); {
		case verdict == nil:
		case !errors.Is(verdict, control.ErrForeign):
			s.end(verdict)
		case len(bytes.Trim(rejection.PrivateData, "\x00")) > 0:
			err = fmt.Errorf("%w: %w", verdict, err)
		}
	}
	if err != nil {
		return nil, err
	}
	if verdict := s.checkGreeting(conn.Info().PrivateData); verdict != nil {
		s.end(verdict)
		_ = conn.Close() // nothing was sent
		return nil, verdict
	}
	return conn, nil
}

// checkGreeting returns nil if a server's greeting welcomes this session, and otherwise the reason.
func (s *session) checkGreeting(privateData []byte) error {
	g, err := control.ParseGreeting(privateData)
	switch {
	case err != nil:
		return err
	case s.hasLife && g.ID != s.life:
		return ErrRestarted
	case g.Purpose == control.NotNow:
		return ErrDraining
	case g.Purpose != control.Welcome:
		return errForgotten
	}
	s.life, s.hasLife = g.ID, true
	return nil
}
