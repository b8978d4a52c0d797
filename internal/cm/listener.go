package cm

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/goroce/roce/internal/chans"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/ports"
	"github.com/goroce/roce/packet/mad"
)

// ListenConfig says which requests a Listener takes.
type ListenConfig struct {
	Service mad.ServiceID // port 0 picks a free one
	IP      netip.Addr    // zero for all of the device's
	Allow   []netip.Prefix
	MTU     int // the largest to agree to
	Backlog int
	PerPeer int // the most requests and connections from one address; 0 for no limit
	Expiry  time.Duration

	// SparesTaken keeps Close from refusing the requests that Take has already returned.
	SparesTaken bool
}

// A Listener holds the undecided requests for one service.
type Listener struct {
	m               *Manager
	cfg             ListenConfig
	arrived, closed chan struct{}

	// The manager's lock guards the rest.
	queue   []*Exchange        // not yet taken
	pending int                // undecided requests, taken or not
	perPeer map[netip.Addr]int // requests and connections
}

// Listen starts taking requests.
func (m *Manager) Listen(cfg ListenConfig) (l *Listener, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.retired {
		return nil, net.ErrClosed
	}
	if cfg.Service.Port() == 0 {
		if cfg.Service, err = m.freeService(cfg.Service); err != nil {
			return nil, err
		}
	}
	if m.listenerFor(cfg.Service, cfg.IP) != nil {
		return nil, link.ErrAddrInUse
	}
	l = &Listener{m: m, cfg: cfg, perPeer: map[netip.Addr]int{}, arrived: make(chan struct{}, 1), closed: make(chan struct{})}
	m.listeners[cfg.Service] = append(m.listeners[cfg.Service], l)
	return l, nil
}

func (m *Manager) ephemeralPort() uint16 {
	return ports.FirstDynamic + uint16(m.cfg.Rand()%ports.Dynamic)
}

func (m *Manager) freeService(space mad.ServiceID) (mad.ServiceID, error) {
	start := m.ephemeralPort()
	for i := range uint16(ports.Dynamic) {
		if s := space + mad.ServiceID(ports.FirstDynamic+(start+i)%ports.Dynamic); m.listeners[s] == nil {
			return s, nil
		}
	}
	return 0, errors.New("no free service port")
}

// listenerFor returns the listener at a local address, or at any if that is zero.
func (m *Manager) listenerFor(service mad.ServiceID, local netip.Addr) *Listener {
	for _, l := range m.listeners[service] {
		if !local.IsValid() || !l.cfg.IP.IsValid() || l.cfg.IP.WithZone("") == local.WithZone("") {
			return l
		}
	}
	return nil
}

// Port returns the service's port.
func (l *Listener) Port() uint16 { return l.cfg.Service.Port() }

// Closed returns a channel that is closed when the listener closes.
func (l *Listener) Closed() <-chan struct{} { return l.closed }

// Take waits for the oldest request that it has not returned before.
func (l *Listener) Take(ctx context.Context) (*Exchange, error) {
	for {
		select {
		case <-l.arrived:
			if x := l.pop(); x != nil {
				return x, nil
			}
		case <-l.closed:
			return nil, net.ErrClosed
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

func (l *Listener) pop() (x *Exchange) {
	l.m.mu.Lock()
	defer l.m.mu.Unlock()
	if len(l.queue) > 0 {
		x = l.queue[0]
		l.queue = without(l.queue, x)
		trySend(l.arrived, struct{}{}) // for the next caller
	}
	return x
}

// Close frees the port, and refuses the undecided requests.
func (l *Listener) Close() {
	l.m.mu.Lock()
	defer l.m.mu.Unlock()
	if !chans.IsReady(l.closed) {
		l.close()
	}
}

func (l *Listener) close() {
	m, service := l.m, l.cfg.Service
	close(l.closed)
	if m.listeners[service] = without(m.listeners[service], l); len(m.listeners[service]) == 0 {
		delete(m.listeners, service)
	}
	for _, x := range m.requests {
		if x.listener == l && x.state == pending && (!l.cfg.SparesTaken || slices.Contains(l.queue, x)) {
			x.refuse(mad.ReasonServiceID, net.ErrClosed)
		}
	}
}

func (l *Listener) allows(peer netip.Addr) bool {
	peer = peer.WithZone("")
	return len(l.cfg.Allow) == 0 || slices.ContainsFunc(l.cfg.Allow, func(p netip.Prefix) bool { return p.Contains(peer) })
}

// add puts a new request in the backlog.
func (l *Listener) add(x *Exchange) {
	x.listener, l.queue = l, append(l.queue, x)
	x.expireAfter(l.cfg.Expiry)
	l.count(x, +1)
	l.pending++
	l.m.pending++
	trySend(l.arrived, struct{}{})
}

// remove takes a request out of the backlog.
func (l *Listener) remove(x *Exchange) {
	l.queue = without(l.queue, x)
	l.pending--
	l.m.pending--
}

// count changes the number of exchanges that x's peer has.
func (l *Listener) count(x *Exchange, change int) {
	peer := x.Path.Dst.Addr()
	if l.perPeer[peer] += change; l.perPeer[peer] == 0 {
		delete(l.perPeer, peer)
	}
}
