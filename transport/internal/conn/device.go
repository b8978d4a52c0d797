// Package conn has what a transport.Conn, a transport.QPConn and a stream have in common: the
// verbs objects under a connection (endpoint.go), the queue in which it waits to be accepted
// (accept.go), the store of its unread data (unread.go, budget.go), and its orderly end (close.go).
package conn

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"sync"

	"github.com/goroce/roce/internal/chans"
	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/qp"
)

// A Device is what the connections of one transport.Device share. It is safe for concurrent use.
type Device struct {
	Engine *engine.Engine
	Emit   func(qp.Event)
	Unread Budget

	// Package stream keeps its trunks and listeners here. It lies above this one, so their type
	// cannot be named.
	Streams     any
	StreamsOnce sync.Once

	mu      sync.Mutex
	retired bool
	hooks   map[*Hook]struct{}
}

// A Hook shuts one connection down with its device.
type Hook func(context.Context) error

// Register has Shutdown call h, unless Unregister comes first. It fails once the device is retired.
func (d *Device) Register(h *Hook) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.retired {
		return fmt.Errorf("transport: the device is closing: %w", net.ErrClosed)
	}
	if d.hooks == nil {
		d.hooks = make(map[*Hook]struct{})
	}
	d.hooks[h] = struct{}{}
	return nil
}

// Unregister undoes Register, if there was one.
func (d *Device) Unregister(h *Hook) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.hooks, h)
}

// Retire lets no more hooks be registered, and returns those that are.
func (d *Device) Retire() []*Hook {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.retired = true
	return slices.Collect(maps.Keys(d.hooks))
}

// Shutdown runs all hooks at once, and then waits for the queue pairs that are left.
func (d *Device) Shutdown(ctx context.Context) error {
	hooks := d.Retire()
	errs := make([]error, len(hooks)+1)
	var running sync.WaitGroup
	for i, h := range hooks {
		running.Go(func() { errs[i] = (*h)(ctx) })
	}
	running.Wait()
	if err := d.drain(ctx); err != nil {
		errs[len(hooks)] = fmt.Errorf("transport: shut down: %w: %w", ErrUndelivered, err)
	}
	return errors.Join(errs...)
}

// drain waits for the operations that queue pairs have under way. It waits for their own requests
// before it stops serving the peers'. In the other order, two devices that shut down together would
// wait for each other for ever.
func (d *Device) drain(ctx context.Context) (err error) {
	var all []engine.Owner
	for waited := true; waited; { // the program may post more during a wait
		all, waited = d.Engine.Owners(), false
		for _, q := range all {
			sent := q.When(engine.Sent)
			waited = waited || !chans.IsReady(sent)
			if err := Await(ctx, sent); err != nil {
				return err
			}
		}
	}
	for _, q := range all {
		q.WindDown() // all begin now, so that their waits overlap
	}
	for _, q := range all {
		err = cmp.Or(err, FinishServing(ctx, q, false))
	}
	return err
}
