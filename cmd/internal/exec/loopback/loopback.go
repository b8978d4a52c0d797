// Package loopback carries a device's packets to itself without its socket, as a NIC does. They still pass through
// the protocol, the faults and the tap.
package loopback

import (
	"cmp"
	"net/netip"
	"sync"
	"time"

	"github.com/goroce/roce/internal/fifo"
	"github.com/goroce/roce/internal/link"
)

const (
	// maxQueued stands for the socket's buffer. Only traffic without a window can fill it.
	maxQueued = 16 << 20

	// turn is how long a poster delivers packets before it leaves the rest to a goroutine.
	turn = 200 * time.Microsecond

	defaultHopLimit = 64
)

// A Loop is a queue of packets that have reached a device by another way than its socket. It is safe for
// concurrent use.
type Loop struct {
	deliver func(*link.Batch)

	mu     sync.Mutex // guards what follows
	queue  fifo.Queue[*link.Batch]
	queued int  // bytes
	busy   bool // a goroutine will deliver all that is queued
}

// New returns a loop that keeps its packets until Start.
func New() *Loop { return &Loop{busy: true} }

// Start has deliver called for each batch, which it takes over. The calls come one at a time.
func (l *Loop) Start(deliver func(*link.Batch)) {
	l.deliver = deliver
	go l.run(0)
}

// Put takes over a batch, and reports whether there was room for it. It does not wait.
func (l *Loop) Put(b *link.Batch) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.queued+cap(b.Buf) > maxQueued {
		b.Free()
		return false
	}
	l.queue.Push(b)
	if l.queued += cap(b.Buf); !l.busy {
		l.busy = true
		go l.run(0)
	}
	return true
}

// Do calls post, and then delivers what that has sent, and the answers to it. A short request so
// completes on the processor of the program that waits for us, and wakes nobody.
func (l *Loop) Do(post func()) {
	l.mu.Lock()
	wasBusy := l.busy
	l.busy = true
	l.mu.Unlock()
	if post(); !wasBusy {
		l.run(turn)
	}
}

// run empties the queue, but with a limit that is not 0 leaves the rest to another goroutine after so long.
func (l *Loop) run(limit time.Duration) {
	for start := time.Now(); limit == 0 || time.Since(start) < limit; {
		b := l.take()
		if b == nil {
			return
		}
		l.deliver(b)
	}
	go l.run(0)
}

func (l *Loop) take() *link.Batch {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.busy = l.queue.Len() > 0; !l.busy {
		return nil
	}
	b := l.queue.First()
	l.queue.Drop(1)
	l.queued -= cap(b.Buf)
	return b
}

// Wrap returns a network like n, but whose sockets send to themselves by way of l.
func (l *Loop) Wrap(n link.Network) link.Network { return network{n, l} }

type network struct {
	link.Network
	loop *Loop
}

func (n network) Listen(addr netip.AddrPort, opts link.Options) (link.Socket, error) {
	inner, err := n.Network.Listen(addr, opts)
	if err != nil {
		return nil, err
	}
	return socket{inner, inner.Info().Addr, n.loop}, nil
}

type socket struct {
	link.Socket
	addr netip.AddrPort
	loop *Loop
}

func (s socket) Send(b *link.Batch) error {
	if b.Dst != s.addr {
		return s.Socket.Send(b)
	}
	arrived := b.Clone(0, len(b.Buf))
	arrived.Envelope = link.Envelope{Src: s.addr, Dst: s.addr, TrafficClass: b.TrafficClass, HopLimit: cmp.Or(b.HopLimit, defaultHopLimit)}
	if !s.loop.Put(arrived) {
		return link.ErrSendFull
	}
	return nil
}
