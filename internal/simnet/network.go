// Package simnet is an in-memory IP network with seeded faults, behind the interfaces of package
// link. It has no goroutine of its own and one timer, so it runs alike in real time and in a
// testing/synctest bubble.
//
// A wire is one direction of a link, with its own faults. A datagram first meets the rules, which
// act on single packets. It then crosses the wire from its sender's host to its receiver's, and the
// receiver's inbound wire, which all senders share. Last it enters the socket's buffer.
//
// Everything is safe for concurrent use.
package simnet

import (
	"encoding/binary"
	"math/rand/v2"
	"net/netip"
	"sync"
	"time"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/packing"
	"github.com/goroce/roce/packet"
)

// Config configures a Network.
type Config struct {
	Seed   uint64
	Faults Faults // of every wire between two hosts that has none of its own

	// Tap sees each packet as it is sent. It runs under the network's lock.
	Tap func(packet.Datagram)
}

// A Network joins hosts.
type Network struct {
	seed  uint64
	tap   func(packet.Datagram)
	start time.Time

	// mu guards what follows, and the network's hosts, sockets, wires and rules.
	mu          sync.Mutex
	hosts       []*Host
	owners      map[netip.Addr]*Host
	settings    map[hop]Faults // a nil end stands for any host
	wires       map[hop]*wire
	partitioned map[hop]bool
	rules       []*Rule
	nat         *nat // nil without one
	agenda      agenda
	timer       *time.Timer
	inFlight    int // bytes of buffer that flights hold
	history     history
	stats       Stats
	closed      bool
}

// A hop is one direction between two hosts.
type hop struct{ from, to *Host }

// New returns a network without hosts.
func New(cfg Config) *Network {
	return &Network{
		seed: cfg.Seed, tap: cfg.Tap, start: time.Now(),
		owners:      map[netip.Addr]*Host{},
		settings:    map[hop]Faults{{}: cfg.Faults},
		wires:       map[hop]*wire{},
		partitioned: map[hop]bool{},
	}
}

// Close discards what is in flight, and whatever is sent later.
func (n *Network) Close() {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.closed, n.agenda, n.rules = true, agenda{}, nil
	if n.timer != nil {
		n.timer.Stop()
	}
}

// SetFaults sets the faults of one direction. A nil host stands for every other host. If several
// settings apply, the one that names more hosts wins, and then the one that names the sender.
func (n *Network) SetFaults(from, to *Host, f Faults) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.settings[hop{from, to}] = f
	for h, w := range n.wires {
		w.Faults = n.faults(h)
	}
}

func (n *Network) faults(h hop) Faults {
	if h.from == h.to {
		return n.settings[h]
	}
	for _, key := range [...]hop{h, {from: h.from}, {to: h.to}} {
		if f, ok := n.settings[key]; ok {
			return f
		}
	}
	return n.settings[hop{}]
}

// Partition cuts one direction, or mends it, without changing its faults.
func (n *Network) Partition(from, to *Host, partitioned bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.partitioned[hop{from, to}] = partitioned
}

func (n *Network) wire(h hop) *wire {
	w := n.wires[h]
	if w == nil {
		w = &wire{Faults: n.faults(h), rand: rand.New(n.stream(wireStream, h.from.index, h.to.index))}
		n.wires[h] = w
	}
	return w
}

// Each kind of user has random streams of its own.
const (
	wireStream = iota
	inboundStream
	hostStream
	natStream
	clockStream
)

// stream returns the generator for one purpose, so that traffic on one wire never changes the
// random numbers of another.
func (n *Network) stream(kind, a, b int) *rand.ChaCha8 {
	var key [32]byte
	for i, word := range [...]uint64{n.seed, uint64(kind), uint64(a), uint64(b)} {
		binary.LittleEndian.PutUint64(key[8*i:], word)
	}
	return rand.NewChaCha8(key)
}

func (n *Network) now() time.Duration { return time.Since(n.start) }

// send launches a copy of b, whose ICRCs are filled in, towards each host that it is for.
func (n *Network) send(from *Host, b *link.Batch, ident func(i int) packet.Ident) {
	if n.closed {
		return
	}
	now, first := n.now(), n.history.next
	for i, payload := range b.All() {
		n.stats.Sent++
		n.history.add(now, b.Envelope, payload)
		if n.tap != nil {
			for d := range packing.Unpack(b.Datagram(payload, ident(i))) {
				n.tap(d)
			}
		}
	}
	b = n.translate(from, b)
	dst := b.Dst.Addr().WithZone("")
	switch to := n.owners[dst]; {
	case to != nil:
		n.launch(hop{from, to}, b, first, now)
	case dst.IsMulticast():
		for _, to := range n.hosts {
			if to.socketFor(b.Dst) != nil {
				n.launch(hop{from, to}, b, first, now)
			}
		}
	default:
		n.note(first, b.Len(), unreachable)
	}
	n.advance(now)
}

// launch sends b over one hop. It keeps the batch whole, as the kernel's receive offload (GRO)
// would, unless its datagrams may meet different fates.
func (n *Network) launch(h hop, b *link.Batch, serial uint64, now time.Duration) {
	step := len(b.Buf)
	if len(n.rules) > 0 || !n.wire(h).uniform() || !h.to.inbound.uniform() {
		step = b.Size()
	}
	for at := 0; at < len(b.Buf); at, serial = at+step, serial+1 {
		f := n.newFlight(h, b.Clone(at, min(at+step, len(b.Buf))), serial)
		if f != nil && n.applyRules(f, now) {
			n.depart(f, now)
		}
	}
}

func (n *Network) depart(f *flight, now time.Duration) {
	if n.partitioned[f.hop] {
		n.discard(f, partitioned)
		return
	}
	n.cross(n.wire(f.hop), f, now)
}

// arrive moves a flight on from the end of a wire.
func (n *Network) arrive(f *flight) {
	if !f.inbound {
		f.inbound = true
		n.cross(&f.to.inbound, f, f.due)
		return
	}
	switch s := f.to.socketFor(f.batch.Dst); {
	case s == nil:
		n.discard(f, unreachable)
	case !s.fits(f.batch):
		s.info.Overflows += uint64(f.batch.Len())
		n.discard(f, overflowed)
	default:
		n.stats.Delivered += uint64(f.batch.Len())
		n.inFlight -= cap(f.batch.Buf)
		s.enqueue(f.batch)
	}
}
