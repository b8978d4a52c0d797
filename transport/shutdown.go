package transport

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"sync"

	"github.com/goroce/roce/internal/backoff"
)

// shutdownHooks are what [Device.Shutdown] calls.
type shutdownHooks struct {
	mu    sync.Mutex
	begun bool
	hooks map[*func(context.Context) error]struct{}
}

// OnShutdown makes [Device.Shutdown] call f on a goroutine of its own and wait for it, unless
// cancel is called first. It is for protocols built on the verbs level; f must return soon after
// its context ends. [Device.Close] does not call f. OnShutdown fails with [net.ErrClosed] once a
// shutdown or a close has begun.
func (d *Device) OnShutdown(f func(context.Context) error) (cancel func(), err error) {
	if f == nil {
		return nil, errors.New("transport: the shutdown hook is nil")
	}
	s := &d.shutdown
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.begun || d.closing.Load() {
		return nil, fmt.Errorf("transport: the device is closing: %w", net.ErrClosed)
	}
	if s.hooks == nil {
		s.hooks = make(map[*func(context.Context) error]struct{})
	}
	s.hooks[&f] = struct{}{}
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.hooks, &f)
	}, nil
}

// Shutdown closes the device gracefully. It closes the listeners, refuses to
// dial, shuts down every [Conn] and stream, waits until the other queue pairs have
// completed their send requests and the operations that their peers have begun, and
// then calls [Device.Close]. If ctx or a connection ends before all that is over, the
// error matches [ErrUndelivered]. The device is closed in any case.
func (d *Device) Shutdown(ctx context.Context) error {
	d.eng.Manager.Retire()
	s := &d.shutdown
	s.mu.Lock()
	s.begun = true
	hooks := slices.Collect(maps.Keys(s.hooks))
	s.mu.Unlock()

	errs := make([]error, len(hooks))
	var running sync.WaitGroup
	for i, f := range hooks {
		running.Go(func() { errs[i] = (*f)(ctx) })
	}
	running.Wait()
	return errors.Join(errors.Join(errs...), d.drain(ctx), d.Close())
}

// drain waits for the operations that the queue pairs have under way. It waits for their own
// requests before it stops serving the peers' requests. In the other order, two devices that shut
// down together would wait for each other for ever.
func (d *Device) drain(ctx context.Context) error {
	err := backoff.Until(ctx, func() (bool, error) { return !d.eng.Sending(), nil })
	if err == nil || !d.eng.Sending() {
		err = d.finishAll(ctx)
	}
	if err != nil {
		return fmt.Errorf("transport: shut down: %w: %w", ErrUndelivered, err)
	}
	return nil
}
