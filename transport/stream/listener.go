package stream

import (
	"cmp"
	"context"
	"net"
	"net/netip"
	"slices"
	"sync"

	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/internal/accept"
	"github.com/goroce/roce/transport/stream/internal/trunk"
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
	dev      *transport.Device
	cfg      Config
	settings trunkSettings
	allow    []netip.Prefix
	requests *transport.Listener
	backlog  backlog
	quota    quota

	cancel  context.CancelFunc // ends the handshakes
	workers sync.WaitGroup
}

// Listen listens for streams at addr, as [transport.Device.Listen] does. Dials
// complete before Accept is called, up to a backlog of 128. Accept returns a
// [*Conn]. Closing the listener closes only the connections not yet accepted.
func Listen(dev *transport.Device, addr string) (net.Listener, error) {
	return ListenWith(dev, addr, ListenConfig{})
}

// ListenWith is [Listen] with settings.
func ListenWith(dev *transport.Device, addr string, cfg ListenConfig) (_ net.Listener, err error) {
	l := &listener{dev: dev, cfg: cfg.Conn, settings: cfg.Conn.trunkSettings(), allow: slices.Clone(cfg.Allow)}
	if err = cfg.Conn.check(dev); err == nil {
		err = trunk.CheckLimits(dev.Info().Limits) // or every request would be rejected
	}
	if err == nil {
		// Passing the attributes in Conn makes the device check them now, and negotiate their MTU.
		l.requests, err = dev.ListenWith(addr, transport.ListenConfig{
			Allow: cfg.Allow, Backlog: cfg.Backlog, PerPeer: cfg.PerPeer, Conn: transport.ConnConfig{Attr: cfg.Conn.Attr},
		})
	}
	if err != nil {
		return nil, opError("listen", nil, nil, err)
	}
	l.backlog.init(cmp.Or(cfg.Backlog, accept.DefaultBacklog))
	l.quota.most, l.quota.held = cfg.PerPeer, make(map[netip.Addr]int)
	var ctx context.Context
	ctx, l.cancel = context.WithCancel(context.Background())
	listeners.add(l)
	l.workers.Go(func() {
		l.answerRequests(ctx)
		listeners.remove(l)
		l.backlog.close()
	})
	return l, nil
}

// answerRequests starts a handshake for each request, until the listener or its device closes.
// Each has a goroutine of its own, so a peer that stalls holds up no other.
func (l *listener) answerRequests(ctx context.Context) {
	for {
		r, err := l.requests.Request(ctx)
		if err != nil {
			return
		}
		giveBack := l.quota.take(r.Info().Remote.Device.Addr())
		if giveBack == nil {
			_ = r.RejectAsFull() // fails only if the request has been withdrawn
			continue
		}
		placed := make(chan struct{})
		l.backlog.join(applicant{admit: func() { close(placed) }})
		select {
		case <-placed:
			l.workers.Go(func() {
				later := &earlyQueue{door: listeners.door(l.dev, l.settings)}
				l.settle(l.handshake(ctx, r, later), giveBack)
				later.open()
			})
		case <-l.requests.Done():
			return
		}
	}
}

// takes reports whether this listener accepts a stream on a trunk with these settings. Any other
// stream is referred to the connection manager, so that all refusals come from there.
func (l *listener) takes(s *trunk.Stream, settings trunkSettings) bool {
	select {
	case <-l.requests.Done():
		return false
	default:
	}
	local, remote := s.Addrs()
	own, peer := l.requests.Addr().Device.Addr(), remote.Device.Addr().WithZone("")
	return settings == l.settings && (own.IsUnspecified() || own.WithZone("") == local.Device.Addr().WithZone("")) &&
		(len(l.allow) == 0 || slices.ContainsFunc(l.allow, func(p netip.Prefix) bool { return p.Contains(peer) }))
}

// offer takes a stream from a trunk. The trunk calls it while handling its traffic, so it never
// waits.
func (l *listener) offer(s *trunk.Stream) {
	l.backlog.join(applicant{stream: s, admit: func() {
		_, remote := s.Addrs()
		switch giveBack := l.quota.take(remote.Device.Addr()); {
		case giveBack == nil:
			s.Refer()
			l.backlog.fill(nil)
		case s.Accept(l.cfg.options()):
			l.settle(s, giveBack)
		default:
			l.settle(nil, giveBack)
		}
	}})
}

// settle uses a place in the backlog and one in the quota for s, or gives them back if s is nil.
func (l *listener) settle(s *trunk.Stream, giveBack func()) {
	var c *Conn
	if s != nil {
		c, _ = newConn(l.dev, l.cfg, s, giveBack) // fails, and releases s, if the device is shutting down
	} else {
		giveBack()
	}
	l.backlog.fill(c)
}

func (l *listener) Accept() (net.Conn, error) {
	for {
		c := l.backlog.take(l.requests.Done())
		if c == nil {
			return nil, opError("accept", nil, l.Addr(), net.ErrClosed)
		}
		if !c.stream.IsWithdrawn() {
			return c, nil
		}
		c.abort()
	}
}

func (l *listener) Close() error {
	err := l.requests.Close() // first, so that peers in mid-handshake are told of a refusal
	l.cancel()
	l.workers.Wait()
	return err
}

func (l *listener) Addr() net.Addr { return l.requests.Addr() }
