package stream

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"

	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
)

const defaultBacklog = 128

// A ListenConfig holds the settings of a stream listener.
type ListenConfig struct {
	_ struct{} // keyed literals only

	// Allow is as in [transport.ListenConfig].
	Allow []netip.Prefix

	// Backlog is how many connections may wait for Accept; default 128. The peers of
	// further ones keep asking.
	Backlog int

	// Conn holds the settings of the connections that Accept returns.
	Conn Config
}

// A listener completes handshakes ahead of Accept, as TCP does.
type listener struct {
	dev      *transport.Device
	cfg      Config
	requests *transport.Listener
	slots    chan struct{} // a token for each connection that is not yet accepted
	ready    chan *Conn
	ctx      context.Context // ends when the listener does
	cancel   context.CancelFunc
	workers  sync.WaitGroup
}

// Listen listens for streams at addr, as [transport.Device.Listen] does. Dials
// complete before Accept is called, up to a backlog of 128. Accept returns a
// [*Conn]. Closing the listener closes only the connections not yet accepted.
func Listen(dev *transport.Device, addr string) (net.Listener, error) {
	return ListenWith(dev, addr, ListenConfig{})
}

// ListenWith is [Listen] with settings.
func ListenWith(dev *transport.Device, addr string, cfg ListenConfig) (_ net.Listener, err error) {
	l := &listener{dev: dev, ready: make(chan *Conn)}
	if l.cfg, err = cfg.Conn.withDefaults(); err == nil {
		// Conn has the attributes checked now, and their MTU negotiated.
		l.requests, err = dev.ListenWith(addr, transport.ListenConfig{
			Allow: cfg.Allow, Backlog: cfg.Backlog, Conn: transport.ConnConfig{Attr: cfg.Conn.Attr},
		})
	}
	if err != nil {
		return nil, opError("listen", nil, nil, err)
	}
	l.slots = make(chan struct{}, cmp.Or(cfg.Backlog, defaultBacklog))
	l.ctx, l.cancel = context.WithCancel(context.Background())
	l.workers.Go(l.serve)
	return l, nil
}

func (l *listener) serve() {
	defer l.cancel()
	for {
		select {
		case l.slots <- struct{}{}:
		case <-l.ctx.Done():
			return
		}
		r, err := l.requests.Request(l.ctx)
		if err != nil {
			return
		}
		l.workers.Go(func() {
			l.offer(r)
			<-l.slots
		})
	}
}

// offer accepts r, and holds the connection for a call of Accept.
func (l *listener) offer(r *transport.Request) {
	if _, err := parseHello(r.Info().PrivateData); err != nil {
		_ = r.Reject(hello{version: version}.encode()) // unless it has been withdrawn
		return
	}
	c, err := open(l.dev, l.cfg, func(q *qp.QP, own transport.QPConnConfig) (*transport.QPConn, error) {
		return r.AcceptQP(l.ctx, q, own)
	})
	if err != nil {
		_ = r.Reject(nil) // unless it is decided already; a hello would blame the peer's
		return
	}
	for ended := c.qpConn.Done(); ; ended = nil {
		select {
		case l.ready <- c:
			return
		case <-l.ctx.Done():
		case <-ended:
			// What a peer sent before it left is still to be read. But a closed device
			// must free the slot, or serve would never learn of it.
			if !errors.Is(c.qpConn.Err(), net.ErrClosed) {
				continue
			}
		}
		c.abort()
		return
	}
}

func (l *listener) Accept() (net.Conn, error) {
	if l.ctx.Err() == nil {
		select {
		case c := <-l.ready:
			return c, nil
		case <-l.ctx.Done():
		}
	}
	return nil, opError("accept", nil, l.Addr(), net.ErrClosed)
}

func (l *listener) Close() error {
	err := l.requests.Close() // first, so that handshakes under way end as refused
	l.cancel()
	l.workers.Wait()
	return err
}

func (l *listener) Addr() net.Addr { return l.requests.Addr() }
