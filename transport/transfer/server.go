package transfer

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/internal/conn"
	"github.com/goroce/roce/transport/transfer/internal/control"
)

const defaultMaxClients = 1024

// A ServerConfig holds the settings of a [Server]. Its functions are called for one request of a
// client at a time, but for several clients at once. They may publish, withdraw and revoke.
type ServerConfig struct {
	_ [0]func() // keyed literals only, and no ==

	// Authorize decides what a client may do with a name. The client never gets more than the name
	// was published with. An error that matches [ErrNotFound] reaches the client as that, and any other as [ErrDenied]
	// with its text. Authorize is called again if the
	// name is withdrawn, or revoked from that client, during the call. By default every client gets
	// the published access.
	Authorize func(client Peer, name string) (Access, error)

	// Find, if set, is asked for each opening that Authorize allows of a name that is not published. The offer
	// serves that opening alone. Its errors are like Authorize's. [Dir] returns one for a directory.
	Find func(client Peer, name string) (Offer, error)

	// OnUnused, if set, is called whenever the last client that had a name open has lost it, also within the
	// calls of Withdraw, Revoke and Ban. Another may be opening it by then.
	OnUnused func(name string)

	// OnNotice is called once for each notice, when all the data of its batch is in place. If it
	// returns an error, the client's operation fails with [ErrRejected]. By default notices succeed
	// unread.
	OnNotice func(Notice) error

	// MaxClients bounds the number of clients; default 1,024. A [Client] counts once, and keeps its
	// place across broken connections. PerPeer bounds the clients at one IP address;
	// by default there is no such limit. Further clients get [transport.ErrFull].
	MaxClients, PerPeer int

	// PeerTimeout is as in [transport.ConnConfig]; default 15 s.
	PeerTimeout *time.Duration
}

// A Peer is a client, as a server sees it.
type Peer struct {
	_ struct{} // keyed literals only

	Addr  netip.Addr
	Token string // from its [ClientConfig]

	// TLS has the client's verified identity, as in [transport.ConnInfo], or is nil without
	// encryption.
	TLS *tls.ConnectionState

	Server *Server // that it has come to
}

// A Notice tells a server that a batch is complete.
type Notice struct {
	_ struct{} // keyed literals only

	From Peer
	Name string // of the segment that it was sent through
	Data []byte // the server's program may keep it
}

// A Server publishes memory under names.
type Server struct {
	dev      *transport.Device
	cfg      ServerConfig
	log      *zap.Logger
	instance control.ID
	listener *transport.Listener
	workers  sync.WaitGroup

	// Each context ends when the server has come that far.
	draining, drained, closed             context.Context
	markDraining, markDrained, markClosed context.CancelFunc

	mu        sync.Mutex // guards what follows, and the marked fields of leases and grants
	published map[string]*Offer
	leases    map[control.ID]*lease
	perPeer   map[netip.Addr]int // counts the leases
	grants    grants
	bans      map[*func(Peer) bool]struct{}
	past      ServerStats // of the segments that are no longer open
}

// Listen starts a server at addr, as [transport.Device.Listen] does. It has published nothing yet.
func Listen(dev *transport.Device, addr string, cfg ServerConfig) (*Server, error) {
	if dev == nil {
		return nil, errNoDevice
	}
	if cfg.MaxClients < 0 || cfg.PerPeer < 0 {
		return nil, errors.New("transfer: neither MaxClients nor PerPeer can be negative")
	}
	cfg.MaxClients = cmp.Or(cfg.MaxClients, defaultMaxClients)
	if cfg.Authorize == nil {
		cfg.Authorize = func(Peer, string) (Access, error) { return ReadWrite, nil }
	}
	listener, err := dev.ListenWith(addr, transport.ListenConfig{Conn: transport.ConnConfig{PeerTimeout: cfg.PeerTimeout}})
	if err != nil {
		return nil, fmt.Errorf("transfer: %w", err)
	}
	s := &Server{
		dev: dev, cfg: cfg, log: engineOf(dev).Log, listener: listener,
		published: make(map[string]*Offer), leases: make(map[control.ID]*lease), perPeer: make(map[netip.Addr]int),
		grants: make(grants), bans: make(map[*func(Peer) bool]struct{}),
		past: ServerStats{Names: make(map[string]Usage), Clients: make(map[netip.Addr]Usage)},
	}
	s.closed, s.markClosed = context.WithCancel(context.Background())
	s.drained, s.markDrained = context.WithCancel(s.closed)
	s.draining, s.markDraining = context.WithCancel(context.Background())
	_, _ = rand.Read(s.instance[:]) // never fails
	s.workers.Go(s.admitAll)
	return s, nil
}

// Addr returns the address at which clients open the server's names.
func (s *Server) Addr() transport.Addr { return s.listener.Addr() }

// admitAll runs until the listener or its device is closed.
func (s *Server) admitAll() {
	for {
		r, err := s.listener.Request(context.Background())
		if err != nil {
			return
		}
		s.admit(r)
	}
}

// admit gives a connection request to its lease, or rejects it. A rejection fails only if the
// client has withdrawn the request, so such errors are ignored.
func (s *Server) admit(r *transport.Request) {
	asked, err := control.ParseGreeting(r.Info().PrivateData)
	from := r.Info().Remote.Device.Addr()
	s.mu.Lock()
	defer s.mu.Unlock()
	switch l := s.leases[asked.ID]; {
	case err == nil && l != nil && l.addr == from && isSamePeer(l.tls, r.Info().TLS):
		l.attach(r)
	case err != nil || l != nil || asked.Purpose != control.Begin:
		_ = r.Reject(s.greeting(control.Unknown))
	case s.draining.Err() != nil:
		_ = r.Reject(s.greeting(control.NotNow))
	case !s.makeRoomFor(from):
		_ = r.RejectAsFull()
	default:
		s.beginLease(asked.ID, from, r)
	}
}

func (s *Server) greeting(purpose control.Purpose) []byte {
	return control.Greeting{Purpose: purpose, ID: s.instance}.Encode()
}

// makeRoomFor reports whether a peer may begin another lease. At a limit, it ends the lease that
// has been without a connection for longest, unless that time is so short that the client may be
// reconnecting.
func (s *Server) makeRoomFor(peer netip.Addr) bool {
	atOwnLimit := s.cfg.PerPeer > 0 && s.perPeer[peer] >= s.cfg.PerPeer
	if !atOwnLimit && len(s.leases) < s.cfg.MaxClients {
		return true
	}
	var oldest *lease
	for _, l := range s.leases {
		if !l.leftAt.IsZero() && time.Since(l.leftAt) >= returnTimeout && (l.addr == peer || !atOwnLimit) && (oldest == nil || l.leftAt.Before(oldest.leftAt)) {
			oldest = l
		}
	}
	if oldest != nil {
		oldest.end()
	}
	return oldest != nil
}

// Drain closes the server gracefully. Clients are told to submit no new batches, and it waits until
// they have finished those that are running, or until ctx ends. A client without a connection gets
// 10 s to come back. The server is closed in any case, so Authorize and OnNotice may call Drain only
// on another goroutine, as they may Close.
func (s *Server) Drain(ctx context.Context) error {
	s.mu.Lock()
	s.markDraining()
	s.checkDrained()
	s.mu.Unlock()
	defer s.Close()
	if err := conn.Await(ctx, s.drained.Done()); err != nil {
		return fmt.Errorf("transfer: drain: %w", err)
	}
	return nil
}

func (s *Server) checkDrained() {
	if s.draining.Err() != nil && len(s.leases) == 0 {
		s.markDrained()
	}
}

// Close ends all connections. It waits for running calls of the functions in its [ServerConfig], so
// those must not call Close. Once it returns, no published memory is touched again. It always
// returns nil.
func (s *Server) Close() error {
	_ = s.listener.Close()
	s.markClosed()
	s.workers.Wait()
	return nil
}
