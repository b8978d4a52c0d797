package stream

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"time"

	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/internal/conn"
	"github.com/goroce/roce/transport/stream/internal/framing"
)

// Dial connects to the stream listener at addr (see [transport.Addr]). It tries
// addresses and waits as [transport.Device.Connect] does. Once Dial has returned,
// ctx no longer matters. The connection is a [*Conn].
func Dial(ctx context.Context, dev *transport.Device, addr string) (net.Conn, error) {
	return DialWith(ctx, dev, addr, Config{})
}

// DialWith is [Dial] with settings.
func DialWith(ctx context.Context, dev *transport.Device, addr string, cfg Config) (net.Conn, error) {
	c, err := (&dialer{from: dev, addr: addr, cfg: cfg}).dial(ctx)
	if err == nil {
		err = c.register()
	}
	if err != nil {
		return nil, opError("dial", nil, nil, err)
	}
	return c, nil
}

// exploreTimeout is how long a dial waits for a further server behind a forwarded address, when it
// could use a trunk that it has already.
const exploreTimeout = time.Second

// A dialer is one call of DialWith.
type dialer struct {
	from    *transport.Device
	addr    string
	cfg     Config
	dev     *device
	targets []transport.Addr
	key     attemptKey // of the first target
	tried   []*trunk
}

// An attempt is a handshake that other dials may wait for.
type attempt struct {
	done chan struct{}
	err  error // nil if it has made a trunk, or its failure says nothing about the peer
}

type attemptKey struct {
	trunkKey
	port uint16 // a listener that is slow to answer must not hold up dials to another
}

// dial opens a stream on an existing trunk, or else makes a trunk through the connection manager.
// Of several concurrent dials only one makes the trunk, and the others wait for it.
func (d *dialer) dial(ctx context.Context) (*Conn, error) {
	if err := d.resolve(ctx); err != nil {
		return nil, err
	}
	for {
		t, a, leads := d.next()
		switch {
		case t != nil:
			if leads {
				if c, err := d.explore(ctx, a); err == nil {
					return c, nil
				}
			}
			if c, err := t.dial(ctx, d.key.port, d.cfg); !errors.Is(err, errElsewhere) {
				return c, err
			}
			d.tried = append(d.tried, t)
		case leads:
			c, err := d.connect(ctx)
			d.finish(a, err, ctx.Err() == nil)
			return c, err
		case conn.Await(ctx, a.done) != nil:
			if errors.Is(ctx.Err(), context.Canceled) {
				return nil, ctx.Err()
			}
			return nil, fmt.Errorf("%w: %w (an earlier dial has had no reply yet)", transport.ErrUnreachable, ctx.Err())
		case errors.Is(a.err, transport.ErrUnreachable):
			return nil, a.err
		case a.err != nil: // the refusal may be older than this dial
			return d.connect(ctx)
		}
	}
}

func (d *dialer) resolve(ctx context.Context) (err error) {
	if err := d.cfg.check(d.from); err != nil {
		return err
	}
	if d.targets, err = d.from.Resolve(ctx, d.addr); err != nil || len(d.targets) == 0 || ctx.Err() != nil {
		return cmp.Or(ctx.Err(), err, fmt.Errorf("%w: %q has no address", transport.ErrUnreachable, d.addr))
	}
	d.dev, d.key = deviceOf(d.from), attemptKey{trunkKey{peer: d.targets[0].Device, settings: d.cfg.trunkSettings()}, d.targets[0].Port}
	if d.dev.Engine.TLS != nil {
		d.key.verified = d.addr[:strings.LastIndexByte(d.addr, ':')]
	}
	return nil
}

func (d *dialer) keyFor(peer transport.Addr) trunkKey {
	return trunkKey{peer.Device, d.key.settings, d.key.verified}
}

// next returns how to reach one of the targets. There are three cases:
//
//   - With only a trunk, the caller is to use that.
//   - With only an attempt, the caller is to make and finish it if leads is set, and otherwise to
//     wait for it.
//   - With both, the caller is to look for another server, and to fall back on the trunk.
func (d *dialer) next() (t *trunk, _ *attempt, leads bool) {
	d.dev.mu.Lock()
	defer d.dev.mu.Unlock()
	a := d.dev.attempts[d.key]
	for _, target := range d.targets {
		s := cmp.Or(d.dev.trunks[d.keyFor(target)], new(trunkSet))
		if t = s.pick(d.tried); t == nil {
			continue
		}
		if !t.peer().Forwarded || len(d.tried) > 0 || a != nil || s.fruitless >= fruitlessTries {
			return t, nil, false
		}
		s.fruitless++
		break
	}
	if leads = a == nil; leads {
		a = &attempt{done: make(chan struct{})}
		d.dev.attempts[d.key] = a
	}
	return t, a, leads
}

// finish ends an attempt. Its error holds for the dials that wait only if shared is set.
func (d *dialer) finish(a *attempt, err error, shared bool) {
	d.dev.mu.Lock()
	defer d.dev.mu.Unlock()
	if delete(d.dev.attempts, d.key); shared {
		a.err = err
	}
	close(a.done)
}

// explore dials a forwarded address again, in the hope of reaching another server.
func (d *dialer) explore(ctx context.Context, a *attempt) (*Conn, error) {
	defer d.finish(a, nil, false)
	timeout := exploreTimeout
	if deadline, ok := ctx.Deadline(); ok {
		timeout = min(timeout, time.Until(deadline)/2)
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	return d.connect(ctx)
}

// connect makes a trunk, and returns its first stream.
func (d *dialer) connect(ctx context.Context) (*Conn, error) {
	first, err := d.dev.newTrunk(d.cfg)
	if err != nil {
		return nil, err
	}
	t := first.trunk
	err = t.handshake(first, func(q *qp.QP, cfg transport.QPConnConfig) (*transport.QPConn, error) {
		return d.from.Connect(ctx, d.addr, q, cfg)
	})
	if rejection, ok := errors.AsType[*transport.RejectError](err); ok && len(bytes.Trim(rejection.PrivateData, "\x00")) > 0 && !framing.IsHello(rejection.PrivateData) {
		err = fmt.Errorf("the peer does not speak the stream protocol: %w", err)
	}
	if err != nil {
		return nil, err
	}
	key := d.keyFor(t.info.Remote)
	d.dev.list(key, t)
	go func() {
		t.serve()
		d.dev.unlist(key, t)
	}()
	return first, nil
}
