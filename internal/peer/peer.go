// Package peer has one object for each remote device. A [Peer] knows which instance of the device is up, which
// extensions it speaks, the path MTU to it and the queue pairs that lead to it, and decides whether it lives.
//
// It learns by asking. Each question is a hello, which docs/internals/extensions.md describes. question.go sends,
// repeats and matches them all, for a queue pair that wants to know who its peer is (member.go), for path MTU
// discovery (mtu.go), and for keepalives (liveness.go). The other signs of a peer's end are ICMP errors (icmp.go)
// and the end of an encrypted session (session.go).
package peer

import (
	"context"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/goroce/roce/internal/hello"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/internal/sched"
	"github.com/goroce/roce/internal/seal"
	"github.com/goroce/roce/packet"
)

const (
	// A peer that nobody uses is kept for between one and two times idleTime, so that the next connection
	// starts at full speed.
	idleTime = time.Minute

	// maxIdle bounds such peers, however many addresses we answer.
	maxIdle = 1024
)

// A Config describes the local device.
type Config struct {
	Paths      path.Device // without Open
	Extensions bool        // without it the device sends no hello
	Seed       [32]byte    // which a peer must not be able to guess
	Log        *zap.Logger

	// Datagrams returns the UD queue pair with a number, or nil. Those have no one peer to be a member of.
	Datagrams func(packet.QPN) QP
}

// A Table holds the peers of one device. It is safe for concurrent use.
//
// A peer is found by the address at which it listens, which a connection or a destination names. It is
// never found from a queue pair's packet, since that may come from any port.
type Table struct {
	*path.Device
	Seal *seal.Endpoint // nil unless the device encrypts; set before the table is used

	cfg      Config
	instance hello.Instance
	sending  sync.WaitGroup // hellos
	closed   context.Context
	close    context.CancelFunc
	hops     hops

	mu      sync.Mutex // guards what follows. It is taken after a peer's lock.
	random  *rand.Rand
	peers   map[netip.AddrPort][]*Peer // by their address without a zone
	sweeper sched.Timer                // nil unless it is set

	// These have the peers without users, and whether each was so at the last sweep. Those whose paths
	// have learned nothing are kept apart, so that answering strangers does not push out the others.
	known, strangers map[*Peer]bool
}

// NewTable returns a table without peers.
func NewTable(cfg Config) *Table {
	t := &Table{
		cfg: cfg, random: rand.New(rand.NewChaCha8(cfg.Seed)),
		peers: make(map[netip.AddrPort][]*Peer), known: make(map[*Peer]bool), strangers: make(map[*Peer]bool),
	}
	t.closed, t.close = context.WithCancel(context.Background())
	cfg.Paths.Open = func(key path.Key) *path.Path { return t.open(key).path }
	t.Device, t.instance = &cfg.Paths, hello.Instance(t.random.Uint64())
	return t
}

// A Peer is one remote device. It is safe for concurrent use.
type Peer struct {
	table *Table
	key   path.Key
	path  *path.Path

	// The table's lock guards these.
	users int
	idle  map[*Peer]bool // the table's set that has it, if it has no users

	said     atomic.Pointer[Info]   // by the latest instance to send a hello
	answer   atomic.Pointer[answer] // to the latest question that has one
	offering sync.Mutex             // see OfferMTU

	mu       sync.Mutex // guards what follows, and the members. Nothing is sent under it; see unlock.
	members  map[hello.Name]*Member
	byRemote map[packet.QPN]*Member // the latest to join for each of the peer's queue pairs
	questions
	pathMTU
	liveness
}

func (p *Peer) now() time.Duration { return p.table.Clock.Now() }

// Open returns the peer that a route leads to. The caller releases it.
func (t *Table) Open(route link.Envelope) *Peer { return t.open(path.KeyOf(route)) }

func (t *Table) open(key path.Key) *Peer {
	t.mu.Lock()
	defer t.mu.Unlock()
	addr := withoutZone(key.Addr)
	for _, p := range t.peers[addr] {
		if p.key == key {
			if p.users++; p.idle != nil {
				delete(p.idle, p)
				p.idle = nil
			}
			return p
		}
	}
	p := &Peer{table: t, key: key, users: 1, questions: questions{secret: t.random.Uint64()}}
	p.path = t.NewPath(key, p.Release)
	t.peers[addr] = append(slices.Clip(t.peers[addr]), p)
	return p
}

// at returns the peers that have an address, from any of our ports. The slice never changes.
func (t *Table) at(addr netip.AddrPort) []*Peer {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.peers[withoutZone(addr)]
}

func withoutZone(addr netip.AddrPort) netip.AddrPort {
	return netip.AddrPortFrom(addr.Addr().WithZone(""), addr.Port())
}

// Release undoes [Table.Open].
func (p *Peer) Release() {
	t := p.table
	t.mu.Lock()
	defer t.mu.Unlock()
	if p.users--; p.users > 0 {
		return
	}
	for _, set := range []map[*Peer]bool{t.strangers, t.known} {
		if len(t.strangers)+len(t.known) == maxIdle {
			for other := range set {
				t.forget(other)
				break
			}
		}
	}
	if p.idle = t.strangers; p.path.HasLearned() {
		p.idle = t.known
	}
	p.idle[p] = false
	t.planSweep()
}

func (t *Table) forget(p *Peer) {
	delete(p.idle, p)
	addr := withoutZone(p.key.Addr)
	if t.peers[addr] = slices.DeleteFunc(slices.Clone(t.peers[addr]), func(other *Peer) bool { return other == p }); len(t.peers[addr]) == 0 {
		delete(t.peers, addr)
	}
}

func (t *Table) planSweep() {
	if t.sweeper == nil && t.closed.Err() == nil {
		t.sweeper = t.Clock.AfterFunc(idleTime, t.sweep)
	}
}

// sweep forgets the peers that were already idle at the last sweep.
func (t *Table) sweep() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.sweeper = nil
	for _, peers := range []map[*Peer]bool{t.strangers, t.known} {
		for p, wasIdle := range peers {
			if peers[p] = true; wasIdle {
				t.forget(p)
			} else {
				t.planSweep()
			}
		}
	}
}

// Send is [path.Path.Send], along the path that b is addressed to.
func (t *Table) Send(b *link.Batch) error {
	p := t.Open(b.Envelope)
	defer p.Release()
	return p.path.Send(b)
}

// between returns a random time, which keeps connections that began together from staying in step.
func (t *Table) between(least, most time.Duration) time.Duration {
	t.mu.Lock()
	defer t.mu.Unlock()
	return least + time.Duration(t.random.Int64N(int64(most-least)+1))
}

// Close returns once no hello is sent any more.
func (t *Table) Close() {
	t.mu.Lock()
	if t.close(); t.sweeper != nil {
		t.sweeper.Stop()
	}
	t.mu.Unlock()
	t.sending.Wait()
}
