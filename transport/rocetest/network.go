package rocetest

import (
	"math/rand/v2"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/goroce/roce/internal/hello"
	"github.com/goroce/roce/internal/simnet"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/packet/mad"
)

// seedVariable names the environment variable that overrides Config.Seed.
const seedVariable = "ROCETEST_SEED"

// Config configures a Network. The zero Config is a perfect network.
type Config struct {
	_ struct{} // keyed literals only

	// Seed decides faults, keys, addresses of regions, queue pair numbers and first packet sequence
	// numbers. Zero picks a new seed for each run. The environment variable ROCETEST_SEED overrides
	// it.
	Seed uint64

	// Link describes each direction between two hosts, until [Network.SetLink]
	// says otherwise.
	Link Link

	// Tap sees every packet as it is sent, even one that is lost later, one call at a time. Packets that
	// share a datagram are shown as if each had its own. It must not keep the payload, block or call the network.
	Tap func(packet.Datagram)
}

// A Link describes one direction between hosts. The zero Link loses nothing
// and takes no time. Probabilities are for each packet, from 0 to 1.
type Link struct {
	Loss      float64 // the packet vanishes
	Duplicate float64 // it arrives twice
	Reorder   float64 // later ones overtake it
	Corrupt   float64 // a bit flips, so the receiver's UDP checksum discards it

	Delay  time.Duration // one way
	Jitter time.Duration // a random extra delay of up to this, which keeps order

	Bandwidth int64 // in bits per second, counting IP headers; 0 for no limit
	Queue     int   // bytes that can wait for Bandwidth before packets drop; 0 for 1 MiB
	MarkAbove int   // queued bytes above which ECN-capable packets are marked CE; 0 for never

	MTU int // the largest IP packet; 0 for 9000

	// HiddenMTU is the largest IP packet that a hop on the way passes. Larger packets vanish. The
	// hosts know of MTU, but nothing tells them of this limit. It is 0 for no such hop.
	HiddenMTU int

	// LossBurst is the mean length of a run of lost packets. Loss is still the share of all packets
	// that are lost. With 0 or 1, packets are lost independently.
	LossBurst int

	// A packet that Reorder picks is overtaken by ReorderBy others, if they follow closely; 0 means
	// one. If ReorderDelay is set instead, the packet arrives that much later, however many pass it
	// meanwhile.
	ReorderBy    int
	ReorderDelay time.Duration
}

// Stats count a network's datagrams, each of which has one packet or more.
type Stats struct {
	Sent      uint64
	Delivered uint64 // to a device, duplicates included

	Lost        uint64 // to Link.Loss, Link.HiddenMTU or a rule
	Corrupted   uint64
	Overflowed  uint64 // a queue or a socket buffer was full
	Unreachable uint64 // there was a partition, or no device at the address

	Duplicated uint64
	Reordered  uint64
	Marked     uint64 // with ECN's "congestion experienced" (CE)
}

// A Network is a set of hosts that can all reach each other.
type Network struct {
	t        testing.TB
	sim      *simnet.Network
	seed     uint64
	reported atomic.Bool

	mu       sync.Mutex // taken before a host's
	hosts    []*Host
	lastAddr netip.Addr // the latest that NewHost chose
}

// NewNetwork returns a network without hosts, which lasts as long as t. If t
// fails, it logs the seed and the last packets.
func NewNetwork(t testing.TB, cfg Config) *Network {
	t.Helper()
	n := &Network{t: t, seed: cfg.Seed, lastAddr: netip.AddrFrom4([4]byte{10})}
	if text := os.Getenv(seedVariable); text != "" {
		var err error
		n.seed, err = strconv.ParseUint(text, 0, 64)
		n.check(seedVariable, err)
	} else if n.seed == 0 {
		n.seed = 1 + rand.Uint64N(1e9) // short enough to type
	}
	n.sim = simnet.New(simnet.Config{Seed: n.seed, Faults: n.faults(cfg.Link), Tap: cfg.Tap})
	t.Cleanup(n.sim.Close)
	n.cleanup(func() {})
	return n
}

// cleanup runs f when the test ends. A failed test's report is logged before the first f runs, so
// that the packets of closing do not push the interesting ones out of the history.
func (n *Network) cleanup(f func()) {
	n.t.Cleanup(func() {
		if n.t.Failed() && !n.reported.Swap(true) {
			n.t.Logf("rocetest: repeat with %s=%d. The last packets:\n%s", seedVariable, n.seed, strings.TrimRight(n.sim.History(describe), "\n"))
		}
		f()
	})
}

func describe(p *packet.Packet) string {
	if m := management(p); m != nil {
		return "CM " + m.String()
	}
	if hello.Is(p) {
		return "hello " + hello.Describe(p.Payload)
	}
	return p.String()
}

// management returns the connection-management message in p, if there is one.
func management(p *packet.Packet) mad.Message {
	if p.Opcode != packet.UDSendOnly || p.DestQP != packet.ManagementQPN {
		return nil
	}
	m, err := mad.Parse(p.Payload)
	if err != nil {
		return nil
	}
	return m
}

func (n *Network) check(what string, err error) {
	if err != nil {
		n.t.Helper()
		n.t.Fatalf("rocetest: %s: %v", what, err)
	}
}

func (n *Network) faults(l Link) simnet.Faults {
	n.t.Helper()
	n.check("Link", simnet.Faults(l).Check())
	return simnet.Faults(l)
}

// Seed returns the seed in use, for a test that has random choices of its own.
func (n *Network) Seed() uint64 { return n.seed }

// Stats returns the counts so far.
func (n *Network) Stats() Stats { return Stats(n.sim.Stats()) }

// SetLink describes the direction from one host to another, for the packets sent from now on. A nil
// host stands for every other host. If several settings apply, the one that names more hosts wins,
// and then the one that names the sender.
func (n *Network) SetLink(from, to *Host, l Link) {
	n.t.Helper()
	n.sim.SetFaults(n.own(from), n.own(to), n.faults(l))
}

// Partition makes what a and b send each other vanish, until [Network.Heal].
// Packets already on their way arrive. To cut one direction, give it a Loss of 1.
func (n *Network) Partition(a, b *Host) {
	n.t.Helper()
	n.partition(a, b, true)
}

// Heal ends a partition. The links are as they were before it.
func (n *Network) Heal(a, b *Host) {
	n.t.Helper()
	n.partition(a, b, false)
}

func (n *Network) partition(a, b *Host, partitioned bool) {
	n.t.Helper()
	if a == nil || b == nil {
		n.t.Fatal("rocetest: a partition needs two hosts")
	}
	n.sim.Partition(n.own(a), n.own(b), partitioned)
	n.sim.Partition(b.sim, a.sim, partitioned)
}

// own returns the simulator's side of h, which may be nil.
func (n *Network) own(h *Host) *simnet.Host {
	if h == nil {
		return nil
	}
	if h.net != n {
		n.t.Helper()
		n.t.Fatal("rocetest: the host belongs to another network")
	}
	return h.sim
}
