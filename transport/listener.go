package transport

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/goroce/roce/internal/cm"
	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/packet/mad"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport/internal/conn"
)

const defaultExpiry = 30 * time.Second

// A ListenConfig says which requests a [Listener] takes.
type ListenConfig struct {
	_ struct{} // keyed literals only

	// Datagram makes the listener a datagram service, which peers find with [Device.Lookup].
	// Datagram services have a space of ports apart from that of connections.
	Datagram bool

	// Allow, unless empty, lists the peers that may connect. To others the port looks unused.
	// Source addresses can be forged, so this is not authentication.
	Allow []netip.Prefix

	// Backlog is how many requests may await a decision, within the device's [Limits]; default 128.
	// Further requests are not refused: their senders keep repeating them.
	Backlog int

	// PerPeer is how many connections and requests one IP address may have at once; by default
	// any number. Further ones fail with [ErrFull].
	PerPeer int

	// Expiry is how long a request may await a decision before it is rejected;
	// default 30 s.
	Expiry time.Duration

	// MTU is the largest path MTU to agree to. The default is the route's. An MTU
	// among the attributes in Conn also bounds it.
	MTU int

	// Conn holds the settings of the connections that [Listener.Accept] returns.
	Conn ConnConfig
}

// A Listener receives the requests for one service port. It is safe for
// concurrent use.
type Listener struct {
	dev   *Device
	addr  Addr
	cm    *cm.Listener
	cfg   ListenConfig
	conns *conn.AcceptQueue[Conn]
}

// Listen listens for connections at addr (see [Addr]). An empty or wildcard
// host means all of the device's addresses, and port 0 picks a free port.
func (d *Device) Listen(addr string) (*Listener, error) { return d.ListenWith(addr, ListenConfig{}) }

// ListenWith is [Device.Listen] with settings.
func (d *Device) ListenWith(addr string, cfg ListenConfig) (_ *Listener, err error) {
	defer wrapCM(&err, "listen on", addr)
	service, err := cfg.forCM()
	if err != nil {
		return nil, err
	}
	t, err := parseTarget(addr)
	if err != nil {
		return nil, err
	}
	if service.IP, err = d.listenIP(t); err != nil {
		return nil, err
	}
	service.Service += mad.ServiceID(t.port)
	if err := d.checkConns(cfg.Conn); err != nil {
		return nil, err
	}
	l := &Listener{dev: d, cfg: cfg}
	if l.cm, err = d.eng.Manager.Listen(service); err != nil {
		return nil, err
	}
	l.addr = Addr{Device: netip.AddrPortFrom(cmp.Or(service.IP, d.Addr().Addr()), d.Addr().Port()), Port: l.cm.Port()}
	l.conns = conn.NewAcceptQueue(cfg.Backlog, l.Done(), func(c *Conn) { _ = c.Close() }) // nothing was sent
	return l, nil
}

func (cfg ListenConfig) forCM() (cm.ListenConfig, error) {
	service := cm.ListenConfig{
		Service: mad.SpaceTCP, Allow: slices.Clone(cfg.Allow), PerPeer: cfg.PerPeer,
		MTU:     min(cmp.Or(cfg.MTU, path.MaxMTU), cmp.Or(cfg.Conn.Attr.MTU, path.MaxMTU)),
		Backlog: cmp.Or(cfg.Backlog, conn.DefaultBacklog), Expiry: cmp.Or(cfg.Expiry, defaultExpiry),
	}
	if cfg.Datagram {
		service.Service = mad.SpaceUDP
	}
	if cfg.Backlog < 0 || cfg.Expiry < 0 || cfg.PerPeer < 0 {
		return service, errors.New("neither Backlog nor Expiry can be negative, nor PerPeer")
	}
	for _, p := range cfg.Allow {
		if !p.IsValid() || p.Addr().Is4In6() {
			return service, fmt.Errorf("no address can match %v in Allow", p)
		}
	}
	return service, path.CheckMTU(cfg.MTU)
}

// listenIP returns the device's address that t names, or zero for all.
func (d *Device) listenIP(t target) (netip.Addr, error) {
	if own := d.Addr().Port(); t.udpPort != 0 && t.udpPort != own {
		return netip.Addr{}, fmt.Errorf("the device has UDP port %d", own)
	}
	if t.isWildcard() {
		return netip.Addr{}, nil
	}
	ips, err := d.resolve(context.Background(), t)
	if err != nil {
		return netip.Addr{}, err
	}
	for _, ip := range ips {
		ip = ip.Unmap()
		if d.addresses.Has(ip) {
			return ip, nil
		}
	}
	return netip.Addr{}, fmt.Errorf("%s is not an address of the device", t.host)
}

// Addr returns the listener's address, whose string a peer can connect to. If the device and the
// listener both serve every address, the result has a wildcard IP address, which a dialler takes to
// mean its own host.
func (l *Listener) Addr() Addr { return l.addr }

// Done returns a channel that is closed once the listener or its device is.
func (l *Listener) Done() <-chan struct{} { return l.cm.Closed() }

// Request waits for the next request. Each must be accepted or rejected, and
// holds a place in the backlog until then.
func (l *Listener) Request(ctx context.Context) (_ *Request, err error) {
	defer wrapCM(&err, "listen on", l.addr)
	x, err := l.cm.Take(ctx)
	if err != nil {
		return nil, err
	}
	return newRequest(l.dev, x), nil
}

// Accept waits for the next connection, which has the settings in [ListenConfig.Conn]. While it
// waits it answers every request, up to the backlog, so a peer that stalls its handshake holds up
// no other. Further connections that result are kept for later calls. To choose among requests, use
// [Listener.Request] and [Request.Accept] instead.
func (l *Listener) Accept(ctx context.Context) (_ *Conn, err error) {
	defer wrapCM(&err, "accept on", l.addr)
	if l.cfg.Datagram {
		return nil, errors.New("a datagram service has no connections")
	}
	var answering sync.WaitGroup
	defer answering.Wait() // later requests are the program's again
	waiting, stop := context.WithCancel(ctx)
	defer stop()
	answering.Go(func() {
		for l.conns.Reserve(waiting) { // first, so that no request is taken and left unanswered
			r, err := l.Request(waiting)
			if err != nil {
				l.conns.Fill(nil)
				return
			}
			go l.handshake(r)
		}
	})
	return l.conns.Take(ctx)
}

// handshake makes a Conn for Accept. If it cannot, it rejects the request and logs why.
func (l *Listener) handshake(r *Request) {
	c, err := r.Accept(l.conns.Handshakes, l.cfg.Conn)
	if err != nil {
		level := zap.DebugLevel
		undecided := errors.Is(err, ErrLimit) && r.RejectAsFull() == nil || r.Reject(nil) == nil
		if undecided && r.info.Type == qp.RC { // the fault is at this end
			level = zap.WarnLevel
		}
		l.dev.log.Log(level, "cannot accept a connection", zap.Error(err))
	}
	l.conns.Fill(c)
}

// Close frees the port, refuses the requests that await a decision, and ends
// waiting calls. Accepted connections live on. It always returns nil.
func (l *Listener) Close() error {
	l.cm.Close()
	l.conns.Close()
	return nil
}
