// Package path holds all that a device knows about a remote device: the round trip,
// how much may be in flight, and what the route can carry. Every packet to that device
// leaves through its [Path].
//
// A queue pair holds its path through a [Flow]. In a step it asks the flow for a
// [Turn]. The path decides how much the queue pair may send (share.go), and then
// pulls that many packets from it into a batch (turn.go). A short batch may wait in
// the path's outbox until other queue pairs have added theirs (outbox.go).
//
// Packets are copied into the batch within the step, so the path never refers to the
// application's memory. No lock of this package is held while they are copied, so a
// queue pair that stalls there holds up no other.
package path

import (
	"net/netip"
	"sync"
	"time"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/sched"
)

const (
	// A path that no queue pair uses is kept for between one and two times idleTime,
	// so that the next connection starts at full speed.
	idleTime = time.Minute

	// maxIdle bounds such paths, however many addresses we answer.
	maxIdle = 1024
)

// An Exit is the way from a device to the network.
type Exit interface {
	// Leaving is shown each batch once, sealed, just before it is sent.
	Leaving(*link.Batch)

	// Send is [link.Socket.Send], on the socket for the batch's source.
	Send(*link.Batch) error

	// Left is told how the sending of a batch ended.
	Left(*link.Batch, error)

	// SourcePorts returns the ports from which a local address can send, the listening one first.
	SourcePorts(local netip.Addr) []uint16
}

// A Config is what the paths of one device have in common.
type Config struct {
	Clock       sched.Clock
	Exit        Exit
	GSO         bool // the sockets can make segmented sends
	MaxInFlight int  // what this device can take in one burst
	Overhead    int  // bytes that the exit adds to each datagram
	NoICRC      bool // nobody would read it
	Self
}

// A Table holds the paths of one device. It is safe for concurrent use.
//
// A path is found by the address at which the peer listens, which a connection or a
// destination names. It is never found from a packet that arrives, since a peer may send
// from any port.
type Table struct {
	cfg    Config
	firing sync.WaitGroup // the timers of hellos
	timers punctuality

	mu      sync.Mutex // guards what follows, and each path's users, idle and swept
	paths   map[key]*Path
	idle    queue[Path] // those without users, the least valuable first
	sweeper sched.Timer
	closed  bool
}

// NewTable returns a table without paths.
func NewTable(cfg Config) *Table {
	t := &Table{cfg: cfg, paths: make(map[key]*Path)}
	t.timers.try(cfg.Clock)
	return t
}

// segments returns how many packets of a size one send can carry.
func (t *Table) segments(size int) int { return link.Segments(size + t.cfg.Overhead) }

// A key names a path. It has our own port, since a forwarded address may lead to another device
// from each.
type key struct {
	netip.AddrPort
	from uint16
}

// peerOf returns the key of the path that e leads along. A link-local address means
// another device on each interface, and it is the source that names the interface.
func peerOf(e link.Envelope) key {
	if ip := e.Dst.Addr(); ip.IsLinkLocalUnicast() {
		e.Dst = netip.AddrPortFrom(ip.WithZone(e.Src.Addr().Zone()), e.Dst.Port())
	}
	return key{e.Dst, e.Src.Port()}
}

// open returns the path to peer, which lasts at least until the caller releases it.
func (t *Table) open(peer key) *Path {
	t.mu.Lock()
	defer t.mu.Unlock()
	p := t.paths[peer]
	if p == nil {
		p = newPath(t, peer)
		t.paths[peer] = p
	}
	t.idle.remove(&p.idle)
	p.users++
	return p
}

func (t *Table) release(p *Path) {
	t.mu.Lock()
	defer t.mu.Unlock()
	p.users--
	if p.users > 0 {
		return
	}
	wasEmpty := t.idle.len == 0
	p.swept = false
	if p.hasLearned() {
		t.idle.pushBack(&p.idle)
	} else {
		t.idle.pushFront(&p.idle) // so that answering strangers pushes out no real peer
	}
	if t.idle.len > maxIdle {
		t.forget(t.idle.first())
	}
	if wasEmpty {
		t.planSweep()
	}
}

func (t *Table) forget(p *Path) {
	t.idle.remove(&p.idle)
	delete(t.paths, p.peer)
}

func (t *Table) planSweep() {
	switch {
	case t.closed:
	case t.sweeper == nil:
		t.sweeper = t.cfg.Clock.AfterFunc(idleTime, t.sweep)
	default:
		t.sweeper.Reset(idleTime)
	}
}

// sweep forgets the paths that were already idle at the last sweep.
func (t *Table) sweep() {
	t.mu.Lock()
	defer t.mu.Unlock()
	for p := range t.idle.all() {
		if p.swept {
			t.forget(p)
		}
		p.swept = true
	}
	if t.idle.len > 0 {
		t.planSweep()
	}
}

// Send sends a batch that belongs to no queue pair, such as the connection manager's.
// It leaves after all that queue pairs have sent to that peer. The caller keeps b.
func (t *Table) Send(b *link.Batch) error {
	p := t.open(peerOf(b.Envelope))
	defer t.release(p)
	p.Flush()
	return p.send(b)
}

// Close stops the table's timers.
func (t *Table) Close() {
	defer t.firing.Wait()
	t.mu.Lock()
	defer t.mu.Unlock()
	t.closed = true
	if t.sweeper != nil {
		t.sweeper.Stop()
	}
}
