package cm

import (
	"errors"
	"net"
	"net/netip"
	"slices"
	"time"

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

	// SparesTaken keeps Unlisten from refusing the requests that Take has already returned.
	SparesTaken bool
}

// A Listener holds the undecided requests for one service.
type Listener struct {
	cfg             ListenConfig
	arrived, closed chan struct{}

	// The rest belongs to the machine.
	queue   []*Exchange        // not yet taken
	pending int                // undecided requests, taken or not
	held    map[netip.Addr]int // requests and connections of each peer, if there is a limit
}

// Port returns the service's port.
func (l *Listener) Port() uint16 { return l.cfg.Service.Port() }

// Arrived returns a channel that yields a value when [Machine.Take] may have a request.
func (l *Listener) Arrived() <-chan struct{} { return l.arrived }

// Closed returns a channel that is closed when the listener closes.
func (l *Listener) Closed() <-chan struct{} { return l.closed }

func (l *Listener) signal() {
	select {
	case l.arrived <- struct{}{}:
	default:
	}
}

func (l *Listener) covers(ip netip.Addr) bool {
	return !l.cfg.IP.IsValid() || l.cfg.IP.WithZone("") == ip.WithZone("")
}

func (l *Listener) allows(peer netip.Addr) bool {
	peer = peer.WithZone("")
	return len(l.cfg.Allow) == 0 || slices.ContainsFunc(l.cfg.Allow, func(p netip.Prefix) bool { return p.Contains(peer) })
}

func (l *Listener) isFullFor(peer netip.Addr) bool {
	return l.cfg.PerPeer > 0 && l.held[peer] >= l.cfg.PerPeer
}

func (l *Listener) charge(x *Exchange) {
	if l.cfg.PerPeer > 0 {
		x.charged = l
		l.held[x.Path.Dst.Addr()]++
	}
}

func (x *Exchange) uncharge() {
	if l, peer := x.charged, x.Path.Dst.Addr(); l != nil {
		if l.held[peer]--; l.held[peer] == 0 {
			delete(l.held, peer)
		}
		x.charged = nil
	}
}

func (m *Machine) ephemeralPort() uint16 {
	return ports.FirstDynamic + uint16(m.cfg.Rand()%ports.Dynamic)
}

func (m *Machine) freeService(space mad.ServiceID) (mad.ServiceID, error) {
	start := m.ephemeralPort()
	for i := range uint16(ports.Dynamic) {
		if s := space + mad.ServiceID(ports.FirstDynamic+(start+i)%ports.Dynamic); m.listeners[s] == nil {
			return s, nil
		}
	}
	return 0, errors.New("no free service port")
}

// Listen starts taking requests.
func (m *Machine) Listen(cfg ListenConfig) (l *Listener, err error) {
	if m.retired {
		return nil, net.ErrClosed
	}
	if cfg.Service.Port() == 0 {
		if cfg.Service, err = m.freeService(cfg.Service); err != nil {
			return nil, err
		}
	}
	for _, other := range m.listeners[cfg.Service] {
		if !cfg.IP.IsValid() || other.covers(cfg.IP) {
			return nil, link.ErrAddrInUse
		}
	}
	l = &Listener{cfg: cfg, held: map[netip.Addr]int{}, arrived: make(chan struct{}, 1), closed: make(chan struct{})}
	m.listeners[cfg.Service] = append(m.listeners[cfg.Service], l)
	return l, nil
}

// Unlisten closes l and refuses its undecided requests.
func (m *Machine) Unlisten(l *Listener) {
	if isClosed(l.closed) {
		return
	}
	close(l.closed)
	service := l.cfg.Service
	m.listeners[service] = slices.DeleteFunc(m.listeners[service], func(other *Listener) bool { return other == l })
	if len(m.listeners[service]) == 0 {
		delete(m.listeners, service)
	}
	for _, x := range m.requests {
		if x.listener == l && (!l.cfg.SparesTaken || slices.Contains(l.queue, x)) {
			m.refuse(x, mad.ReasonServiceID, nil, net.ErrClosed)
		}
	}
}

// Take returns the oldest request that it has not returned before, or nil.
func (m *Machine) Take(l *Listener) *Exchange {
	if len(l.queue) == 0 {
		return nil
	}
	x := l.queue[0]
	l.queue = slices.Delete(l.queue, 0, 1)
	if len(l.queue) > 0 {
		l.signal() // for the next goroutine in line
	}
	return x
}

func (m *Machine) listenerFor(service mad.ServiceID, local netip.Addr) *Listener {
	for _, l := range m.listeners[service] {
		if l.covers(local) {
			return l
		}
	}
	return nil
}
