package path

import (
	"errors"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goroce/roce/internal/link"
)

// gsoPause is how long a path sends singly after its route has refused a segmented
// send. Routes change, so it tries again after that.
const gsoPause = time.Minute

// A Path is the way to one remote device. It is safe for concurrent use.
type Path struct {
	device  *Device
	key     Key
	release func()

	singlyUntil atomic.Int64 // the end of a gsoPause, or 0
	coalesces   atomic.Bool  // the peer's packets arrive in large batches

	bulkUntil atomic.Int64 // the latest of its flows', or 0 once that is known to have passed

	spreadFlows atomic.Uint32 // how many flows have been given a source port
	spreadFrom  atomic.Int64  // the end of a spreadPause, or 0

	outbox outbox

	mu sync.Mutex // guards what follows, and each flow's share
	control
	sharing
	carried   meter         // what our requests have delivered, and our responses have sent
	handshake time.Duration // the shortest round trip of one, or 0
}

// NewPath returns a path. Whoever has had it from [Device.Open] ends their use of it with release.
func (d *Device) NewPath(key Key, release func()) *Path {
	return &Path{device: d, key: key, release: release}
}

func (p *Path) now() time.Duration { return p.device.Clock.Now() }

// HasLearned reports whether forgetting p would lose anything.
func (p *Path) HasLearned() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.cc != nil || p.singlyUntil.Load() != 0
}

// A View is a snapshot of a path.
type View struct {
	Addr     netip.AddrPort
	Rate     float64       // the estimate of its bottleneck, in bytes a second
	Carried  float64       // the bytes a second of its latest traffic
	RTT      time.Duration // smoothed; 0 until measured
	LeastRTT time.Duration
	Window   int // the congestion window
	Charged  int // what its flows hold of that, and of the allowance beside it
}

// View returns a snapshot of a path that a reliable flow has joined.
func (p *Path) View() View {
	p.mu.Lock()
	defer p.mu.Unlock()
	return View{
		Addr: p.key.Addr, Rate: float64(p.cc.Rate()), Carried: float64(p.carried.rate()),
		RTT: p.rtt.Smoothed, LeastRTT: p.cc.LeastRTT(), Window: p.cc.Window, Charged: p.charged + p.priority,
	}
}

// Send sends a batch that belongs to no queue pair, such as the connection manager's. It leaves after
// all that queue pairs have sent along the path. The caller keeps b.
func (p *Path) Send(b *link.Batch) error {
	p.Flush()
	return p.send(b)
}

// send sets the ICRCs of b and sends it, in one segmented send if the route allows.
func (p *Path) send(b *link.Batch) error {
	exit := p.device.Exit
	p.prepare(b, b.Len() > 1 && p.canSegment())
	exit.Leaving(b)
	err := exit.Send(b)
	if errors.Is(err, link.ErrNoGSO) {
		p.prepare(b, false)
		err = exit.Send(b)
		if err == nil { // otherwise the fault was not in the segmenting
			p.singlyUntil.Store(int64(p.now() + gsoPause))
		}
	}
	exit.Left(b, err)
	return err
}

func (p *Path) prepare(b *link.Batch, segmented bool) {
	if b.Counted = segmented; !p.device.NoICRC {
		b.SetICRC(segmented)
	}
}

func (p *Path) canSegment() bool {
	until := p.singlyUntil.Load()
	return p.device.GSO && (until == 0 || p.now() >= time.Duration(until))
}
