package stream

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/internal/channel"
)

const defaultWindow = 2 << 20

// A Config holds the settings of one end of a stream. The ends need not agree.
type Config struct {
	_ struct{} // keyed literals only

	// Window is how many bytes may wait for Read, and how many written ones may wait
	// to be acknowledged, from 4 KiB to 1 GiB; default 2 MiB. Only those that do wait
	// take memory. Left at its default, it is also subject to the device's
	// [transport.Limits].UnreadMemory.
	Window int

	// PeerTimeout is as in [transport.ConnConfig]; default 15 s.
	PeerTimeout *time.Duration

	// BackgroundClose has Close return at once, as TCP's does, while the device
	// delivers what was written. Closing the device cuts that off, so end the
	// program with [transport.Device.Shutdown].
	BackgroundClose bool

	// Attr is for the queue pair, as in [transport.QPConnConfig].
	Attr qp.Attr
}

func (cfg Config) window() int { return cmp.Or(cfg.Window, defaultWindow) }

func (cfg Config) check() error {
	if window := cfg.window(); window < minWindow || window > maxWindow {
		return fmt.Errorf("a Window of %d is outside %d to %d", window, minWindow, maxWindow)
	}
	return channel.CheckPeerTimeout(cfg.PeerTimeout)
}

// Dial connects to the stream listener at addr (see [transport.Addr]). It tries
// addresses and waits as [transport.Device.Connect] does. Once Dial has returned,
// ctx no longer matters. The connection is a [*Conn].
func Dial(ctx context.Context, dev *transport.Device, addr string) (net.Conn, error) {
	return DialWith(ctx, dev, addr, Config{})
}

// DialWith is [Dial] with settings.
func DialWith(ctx context.Context, dev *transport.Device, addr string, cfg Config) (net.Conn, error) {
	if err := cfg.check(); err != nil {
		return nil, opError("dial", nil, nil, err)
	}
	c, err := open(dev, cfg, func(q *qp.QP, own transport.QPConnConfig) (*transport.QPConn, error) {
		qpConn, err := dev.Connect(ctx, addr, q, own)
		if err != nil {
			return nil, err
		}
		h, err := parseHello(qpConn.Info().PrivateData)
		if err == nil && h.version > version {
			err = violation("it answers version %d with version %d", version, h.version)
		}
		if err != nil {
			_ = qpConn.Close()
			return nil, err
		}
		return qpConn, nil
	})
	if err != nil {
		return nil, opError("dial", nil, nil, err)
	}
	return c, nil
}

func opError(op string, source, addr net.Addr, err error) error {
	err = channel.Explain(err)
	if errors.Is(err, context.DeadlineExceeded) {
		err = timeoutError{err}
	}
	return &net.OpError{Op: op, Net: transport.Addr{}.Network(), Source: source, Addr: addr, Err: err}
}

// A timeoutError is for [net.OpError.Timeout], which does not unwrap.
type timeoutError struct{ error }

func (timeoutError) Timeout() bool   { return true }
func (e timeoutError) Unwrap() error { return e.error }
