// Package engine is what the queue pairs of one device share: the way from a socket to
// an inbox, the scheduler, the paths, and counters and limits. It knows nothing of the
// transport protocol, and nothing of real sockets.
package engine

import (
	"cmp"
	crand "crypto/rand"
	"crypto/tls"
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

	"github.com/goroce/roce/internal/cm"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/peer"
	"github.com/goroce/roce/internal/sched"
	"github.com/goroce/roce/internal/seal"
	"github.com/goroce/roce/packet"
)

// ErrClosed is the error of whatever needs a device that has been closed.
var ErrClosed = fmt.Errorf("device is closed: %w", net.ErrClosed)

// Sockets are a device's sockets and addresses, as its engine sees them.
type Sockets interface {
	// Addr returns the device's address, which may be a wildcard, and the
	// largest path MTU of its port.
	Addr() (addr netip.AddrPort, mtu int)

	// Has reports whether an address is one of the device's.
	Has(netip.Addr) bool

	// Route is [link.Network.Route], kept to the device's own addresses.
	Route(from, dst netip.Addr) (src netip.Addr, linkMTU int, err error)

	// SourcePorts returns the ports from which an address from Route can send, the device's
	// own first. The caller must not change them.
	SourcePorts(local netip.Addr) []uint16

	// Socket returns the socket for such an address and port. A port of 0 means the device's.
	Socket(local netip.AddrPort) link.Socket
}

// Config is what an Engine is made from.
type Config struct {
	Env
	Sockets       Sockets
	Granted       link.Info     // what all the sockets have
	Poll          time.Duration // how long a reader polls after traffic
	Limits        Limits        // with defaults
	Log           *zap.Logger
	Tap           func(packet.Datagram)
	OnDrop        func(packet.Drop)
	AcceptBadICRC bool
	NoExtensions  bool
	TLS           *tls.Config // nil for a device that does not encrypt
	FailFast      bool

	// Management is handed each intact packet for QP 1, by a socket's reader.
	Management func(envelope link.Envelope, datagram []byte)
}

// An Engine runs one device. It is safe for concurrent use.
type Engine struct {
	Config
	Sched       *sched.Scheduler
	Peers       *peer.Table
	Seal        *seal.Endpoint // nil without TLS
	Manager     *cm.Manager    // the device sets it before Start
	MaxInFlight int            // bytes that may be in flight to one peer
	Extensions  bool           // the device speaks more than standard RoCEv2 to peers that do

	goroutines sync.WaitGroup // the readers and the worker
	done       chan struct{}
	regions    atomic.Int64
	queued     atomic.Int64 // bytes in all inboxes
	kept       atomic.Int64 // the part of that which waits behind a gap
	seesNAT    atomic.Bool  // a translated packet has come
	notices    gate         // see mismatch.go
	traffic    traffic
	tally      tally

	randomMu sync.Mutex
	random   *rand.ChaCha8

	groupsMu sync.Mutex // serialises joining and leaving
	groups   table[netip.Addr, group]

	mu        sync.Mutex // guards what follows, but slots only against changes
	closed    bool
	slots     table[packet.QPN, Slot]
	slotCount int
	departed  departed
	closers   map[*func()]struct{}
}

// New returns an engine with no queue pairs, and no goroutines until Start.
func New(cfg Config) *Engine {
	var seed [32]byte
	if cfg.Seed != nil {
		seed = *cfg.Seed
	} else {
		_, _ = crand.Read(seed[:]) // never fails
	}
	cfg.Log = cmp.Or(cfg.Log, zap.NewNop())
	cfg.Clock = cmp.Or(cfg.Clock, sched.NewClock())
	if cfg.NewGauge == nil {
		cfg.NewGauge = sched.NewGauge
	}
	e := &Engine{
		Config:      cfg,
		Sched:       sched.New(cfg.Clock, cfg.NewGauge),
		MaxInFlight: maxInFlight(cfg.Granted.ReceiveBuffer, cfg.Limits.ReceiveMemory/inboxShares),
		Extensions:  !cfg.NoExtensions,
		done:        make(chan struct{}),
		random:      rand.NewChaCha8(seed),
		closers:     make(map[*func()]struct{}),
	}
	e.openPeers(seed)
	return e
}

// Start starts the worker, and a reader for each socket.
func (e *Engine) Start(sockets []link.Socket) {
	e.goroutines.Go(e.Sched.Work)
	for _, s := range sockets {
		e.StartReader(s.Receiver())
	}
}

// Random returns 64 bits that a peer cannot guess.
func (e *Engine) Random() uint64 {
	e.randomMu.Lock()
	defer e.randomMu.Unlock()
	return e.random.Uint64()
}

// OnClose has Close call f, after the queue pairs have stopped, unless cancel
// is called first.
func (e *Engine) OnClose(f func()) (cancel func(), err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closed {
		return nil, ErrClosed
	}
	e.closers[&f] = struct{}{}
	return func() {
		e.mu.Lock()
		defer e.mu.Unlock()
		delete(e.closers, &f)
	}, nil
}

// Done is closed once Close has stopped the queue pairs.
func (e *Engine) Done() <-chan struct{} { return e.done }

// Close stops every queue pair and wakes every waiter. It is called once,
// while the sockets can still send.
func (e *Engine) Close() {
	e.mu.Lock()
	e.closed = true
	closers := slices.Collect(maps.Keys(e.closers))
	e.mu.Unlock()
	for _, o := range e.Owners() {
		o.Stop()
	}
	for _, f := range closers {
		(*f)()
	}
	e.Sched.Close()
	e.Peers.Close()
	if e.Seal != nil {
		e.Seal.Close()
	}
	close(e.done)
}

// Wait returns when the goroutines of Start have ended, which takes Close and closing
// the sockets.
func (e *Engine) Wait() { e.goroutines.Wait() }

// Refuse is [Owner].Refuse for the queue pair with a number, if there is one.
func (e *Engine) Refuse(qpn packet.QPN, status uint8) {
	if s := e.slots.get(qpn); s != nil {
		s.owner.Refuse(status)
	}
}

// Owners returns all the queue pairs.
func (e *Engine) Owners() (owners []Owner) {
	for _, s := range e.slots.all() {
		owners = append(owners, s.owner)
	}
	return owners
}

// AddressGone tells every queue pair that the host has lost an address.
func (e *Engine) AddressGone(addr netip.Addr) {
	for _, o := range e.Owners() {
		o.AddressGone(addr)
	}
}
