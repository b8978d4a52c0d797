package stream

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync"

	"github.com/goroce/roce/internal/chans"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/internal/conn"
	"github.com/goroce/roce/transport/stream/internal/framing"
)

// A ListenConfig holds the settings of a stream listener.
type ListenConfig struct {
	_ struct{} // keyed literals only

	// Allow is as in [transport.ListenConfig].
	Allow []netip.Prefix

	// Backlog is how many connections may wait for Accept; default 128. Further dials are not
	// refused, but wait.
	Backlog int

	// PerPeer is how many streams one IP address may have, and how many of its devices may be
	// connected; by default any number. A stream counts until this end closes it. Further dials
	// fail with [transport.ErrFull].
	PerPeer int

	// Conn holds the settings of the connections that Accept returns.
	Conn Config
}

// A listener completes handshakes ahead of Accept, as TCP does. Streams come to it through the
// connection manager, and over the trunks that its device has already.
type listener struct {
	dev      *device
	cfg      ListenConfig
	settings trunkSettings
	requests *transport.Listener
	queue    *conn.AcceptQueue[Conn]

	mu   sync.Mutex
	held map[netip.Addr]int // how many streams each peer has, if there is a limit
}

// Listen listens for streams at addr, as [transport.Device.Listen] does. Dials
// complete before Accept is called, up to a backlog of 128. Accept returns a
// [*Conn]. Closing the listener closes only the connections not yet accepted.
func Listen(dev *transport.Device, addr string) (net.Listener, error) {
	return ListenWith(dev, addr, ListenConfig{})
}

// ListenWith is [Listen] with settings.
func ListenWith(dev *transport.Device, addr string, cfg ListenConfig) (_ net.Listener, err error) {
	cfg.Allow = slices.Clone(cfg.Allow)
	l := &listener{cfg: cfg, settings: cfg.Conn.trunkSettings(), held: make(map[netip.Addr]int)}
	if err = cfg.Conn.check(dev); err == nil {
		// Passing the attributes in Conn makes the device check them now, and negotiate their MTU.
		l.requests, err = dev.ListenWith(addr, transport.ListenConfig{
			Allow: cfg.Allow, Backlog: cfg.Backlog, PerPeer: cfg.PerPeer, Conn: transport.ConnConfig{Attr: cfg.Conn.Attr},
		})
	}
	if err != nil {
		return nil, opError("listen", nil, nil, err)
	}
	l.dev, l.queue = deviceOf(dev), conn.NewAcceptQueue(cfg.Backlog, l.requests.Done(), (*Conn).release)
	l.dev.mu.Lock()
	defer l.dev.mu.Unlock()
	l.dev.listeners = append(l.dev.listeners, l)
	go l.answerAll()
	return l, nil
}

// answerAll gives each request of the connection manager a place, and then a goroutine of its own,
// so that a peer that stalls holds up no other.
func (l *listener) answerAll() {
	defer l.Close() // it may be the device that has closed
	for {
		r, err := l.requests.Request(context.Background())
		if err != nil || !l.queue.Reserve(context.Background()) {
			return
		}
		go l.handshake(r)
	}
}

// handshake accepts or rejects a request for a trunk. A rejection does nothing if the request is
// decided or withdrawn already.
func (l *listener) handshake(r *transport.Request) {
	switch err := l.acceptTrunk(l.queue.Handshakes, r); {
	case errors.Is(err, ErrProtocol): // the hello tells the peer which framing this end speaks
		_ = r.Reject(framing.Hello{Version: framing.Version}.Encode())
	case errors.Is(err, transport.ErrLimit):
		_ = r.RejectAsFull()
	case err != nil:
		_ = r.Reject(nil)
	}
}

// acceptTrunk makes a trunk, and fills the request's place in the backlog with its first stream.
func (l *listener) acceptTrunk(ctx context.Context, r *transport.Request) error {
	var once sync.Once
	fill := func(c *Conn) { once.Do(func() { l.fill(c) }) }
	defer fill(nil)
	if _, err := framing.ParseHello(r.Info().PrivateData); err != nil {
		return err
	}
	uncount, ok := l.count(r.Info().Remote)
	if !ok {
		return transport.ErrLimit
	}
	first, err := l.dev.newTrunk(l.cfg.Conn)
	if err != nil {
		uncount()
		return err
	}
	t := first.trunk
	first.uncount, t.accept = uncount, func(c *Conn) {
		// The client may be ahead of our handshake. Its dials are still accepted in their order.
		fill(first)
		if taker := l.dev.listenerFor(c, l.settings); taker != nil {
			taker.offer(c)
		} else {
			c.refer() // so that all refusals come from the connection manager
		}
	}
	err = t.handshake(first, func(q *qp.QP, cfg transport.QPConnConfig) (*transport.QPConn, error) { return r.AcceptQP(ctx, q, cfg) })
	if err == nil {
		go t.serve()
		fill(first)
	}
	return err
}

// takes reports whether the connection manager would give this listener a request with c's addresses.
func (l *listener) takes(c *Conn) bool {
	own, peer := l.requests.Addr().Device.Addr(), c.remote.Device.Addr().WithZone("")
	return !chans.IsReady(l.requests.Done()) && (own.IsUnspecified() || own.WithZone("") == c.local.Device.Addr().WithZone("")) &&
		(len(l.cfg.Allow) == 0 || slices.ContainsFunc(l.cfg.Allow, func(p netip.Prefix) bool { return p.Contains(peer) }))
}

// offer takes a stream from a trunk. It runs within a step, and so never waits.
func (l *listener) offer(c *Conn) {
	l.queue.Join(conn.Dial{Refuse: c.refer, Withdrawn: c.isWithdrawn, Admit: func() {
		var ok bool
		if c.uncount, ok = l.count(c.remote); ok && c.accept(l.cfg.Conn) {
			l.fill(c)
			return
		}
		c.refer()
		c.release()
		l.fill(nil)
	}})
}

func (l *listener) fill(c *Conn) {
	if c != nil && c.register() != nil {
		c = nil
	}
	l.queue.Fill(c)
}

// count counts one more stream against a peer's limit, unless it has reached that. It returns a
// function that undoes this, and may be called again.
func (l *listener) count(remote transport.Addr) (uncount func(), ok bool) {
	if l.cfg.PerPeer == 0 {
		return func() {}, true
	}
	peer := remote.Device.Addr()
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.held[peer] >= l.cfg.PerPeer {
		return nil, false
	}
	l.held[peer]++
	return sync.OnceFunc(func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		if l.held[peer]--; l.held[peer] == 0 {
			delete(l.held, peer)
		}
	}), true
}

func (l *listener) Accept() (net.Conn, error) {
	for {
		c, err := l.queue.Take(context.Background())
		if err != nil {
			return nil, opError("accept", nil, l.Addr(), err)
		}
		if !c.isWithdrawn() {
			return c, nil
		}
		c.release()
	}
}

func (l *listener) Close() error {
	err := l.requests.Close()
	l.queue.Close()
	l.dev.mu.Lock()
	defer l.dev.mu.Unlock()
	l.dev.listeners = without(l.dev.listeners, l)
	return err
}

func (l *listener) Addr() net.Addr { return l.requests.Addr() }
