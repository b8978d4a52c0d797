package seal

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet"
)

const (
	// These limit the bytes that may wait for handshakes: with all peers together, and with one peer.
	maxWaiting, maxWaitingForOne = 32 << 20, 2 << 20

	// failurePause keeps a stream of datagrams from starting one doomed handshake after another.
	failurePause = time.Second

	maxDialling = 1024
)

// ErrMulticast is the error for using multicast on a device that encrypts. A session has only two ends.
var ErrMulticast = errors.New("a device that encrypts cannot use multicast")

var (
	errQueueFull    = errors.New("too many packets wait for encrypted handshakes")
	errTooManyDials = errors.New("too many encrypted handshakes are under way")
	errOtherHolder  = errors.New("the peer has another certificate than before")
)

// A Tunnel is a client's way to a server. It makes a session when one is needed, and another if that is
// lost. Once its session is stale, a new tunnel takes the new connections, and this one goes on carrying
// those that it has. It is safe for concurrent use.
type Tunnel struct {
	Users atomic.Int32 // the queue pairs that are connected by hand, and send through it

	endpoint *Endpoint
	target

	session atomic.Pointer[Session] // nil unless one is confirmed and has not ended
	dial    atomic.Pointer[dial]    // nil unless a handshake is under way

	// mu guards what follows, and the start and end of a dial. It is also held while the queue is sent, so
	// that nothing overtakes it.
	mu       sync.Mutex
	queue    []*link.Batch // what waits for the handshake
	queued   int64         // bytes
	bridge   *Session      // the stale one of the tunnel before, which carries datagrams meanwhile
	failure  error
	failedAt time.Time
}

// Tunnel returns the current tunnel along a route, for the packets of queue pairs that are connected by
// hand. Its peer must own the configured ServerName or, without one, its IP address.
func (e *Endpoint) Tunnel(route link.Envelope) *Tunnel {
	return e.current(target{netip.AddrPortFrom(route.Src.Addr(), e.cfg.Port), route.Dst, e.trust.nameFor("", route.Dst.Addr())})
}

// current returns the tunnel that new connections to a target belong to.
func (e *Endpoint) current(to target) *Tunnel {
	e.mu.RLock()
	old := e.tunnels[to]
	e.mu.RUnlock()
	var stale *Session
	if old != nil {
		if stale = old.session.Load(); stale == nil || stale.isFresh(0, 0) {
			return old
		}
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if t := e.tunnels[to]; t == old || t == nil {
		e.tunnels[to] = &Tunnel{endpoint: e, target: to, bridge: stale}
		e.planSweep()
	}
	return e.tunnels[to]
}

// Remote returns the server's address.
func (t *Tunnel) Remote() netip.AddrPort { return t.remote }

// Dial returns a session along route. Its peer has proved that it owns the configured ServerName or, without
// one, host. Dials for the same addresses and name share one session, while that is fresh, and one
// handshake. Dial keeps trying until ctx ends, unless the handshake fails for a reason other than silence.
func (e *Endpoint) Dial(ctx context.Context, route link.Envelope, host string) (*Session, error) {
	for {
		t := e.current(target{route.Src, route.Dst, e.trust.nameFor(host, route.Dst.Addr())})
		t.mu.Lock()
		s, d, err := t.sessionOrDial()
		t.mu.Unlock()
		if d == nil {
			return s, err
		}
		select {
		case <-d.done:
		case <-ctx.Done():
			return nil, d.unanswered()
		}
		if d.err != nil && !errors.Is(d.err, context.DeadlineExceeded) && !errors.Is(d.err, context.Canceled) {
			return nil, d.err
		}
	}
}

// sessionOrDial returns the session, or else the handshake that is to make one. The caller holds t.mu.
func (t *Tunnel) sessionOrDial() (*Session, *dial, error) {
	if s := t.session.Load(); s != nil {
		return s, nil, nil
	}
	d, err := t.begin(nil)
	return nil, d, err
}

// replace begins a handshake that succeeds only if the server has lost s.
func (t *Tunnel) replace(s *Session) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.session.Load() == s {
		_, _ = t.begin(s) // after an error, the watch tries again
	}
}

// begin returns the handshake under way, and starts one if there is none. The caller holds t.mu.
func (t *Tunnel) begin(predecessor *Session) (*dial, error) {
	e := t.endpoint
	e.mu.Lock()
	defer e.mu.Unlock()
	switch d := t.dial.Load(); {
	case e.ctx.Err() != nil:
		return nil, net.ErrClosed
	case d != nil:
		return d, nil
	case len(e.handshakes)-e.accepting >= maxDialling:
		if e.tunnels[t.target] == t && t.isEmpty() {
			delete(e.tunnels, t.target) // or datagrams to many addresses would fill the memory
		}
		return nil, errTooManyDials
	}
	d := t.newDial(predecessor)
	t.dial.Store(d)
	e.running.Go(func() { t.conclude(d, d.run()) })
	return d, nil
}

func (t *Tunnel) isEmpty() bool { return t.session.Load() == nil && t.dial.Load() == nil }

// Send seals b and sends it in its session, or else through its tunnel or the current one. The caller keeps b.
func (e *Endpoint) Send(b *link.Batch) error {
	if s := Of(&b.Envelope); s != nil {
		return s.send(b)
	}
	if b.Tunnel != nil {
		return b.Tunnel.Send(b)
	}
	return e.Tunnel(b.Envelope).Send(b)
}

// Send implements [link.Tunnel]. If there is no session, it queues a copy of b, and does not wait for the
// handshake.
func (t *Tunnel) Send(b *link.Batch) (err error) {
	s := t.session.Load()
	if s == nil {
		if s, err = t.sessionOrQueue(b); s == nil {
			return err
		}
	}
	return s.send(b)
}

func (t *Tunnel) sessionOrQueue(b *link.Batch) (*Session, error) {
	const bookkeeping = 256
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.failure != nil && time.Since(t.failedAt) < failurePause {
		return nil, t.failure
	}
	if s, d, err := t.sessionOrDial(); d == nil {
		return s, err
	}
	if s := t.bridge; s != nil && b.Tunnel == nil && s.Err() == nil && s.isFresh(handshakeTime/2, 0) {
		return s, nil
	}
	waits := b.Clone(0, len(b.Buf))
	n := int64(cap(waits.Buf) + bookkeeping)
	if t.endpoint.waiting.Add(n) > maxWaiting || t.queued+n > maxWaitingForOne {
		t.endpoint.waiting.Add(-n)
		waits.Free()
		return nil, errQueueFull
	}
	t.queue, t.queued = append(t.queue, waits), t.queued+n
	return nil, nil
}

// conclude acts on the end of a handshake.
func (t *Tunnel) conclude(d *dial, err error) {
	e, s := t.endpoint, d.Session
	d.err = cmp.Or(err, s.Err())
	refused, unsent := errors.Is(d.err, link.ErrEncryption), d.err
	switch {
	case d.err == nil && s.doubt == nil && e.cfg.Device.Displace(t, s.holder, d.leeway()):
		unsent = errOtherHolder // some of the packets may have been meant for the former holder
	case refused:
		e.drop(packet.DropHandshake, t.remote, d.err.Error())
	case d.err != nil:
		unsent = d.unanswered()
	}
	hadQueue := t.settle(d, unsent)
	switch old := d.predecessor; {
	case old != nil && d.err == nil:
		old.end(errForgotten)
	case old != nil && refused: // which may be forged, so the old session's connections stay
		t.session.CompareAndSwap(old, nil)
		old.retire()
	}
	if refused && hadQueue {
		e.cfg.Device.TunnelRefused(t, d.err)
	}
	close(d.done)
}

// settle sends the packets that have waited, or drops them for the reason unsent, and puts the session in the
// place of the handshake. It reports whether any had waited.
func (t *Tunnel) settle(d *dial, unsent error) (hadQueue bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, b := range t.queue {
		err := unsent
		if err == nil {
			err = d.send(b)
		}
		for i := 0; err != nil && i < b.Len(); i++ {
			t.endpoint.drop(packet.DropSendFailed, t.remote, err.Error())
		}
		b.Free()
	}
	t.endpoint.waiting.Add(-t.queued)
	hadQueue, t.queue, t.queued = len(t.queue) > 0, nil, 0
	if d.err == nil {
		t.bridge, t.failure = nil, nil
		if t.session.Store(d.Session); d.Err() != nil { // it has ended meanwhile
			t.session.Store(nil)
		}
	} else if (hadQueue || t.bridge != nil) && errors.Is(d.err, link.ErrEncryption) {
		t.failure, t.failedAt = d.err, time.Now()
	}
	t.dial.Store(nil)
	return hadQueue
}
