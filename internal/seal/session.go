package seal

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/goroce/roce/internal/link"
)

// Why a session has ended.
var (
	errForgotten = fmt.Errorf("%w: %w", link.ErrSessionOver, link.ErrPeerRestarted)
	errClosed    = fmt.Errorf("%w: the peer has closed it", link.ErrSessionOver)
	errEnded     = fmt.Errorf("%w: this end has closed it", link.ErrSessionOver)
	errRefused   = fmt.Errorf("%w: the peer's certificate is no longer accepted", link.ErrSessionOver)
	errIdle      = fmt.Errorf("%w: it was not in use", link.ErrSessionOver)
	errWornOut   = fmt.Errorf("%w: its keys have reached their limit", link.ErrSessionOver)
)

// A target is what a dial asks for: a local address, a remote address, and the name that the peer must own.
type target struct {
	local, remote netip.AddrPort
	name          string // empty if the peer has dialled
}

// A Holder identifies a peer by a digest of the public key in its certificate.
type Holder [32]byte

// A Session is the result of one handshake, and a [link.Session]. It is safe for concurrent use.
//
// The rest of the device sees its packets as coming from the address at which the handshake was
// made, wherever they come from later.
type Session struct {
	Users atomic.Int32 // the queue pairs that depend on it, and so keep it from being ended as idle

	endpoint *Endpoint
	tunnel   *Tunnel // nil if the peer has dialled

	// These are final once the endpoint lists the session.
	target
	id, peerID  ID
	translated  bool
	roundTrip   time.Duration // known only to the end that has dialled
	state       tls.ConnectionState
	verified    tls.ConnectionState // with the certificates of an anonymous client too
	anonymous   bool                // the peer is a client, and the settings do not require its certificate
	holder      Holder
	doubt       error             // why the peer cannot be taken for the owner of its address
	clientHello []byte            // at a server whose settings depend on it
	own         *x509.Certificate // the client's, at its own end
	peerRenews  bool

	out   outbound
	in    inbound
	watch watch

	validity  atomic.Pointer[validity]
	verifying atomic.Bool   // or has failed to
	active    atomic.Bool   // a packet has come or gone since the last sweep
	confirmed chan struct{} // closed by the peer's first packet

	alive, dialable context.Context // the second ends no later than the first
	stop            context.CancelCauseFunc
	retire          context.CancelFunc
}

func (e *Endpoint) newSession(t target, id, peerID ID) *Session {
	s := &Session{endpoint: e, target: t, id: id, peerID: peerID, confirmed: make(chan struct{})}
	s.alive, s.stop = context.WithCancelCause(context.Background())
	s.dialable, s.retire = context.WithCancel(s.alive)
	s.out.to = t.remote
	s.watch.timer = time.AfterFunc(time.Hour, s.checkSilence)
	s.watch.timer.Stop()
	return s
}

// Of returns the session of an envelope, or nil.
func Of(e *link.Envelope) *Session {
	s, _ := e.Session.(*Session)
	return s
}

// Dialled implements [link.Session].
func (s *Session) Dialled() bool { return s.tunnel != nil }

// Doubt implements [link.Session].
func (s *Session) Doubt() error { return s.doubt }

// Holder returns who the peer is, unless that is in [Session.Doubt].
func (s *Session) Holder() Holder { return s.holder }

// State returns the result of the handshake, which the caller must not change. Without a session it is nil.
func (s *Session) State() *tls.ConnectionState {
	if s == nil {
		return nil
	}
	return &s.state
}

// Route returns the envelope of the packets that are to be sent in s.
func (s *Session) Route() link.Envelope {
	return link.Envelope{Src: s.local, Dst: s.remote, Translated: s.translated, Session: s}
}

// Retired returns a channel that is closed once a dial would no longer find s. That happens when s ends,
// when the peer asks for another session, or when it refuses the handshake that was to replace s. Without a
// session it is nil.
func (s *Session) Retired() <-chan struct{} {
	if s == nil {
		return nil
	}
	return s.dialable.Done()
}

// Err returns the reason why the session has ended, or nil while it can still send.
func (s *Session) Err() error { return context.Cause(s.alive) }

// end stops the session from sending, and tells the device. Packets that are still on their way to us are
// accepted until the endpoint forgets the session.
func (s *Session) end(why error) {
	if s.Err() != nil {
		return
	}
	if s.stop(why); s.Dialled() {
		s.tunnel.session.CompareAndSwap(s, nil)
	}
	if s.endpoint.ctx.Err() == nil {
		s.endpoint.cfg.Device.SessionEnded(s)
	}
}

// close ends the session, and tells the peer.
func (s *Session) close(why error) {
	s.signal(closing, 0, netip.AddrPort{})
	s.end(why)
}

// discard closes the session, and opens no more of its packets.
func (s *Session) discard(why error) {
	s.close(why)
	e := s.endpoint
	e.mu.Lock()
	defer e.mu.Unlock()
	delete(e.sessions, s.id)
}

// isNeeded reports whether a queue pair depends on the session. One that is connected by hand can have its
// tunnel make another, and so counts only if spareTunnels is set.
func (s *Session) isNeeded(spareTunnels bool) bool {
	return s.Err() == nil && (s.Users.Load() > 0 || spareTunnels && s.Dialled() && s.tunnel.Users.Load() > 0)
}

// set loads first, which keeps senders and receivers from fighting over the cache line.
func set(flag *atomic.Bool, to bool) {
	if flag.Load() != to {
		flag.Store(to)
	}
}
