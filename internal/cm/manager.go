// Package cm is the RDMA connection manager: the protocol that sets up and ends connections, and
// looks up datagram services. A connection joins two queue pairs (QPs), which are RDMA's endpoints.
// The manager's own messages travel between the QP 1 of each device, and package [mad] defines
// them.
//
// A client sends a request (REQ), the server a reply (REP) or a rejection (REJ), and the client
// confirms with "ready to use" (RTU). An MRA asks the other side to wait longer. Either side ends a
// connection with a DREQ, which a DREP confirms. A lookup is a SIDR_REQ and its SIDR_REP. An
// [Exchange] is the state of one connection or lookup, and its owner is the caller that manages its
// queue pair. As in TCP, a finished exchange stays in timewait for a while.
//
// The package knows nothing of sockets or queue pairs. Everything in it is safe for concurrent use:
// each exported method, arriving message and timer takes the lock of the [Manager], and the
// unexported methods run under it.
package cm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/goroce/roce/internal/chans"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/ports"
	"github.com/goroce/roce/packet/mad"
)

// These errors say why an exchange ended. The other possible reasons are a [*RejectError] and
// [net.ErrClosed].
var (
	ErrSilent       = errors.New("peer does not answer")
	ErrBusy         = errors.New("peer did not accept in time")
	ErrClosedByPeer = errors.New("connection closed by the peer")
	errStale        = fmt.Errorf("%w: its queue pair is in a new connection", ErrClosedByPeer)
	errExpired      = errors.New("request expired")
	errDecided      = errors.New("request was already accepted or rejected")
)

// A RejectError is a peer's refusal of a connection or a lookup.
type RejectError struct {
	Reason mad.Reason
	MTU    int // the path MTU that the peer would accept, or 0
	Data   []byte
}

// Error names the reason.
func (r *RejectError) Error() string {
	if DemandsEncryption(r.Data) {
		return "rejected: the peer encrypts, and this device does not"
	}
	return fmt.Sprint("rejected: ", r.Reason)
}

// Config connects a Manager to its device. Its functions are called under the manager's lock.
type Config struct {
	// Send transmits a message. It reports no failure, since the protocol repairs losses.
	Send func(link.Envelope, mad.Message)

	// MTU returns the largest RoCE MTU between two addresses.
	MTU func(local, peer netip.Addr) (int, error)

	// Refused is told of each request that no application got to see.
	Refused func(peer netip.AddrPort, request mad.Message, why string)

	// GUID identifies the device. It is from [MarkedGUID], or else zero for a random one, so that a
	// restarted device is never taken for its predecessor. If it is marked, ProbeCame reports whether
	// a probe for a path MTU has lately come from the peer that an envelope leads to.
	GUID      mad.GUID
	ProbeCame func(back link.Envelope, mtu int) bool

	Rand       func() uint64
	MaxPending int  // undecided requests, over all listeners
	FailFast   bool // a request that is known not to have arrived is not sent again
}

const backlogLen = 1024 // messages that wait for the manager's goroutine

// A Manager is one device's connection manager.
type Manager struct {
	cfg Config

	// Handling a message takes system calls, and a send may itself report an ICMP error. So the
	// readers of sockets and the senders only queue their news, for a goroutine.
	backlog chan func()
	closed  chan struct{}
	workers sync.WaitGroup

	mu        sync.Mutex
	exchanges map[mad.CommID]*Exchange // with those in timewait
	requests  map[requestKey]*Exchange // those of them that a peer began
	timewait  []*Exchange              // oldest first
	claims    map[peerQP]*Exchange
	calls     map[remoteService][]*Exchange // see maxCalls
	ports     ports.Table
	listeners map[mad.ServiceID][]*Listener
	pending   int
	retired   bool
}

// Start returns a manager with no listeners, which runs until Close.
func Start(cfg Config) *Manager {
	cfg.GUID = cmp.Or(cfg.GUID, mad.GUID(cfg.Rand()))
	m := &Manager{
		cfg: cfg, backlog: make(chan func(), backlogLen), closed: make(chan struct{}),
		exchanges: map[mad.CommID]*Exchange{},
		requests:  map[requestKey]*Exchange{},
		claims:    map[peerQP]*Exchange{},
		calls:     map[remoteService][]*Exchange{},
		listeners: map[mad.ServiceID][]*Listener{},
	}
	m.workers.Go(m.run)
	return m
}

func (m *Manager) run() {
	for {
		select {
		case handle := <-m.backlog:
			m.mu.Lock()
			handle()
			m.mu.Unlock()
		case <-m.closed:
			return
		}
	}
}

// Deliver queues a message that arrived on path. It never blocks, and returns false if it had to
// drop the message.
func (m *Manager) Deliver(path link.Envelope, msg mad.Message) bool {
	return trySend(m.backlog, func() { m.receive(path, msg) })
}

// Undelivered queues the news that a message of ours has not arrived, unless there is no room. It
// never blocks. The random ID in the message shows that the news is not forged.
func (m *Manager) Undelivered(to netip.AddrPort, msg mad.Message, why error) {
	trySend(m.backlog, func() {
		x := m.live(msg.Head().Local)
		if x != nil && x.outgoing != nil && link.SameHost(x.Path.Dst, to) && msg.Head().Transaction == x.outgoing.Head().Transaction {
			x.noteUndelivered(why)
		}
	})
}

func trySend[T any](c chan T, v T) bool {
	select {
	case c <- v:
		return true
	default:
		return false
	}
}

// live returns the exchange with an ID, or nil if there is none or it is in timewait.
func (m *Manager) live(id mad.CommID) *Exchange {
	if x := m.exchanges[id]; x != nil && x.state != finished {
		return x
	}
	return nil
}

func (m *Manager) receive(arrived link.Envelope, msg mad.Message) {
	back, x := wayBack(arrived, msg), m.live(msg.Head().Remote)
	if x != nil && x.isAsking() {
		x.adoptPath(&arrived)
	}
	switch msg := msg.(type) {
	case *mad.REQ:
		m.receiveREQ(back, msg)
	case *mad.SIDRREQ:
		m.receiveSIDRREQ(back, msg)
	default:
		if x == nil {
			m.receiveStray(back, msg)
		} else if x.hears(back) {
			x.receive(msg)
		}
	}
}

// Go runs f on a goroutine that Close waits for, as the owner of a connection needs. It returns
// [net.ErrClosed] instead if the manager has stopped.
func (m *Manager) Go(f func()) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if chans.IsReady(m.closed) {
		return net.ErrClosed
	}
	m.workers.Go(f)
	return nil
}

// Retire closes every listener, and makes later listeners and requests fail.
func (m *Manager) Retire() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.retired = true
	for service := range m.listeners {
		for len(m.listeners[service]) > 0 {
			m.listeners[service][0].close()
		}
	}
}

// Close retires the manager, abandons every handshake and ends every connection, whose owners still
// have to call [Exchange.Disconnect]. It waits up to timeout for the peers to confirm, and then for
// its goroutines. It is called once.
func (m *Manager) Close(timeout time.Duration) {
	m.Retire()
	m.mu.Lock()
	all := slices.Collect(maps.Values(m.exchanges))
	for _, x := range all {
		x.abandon(net.ErrClosed)
		x.end(net.ErrClosed)
	}
	m.mu.Unlock()

	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	for _, x := range all {
		select {
		case <-x.gone:
		case <-ctx.Done():
		}
	}

	m.mu.Lock()
	close(m.closed)
	for _, x := range m.exchanges {
		if x.stopTimer(); x.state != finished {
			x.unconfirmed = true
			x.finish(net.ErrClosed, nil)
		}
	}
	m.mu.Unlock()
	m.workers.Wait()
}
