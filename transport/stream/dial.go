package stream

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/internal/channel"
	"github.com/goroce/roce/transport/stream/internal/trunk"
)

// Dial connects to the stream listener at addr (see [transport.Addr]). It tries
// addresses and waits as [transport.Device.Connect] does. Once Dial has returned,
// ctx no longer matters. The connection is a [*Conn].
func Dial(ctx context.Context, dev *transport.Device, addr string) (net.Conn, error) {
	return DialWith(ctx, dev, addr, Config{})
}

// DialWith is [Dial] with settings.
func DialWith(ctx context.Context, dev *transport.Device, addr string, cfg Config) (net.Conn, error) {
	if err := cfg.check(dev); err != nil {
		return nil, opError("dial", nil, nil, err)
	}
	s, err := dial(ctx, dev, addr, cfg)
	if err != nil {
		return nil, opError("dial", nil, nil, err)
	}
	c, err := newConn(dev, cfg, s, func() {})
	if err != nil {
		return nil, opError("dial", nil, nil, err)
	}
	return c, nil
}

// dial opens a stream on an existing trunk, or else makes a trunk through the connection manager.
// Of several concurrent dials only one makes the trunk, and the others wait for it.
func dial(ctx context.Context, dev *transport.Device, addr string, cfg Config) (*trunk.Stream, error) {
	targets, err := dev.Resolve(ctx, addr)
	if err != nil || len(targets) == 0 || ctx.Err() != nil {
		return nil, cmp.Or(ctx.Err(), err, fmt.Errorf("%w: %q has no address", transport.ErrUnreachable, addr))
	}
	for tried := []*trunk.Trunk(nil); ; {
		t, pending, leads := trunks.next(dev, targets, hostIn(addr), cfg.trunkSettings(), tried)
		if t != nil && leads {
			if s := explore(ctx, dev, addr, cfg, pending); s != nil {
				return s, nil
			}
		}
		if t != nil {
			s, err := t.Open(ctx, targets[0].Port, cfg.options())
			if !errors.Is(err, trunk.ErrElsewhere) {
				return s, err
			}
			tried = append(tried, t)
			continue
		}
		if leads {
			s, err := connect(ctx, dev, addr, cfg)
			trunks.finish(pending, err == nil || ctx.Err() != nil, err)
			return s, err
		}
		select {
		case <-pending.done:
		case <-ctx.Done():
			return nil, waitError(ctx.Err())
		}
		switch {
		case pending.tryAgain:
		case errors.Is(pending.err, transport.ErrUnreachable):
			return nil, pending.err
		default: // the refusal may be older than this dial
			return connect(ctx, dev, addr, cfg)
		}
	}
}

// explorePatience is how long a dial waits for a further server behind a forwarded address, when it
// could use a trunk that it has already.
const explorePatience = time.Second

// explore dials a forwarded address again, in the hope of reaching another server. It returns nil
// if the dial fails.
func explore(ctx context.Context, dev *transport.Device, addr string, cfg Config, a *attempt) *trunk.Stream {
	patience := explorePatience
	if deadline, ok := ctx.Deadline(); ok {
		patience = min(patience, time.Until(deadline)/2)
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	s, err := connect(ctx, dev, addr, cfg)
	trunks.finish(a, true, err)
	return s
}

// waitError is the error of a dial whose context ended while another's handshake was under way.
func waitError(err error) error {
	if errors.Is(err, context.DeadlineExceeded) {
		return fmt.Errorf("%w: %w (an earlier dial has had no reply yet)", transport.ErrUnreachable, err)
	}
	return err
}

func opError(op string, source, addr net.Addr, err error) error {
	err = channel.Explain(err)
	if errors.Is(err, context.DeadlineExceeded) {
		err = timeoutError{err}
	}
	return &net.OpError{Op: op, Net: transport.Addr{}.Network(), Source: source, Addr: addr, Err: err}
}

// A timeoutError makes [net.OpError.Timeout] report true, since that method does not unwrap errors.
type timeoutError struct{ error }

func (timeoutError) Timeout() bool   { return true }
func (e timeoutError) Unwrap() error { return e.error }
