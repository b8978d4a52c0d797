// Package engine is the plumbing that the queue pairs of one device share: the
// way in from the sockets and the way out, budgets, counters and limits. It
// knows nothing of the transport protocol, and nothing of real sockets.
package engine

import (
	crand "crypto/rand"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet"
)

// Errors that the public packages hand on.
var (
	ErrLimit  = errors.New("limit reached")
	ErrClosed = fmt.Errorf("device is closed: %w", net.ErrClosed)
)

// An Env is the world that a device runs in.
type Env struct {
	Network link.Network

	// Seed, if set, makes keys, bases, QP numbers and PSNs repeatable.
	Seed *[32]byte

	// Intercept, if set, is asked about each send request as it starts, on the
	// queue pair's goroutine.
	Intercept func(Request) Fault
}

// A Request identifies a send request to [Env.Intercept].
type Request struct {
	QPN     packet.QPN
	ID      uint64
	Op      uint8 // a qp.Opcode
	Peer    netip.AddrPort
	PeerQPN packet.QPN
}

// A Fault makes a request fail. The zero Fault lets it be.
type Fault struct {
	Status uint8 // a qp.Status
	After  bool  // the request first takes effect at the peer

	// Struck, if set, is called on the queue pair's goroutine as it fails.
	Struck func()
}

// Limits mirrors transport.Limits, which documents the fields.
//
//nolint:revive // QPs is the plural of QP
type Limits struct {
	QPs                int
	Regions            int
	QueueDepth         int
	CQSize             int
	SGEs               int
	Inline             int
	ReadDepth          int
	PendingConnections int
	ReceiveMemory      int
}

// WithDefaults returns l with each zero replaced by its default.
func (l Limits) WithDefaults() (Limits, error) {
	for _, f := range []struct {
		name           string
		value          *int
		fallback, most int
	}{
		{"QPs", &l.QPs, 1 << 16, 1 << 23},
		{"Regions", &l.Regions, 1 << 18, 1 << 22},
		{"QueueDepth", &l.QueueDepth, 1 << 15, 1 << 22},
		{"CQSize", &l.CQSize, 1 << 20, 1 << 24},
		{"SGEs", &l.SGEs, 32, 1 << 10},
		{"Inline", &l.Inline, 1 << 10, 1 << 20},
		{"ReadDepth", &l.ReadDepth, 128, 255},
		{"PendingConnections", &l.PendingConnections, 1 << 10, 1 << 20},
		{"ReceiveMemory", &l.ReceiveMemory, 64 << 20, 1<<31 - 1},
	} {
		if *f.value < 0 || *f.value > f.most {
			return l, fmt.Errorf("limit %s is %d, outside 0 to %d", f.name, *f.value, f.most)
		}
		if *f.value == 0 {
			*f.value = f.fallback
		}
	}
	if l.ReceiveMemory < minReceiveMemory {
		return l, fmt.Errorf("limit ReceiveMemory is %d, below %d", l.ReceiveMemory, minReceiveMemory)
	}
	return l, nil
}

// A Wire is a device's sockets, as its queue pairs see them.
type Wire interface {
	// Addr returns the device's address, which may be a wildcard, and the
	// largest path MTU of its port.
	Addr() (addr netip.AddrPort, mtu int)

	// Route is [link.Network.Route], kept to the device's own addresses.
	Route(from, dst netip.Addr) (src netip.Addr, linkMTU int, err error)

	// Socket returns the socket for the family of an address from Route.
	Socket(local netip.Addr) link.Socket
}

// Config is what a Host is made from.
type Config struct {
	Env
	Wire          Wire
	Limits        Limits // with defaults
	SocketBuffer  int    // as granted
	Batched       bool   // the sockets take the fast path, on which posters may send
	Log           *zap.Logger
	Tap           func(packet.Datagram)
	OnDrop        func(packet.Drop)
	AcceptBadICRC bool

	// Management is handed each intact packet for QP 1, on a socket's goroutine.
	Management func(path link.Path, datagram []byte)
}

// A Host is one device's engine. It is safe for concurrent use.
type Host struct {
	Config
	Window int // bytes that may be in flight to one peer

	epoch   time.Time
	done    chan struct{}
	regions atomic.Int64
	queued  atomic.Int64 // bytes in all inboxes
	traffic traffic
	tally   tally
	logged  logLimiter

	randomMu sync.Mutex
	random   *rand.ChaCha8

	groupsMu sync.Mutex // serialises joining and leaving; taken before mu

	mu      sync.RWMutex
	closed  bool
	ports   map[packet.QPN]*Port
	groups  map[netip.Addr]group
	peers   map[netip.AddrPort]*peer
	closers map[*func()]struct{}
}

// NewHost returns a host with no queue pairs.
func NewHost(cfg Config) *Host {
	var seed [32]byte
	if cfg.Seed != nil {
		seed = *cfg.Seed
	} else {
		_, _ = crand.Read(seed[:]) // never fails
	}
	if cfg.Log == nil {
		cfg.Log = zap.NewNop()
	}
	return &Host{
		Config:  cfg,
		Window:  windowFor(cfg.SocketBuffer, cfg.Limits.ReceiveMemory/inboxShares),
		epoch:   time.Now(),
		done:    make(chan struct{}),
		random:  rand.NewChaCha8(seed),
		ports:   make(map[packet.QPN]*Port),
		groups:  make(map[netip.Addr]group),
		peers:   make(map[netip.AddrPort]*peer),
		closers: make(map[*func()]struct{}),
	}
}

// Now returns the time since the host was made.
func (h *Host) Now() time.Duration { return time.Since(h.epoch) }

// Random returns 64 bits that a peer cannot guess.
func (h *Host) Random() uint64 {
	h.randomMu.Lock()
	defer h.randomMu.Unlock()
	return h.random.Uint64()
}

// AddRegion counts one more region or window against the limit.
func (h *Host) AddRegion() error {
	select {
	case <-h.done:
		return ErrClosed
	default:
	}
	if h.regions.Add(1) > int64(h.Limits.Regions) {
		h.RemoveRegion()
		return fmt.Errorf("%w: the device allows %d regions and windows", ErrLimit, h.Limits.Regions)
	}
	return nil
}

// RemoveRegion undoes AddRegion.
func (h *Host) RemoveRegion() { h.regions.Add(-1) }

// OnClose has Close call f, after the queue pairs have stopped, unless cancel
// is called first.
func (h *Host) OnClose(f func()) (cancel func(), err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.closed {
		return nil, ErrClosed
	}
	h.closers[&f] = struct{}{}
	return func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		delete(h.closers, &f)
	}, nil
}

// Done is closed once Close has stopped the queue pairs.
func (h *Host) Done() <-chan struct{} { return h.done }

// Close stops every queue pair and wakes every waiter. It is called once,
// while the sockets can still send.
func (h *Host) Close() {
	h.mu.Lock()
	h.closed = true
	closers := slices.Collect(maps.Keys(h.closers))
	h.mu.Unlock()
	for _, p := range h.allPorts() {
		p.owner.Stop()
	}
	for _, f := range closers {
		(*f)()
	}
	close(h.done)
}

// Sending reports whether any queue pair has a send request outstanding.
func (h *Host) Sending() bool {
	return slices.ContainsFunc(h.allPorts(), func(p *Port) bool { return p.owner.Sending() })
}

// AddressGone tells every queue pair that the host has lost an address.
func (h *Host) AddressGone(addr netip.Addr) {
	for _, p := range h.allPorts() {
		p.owner.AddressGone(addr)
	}
}

// Refuse makes a queue pair fail as if it had refused a request that its peer
// then completed with status, a qp.Status. It does not wait.
func (h *Host) Refuse(qpn packet.QPN, status uint8) {
	if p := h.port(qpn); p != nil {
		p.owner.Refuse(status)
	}
}

func (h *Host) allPorts() []*Port {
	h.mu.RLock()
	defer h.mu.RUnlock()
	return slices.Collect(maps.Values(h.ports))
}

func (h *Host) port(qpn packet.QPN) *Port {
	h.mu.RLock()
	defer h.mu.RUnlock()
	return h.ports[qpn]
}
