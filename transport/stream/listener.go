package stream

import (
	"context"
	"net"
	"net/netip"

	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/internal/accept"
)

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
	conns    *accept.Queue[*transport.Request, *Conn]
}

// Listen listens for streams at addr, as [transport.Device.Listen] does. Dials
// complete before Accept is called, up to a backlog of 128. Accept returns a
// [*Conn]. Closing the listener closes only the connections not yet accepted.
func Listen(dev *transport.Device, addr string) (net.Listener, error) {
	return ListenWith(dev, addr, ListenConfig{})
}

// ListenWith is [Listen] with settings.
func ListenWith(dev *transport.Device, addr string, cfg ListenConfig) (_ net.Listener, err error) {
	l := &listener{dev: dev, cfg: cfg.Conn}
	if err = cfg.Conn.check(); err == nil {
		// Conn has the attributes checked now, and their MTU negotiated.
		l.requests, err = dev.ListenWith(addr, transport.ListenConfig{
			Allow: cfg.Allow, Backlog: cfg.Backlog, Conn: transport.ConnConfig{Attr: cfg.Conn.Attr},
		})
	}
	if err != nil {
		return nil, opError("listen", nil, nil, err)
	}
	l.conns = accept.NewQueue(accept.Config[*transport.Request, *Conn]{
		Backlog: cfg.Backlog, Ahead: true, Closed: l.requests.Done(),
		Request: l.requests.Request, Handshake: l.handshake, Discard: (*Conn).abort,
	})
	return l, nil
}

// handshake accepts r if it comes from a stream.
func (l *listener) handshake(ctx context.Context, r *transport.Request) (*Conn, bool) {
	if _, err := parseHello(r.Info().PrivateData); err != nil {
		_ = r.Reject(hello{version: version}.encode()) // unless it has been withdrawn
		return nil, false
	}
	c, err := open(l.dev, l.cfg, func(q *qp.QP, own transport.QPConnConfig) (*transport.QPConn, error) {
		return r.AcceptQP(ctx, q, own)
	})
	if err != nil {
		_ = r.Reject(nil) // unless it is decided already; a hello would blame the peer's
	}
	return c, err == nil
}

func (l *listener) Accept() (net.Conn, error) {
	c, err := l.conns.Take(context.Background())
	if err != nil {
		return nil, opError("accept", nil, l.Addr(), err)
	}
	return c, nil
}

func (l *listener) Close() error {
	defer l.conns.Close()
	return l.requests.Close()
}

func (l *listener) Addr() net.Addr { return l.requests.Addr() }
