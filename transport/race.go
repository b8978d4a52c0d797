package transport

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/goroce/roce/internal/cm"
	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/link"
)

// This file chooses among the addresses of a name.

const (
	// raceDelay is the head start that each address has over the next, as in package net.
	raceDelay = 300 * time.Millisecond

	// fallbackTimeout is how long to wait for a silent address while no other answers either.
	fallbackTimeout = 2 * time.Second
)

// callEach calls try for each address of addr, until one is neither refused nor unreachable. Before
// each try, steer may change the route.
func (d *Device) callEach(
	ctx context.Context, addr string, source netip.Addr, steer func(*link.Envelope), try func(_ context.Context, call cm.Call, mtu int) (*cm.Exchange, error),
) (*cm.Exchange, error) {
	t, err := parseTarget(addr)
	if err != nil {
		return nil, err
	}
	routes, err := d.routesTo(ctx, t, source)
	for several, winner := len(routes) > 1, 0; len(routes) > 0; {
		route, rivals := routes[0], routes
		if winner > 0 || len(routes) == 1 {
			rivals = nil
		}
		call := cm.Call{Path: route.Envelope, Port: t.port, Timeout: timeoutFor(ctx, len(rivals))}
		steer(&call.Path)
		attempt, endRace := d.race(ctx, t, rivals)
		x, failure := d.callInSession(attempt, t.name(), call, func(call cm.Call) (*cm.Exchange, error) { return try(attempt, call, route.MTU) })
		switch winner = endRace(); {
		case ctx.Err() == nil && winner > 0 && errors.Is(failure, context.Canceled):
			routes = slices.Concat(routes[winner:winner+1], routes[:winner], routes[winner+1:])
			continue
		case ctx.Err() != nil || !errors.Is(failure, ErrRefused) && !errors.Is(failure, ErrUnreachable):
			return x, failure
		case several:
			failure = fmt.Errorf("%v: %w", route.Dst.Addr(), failure)
		}
		if err != nil {
			failure = fmt.Errorf("%w; %w", err, failure)
		}
		routes, winner, err = routes[1:], 0, failure
	}
	return nil, err
}

// race returns a context for a call on the first of some routes, which ends if another is quicker to show a device.
// End returns the index of that one, or 0.
//
// A queue pair can be in only one request at a time. So the others get a lookup for port 0, which every device refuses.
func (d *Device) race(ctx context.Context, t target, routes []engine.Route) (attempt context.Context, end func() (winner int)) {
	attempt, overtake := context.WithCancel(ctx)
	racing, stop := context.WithCancel(ctx)
	var lookups sync.WaitGroup
	var decide sync.Once
	var first int
	for i, route := range routes {
		lookups.Go(func() {
			select {
			case <-time.After(max(time.Duration(i)*raceDelay, raceDelay/3)): // the first may only be slow to accept
			case <-racing.Done():
				return
			}
			_, err := d.callInSession(racing, t.name(), cm.Call{Path: route.Envelope, Timeout: fallbackTimeout}, func(call cm.Call) (*cm.Exchange, error) {
				return d.call(racing, call.Path, nil, func() *cm.Exchange { return d.eng.Manager.Lookup(call) })
			})
			if _, answered := errors.AsType[*cm.RejectError](err); answered {
				decide.Do(func() { first = i })
				if stop(); first > 0 {
					overtake()
				}
			}
		})
	}
	return attempt, func() int {
		stop()
		lookups.Wait()
		overtake()
		return first
	}
}

// routesTo returns the routes to t's addresses, or why there is none.
func (d *Device) routesTo(ctx context.Context, t target, source netip.Addr) (routes []engine.Route, err error) {
	ips, err := d.resolve(ctx, t)
	if err != nil {
		return nil, err
	}
	why := errors.New("the host has no address")
	for _, ip := range ips {
		if ip.Unmap().IsMulticast() {
			return nil, fmt.Errorf("%v is a multicast group", ip)
		}
		if route, err := d.eng.Route(source, netip.AddrPortFrom(ip, t.udpPort)); err != nil {
			why = err
		} else {
			routes = append(routes, route)
		}
	}
	if len(routes) == 0 {
		return nil, fmt.Errorf("%w: %w", ErrUnreachable, why)
	}
	return routes, nil
}

// timeoutFor returns how long to wait for the next address, when it is one of so many in a race, or 0 outside one.
func timeoutFor(ctx context.Context, remaining int) time.Duration {
	if remaining == 0 {
		return cm.RequestTimeout
	}
	if deadline, ok := ctx.Deadline(); ok {
		return min(fallbackTimeout, time.Until(deadline)/time.Duration(remaining))
	}
	return fallbackTimeout
}
