package transfer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/transfer/internal/control"
)

const defaultPatience = 30 * time.Second

// A ClientConfig holds the settings of a [Client].
type ClientConfig struct {
	_ struct{} // keyed literals only

	// Token is a credential of up to 1,024 bytes, which each server passes to its
	// [ServerConfig.Authorize]. Unless the device encrypts, it travels in the clear.
	Token string

	// Patience is how long to try to reach a server, from the first dial or from when it fell silent,
	// before the calls that wait for it fail; default 30 s. Later ones start a new attempt. On a device
	// with [transport.Config.FailFast] they fail as soon as the server is known not to be there.
	// A connection is never given up before its PeerTimeout says so, so lower that with a Patience
	// of under 10 s. Only a call's context bounds the wait for the functions of a server that is up.
	Patience time.Duration

	// PeerTimeout is as in [transport.ConnConfig]; default 15 s.
	PeerTimeout *time.Duration
}

// A Client opens segments at any number of servers, and runs batches on them. It has one connection
// to each address for as long as a segment there is open.
type Client struct {
	dev *transport.Device
	cfg ClientConfig

	closed  context.Context
	close   context.CancelCauseFunc
	workers sync.WaitGroup

	calls     atomic.Int64 // batches and calls of Open that are under way
	cancelled atomic.Bool  // the latest was ended by its context, or by Close

	mu      sync.Mutex // guards what follows, the marked fields of associations, and the start of workers against Close
	servers map[string]*association
}

// NewClient returns a client without connections.
func NewClient(dev *transport.Device, cfg ClientConfig) *Client {
	cfg.Patience = cmp.Or(cfg.Patience, defaultPatience)
	c := &Client{dev: dev, cfg: cfg, servers: make(map[string]*association)}
	c.closed, c.close = context.WithCancelCause(context.Background())
	return c
}

// Open opens what the server at addr (see [transport.Addr]) has published under a name. It dials as
// [transport.Device.Dial] does, but for no longer than [ClientConfig.Patience]. Once it has returned, ctx no longer matters.
func (c *Client) Open(ctx context.Context, addr, name string) (*Segment, error) {
	if c.dev == nil {
		return nil, errNoDevice
	}
	if len(name) > control.MaxName || len(c.cfg.Token) > control.MaxName {
		return nil, fmt.Errorf("transfer: open: a name and a token may have at most %d bytes", control.MaxName)
	}
	ctx, cancel := c.bound(ctx)
	defer cancel()
	for {
		a, isNew, err := c.join(addr)
		if err == nil {
			var answer *control.Message
			if answer, err = a.call(ctx, &control.Message{Kind: control.Open, Name: name, Body: []byte(c.cfg.Token)}); err == nil {
				// The segment takes over this call's place among the users.
				return &Segment{
					client: c, server: a, name: name, version: string(answer.Body), serial: answer.Serial,
					memory: answer.Memory, indirect: answer.Indirect, writable: answer.Writable,
				}, nil
			}
			a.update(func() { a.users--; err = a.explainTimeout(err) })
		}
		// An association that existed already may date from before a restart of the server, so a new one
		// is tried.
		if isNew || !errors.Is(err, ErrRestarted) && !errors.Is(err, errForgotten) {
			return nil, fmt.Errorf("transfer: open %q at %s: %w", name, addr, err)
		}
	}
}

func engineOf(dev *transport.Device) *engine.Engine { return engine.Reveal(dev).Engine }

// bound returns a context that also ends when the client is closed.
func (c *Client) bound(ctx context.Context) (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(c.closed, func() { cancel(net.ErrClosed) })
	c.calls.Add(1)
	return ctx, func() {
		c.cancelled.Store(ctx.Err() != nil || c.closed.Err() != nil)
		c.calls.Add(-1)
		stop()
		cancel(nil)
	}
}

// Close ends all batches with [net.ErrClosed] and closes all segments. Nothing of those batches is
// sent after it has returned. It spends up to a second on telling each server, but only a few round
// trips on a silent one if the latest batch or call of Open was cancelled. It always returns nil.
func (c *Client) Close() error {
	c.mu.Lock()
	c.cancelled.CompareAndSwap(false, c.calls.Load() > 0)
	c.close(net.ErrClosed)
	c.mu.Unlock()
	c.workers.Wait()
	return nil
}
