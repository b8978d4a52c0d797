package seal

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet"
)

// This file keeps a session from vouching for new connections for ever.
//
// A session is stale once it is ten minutes old or a certificate in it has expired. It goes on carrying the
// connections that it has, and the client makes another session for new ones. The sessions of one line are
// told apart by their epochs.
//
// The server does not rely on the client for that. In a stale session it takes nothing new, tells the client
// to renew, and verifies the client's certificate again. If that succeeds the session is fresh again, which
// serves clients that do not know how to renew.

const freshTime = 10 * time.Minute

var (
	errEnded   = fmt.Errorf("%w: this end has closed it", link.ErrSessionOver)
	errRefused = fmt.Errorf("%w: the peer's certificate is no longer accepted", link.ErrSessionOver)
)

// A validity is how long a session stays fresh.
type validity struct {
	until    time.Time
	notAfter time.Time // by the clock of the TLS settings; zero if no certificate has yet to expire
}

// renewal is the part of a session that this file uses.
type renewal struct {
	// These are final once the endpoint lists the session.
	hello      []byte              // the client's, at a server whose settings depend on it
	own        *x509.Certificate   // the client's, at its own end
	verified   tls.ConnectionState // with the certificates of an anonymous client too
	peerRenews bool

	validity  atomic.Pointer[validity]
	verifying atomic.Bool // or has failed to
}

// refresh makes s fresh, on the strength of a verification that began at some time.
func (s *Session) refresh(began time.Time) {
	v, then := validity{until: began.Add(freshTime)}, s.endpoint.trust.now().Add(-time.Since(began))
	if !s.Dialled() {
		v.until = v.until.Add(handshakeTime) // so that the client renews first
	}
	for _, chain := range append([][]*x509.Certificate{s.verified.PeerCertificates, {s.own}}, s.verified.VerifiedChains...) {
		for _, c := range chain {
			// A certificate that was accepted although it had expired would be accepted again.
			if c != nil && !then.After(c.NotAfter) && (v.notAfter.IsZero() || c.NotAfter.Before(v.notAfter)) {
				v.notAfter = c.NotAfter
			}
		}
	}
	s.validity.Store(&v)
}

// wasFresh reports whether s was fresh, or not yet made, some time ago.
func (s *Session) wasFresh(ago time.Duration) bool {
	v := s.validity.Load()
	return time.Since(v.until) < ago && (v.notAfter.IsZero() || !s.endpoint.trust.now().Add(-ago).After(v.notAfter))
}

// mayBridge reports whether s can still carry datagrams while its successor is being made.
func (s *Session) mayBridge() bool {
	v := s.validity.Load()
	return time.Since(v.until) < handshakeTime/2 && (v.notAfter.IsZero() || !s.endpoint.trust.now().After(v.notAfter))
}

// Admits implements [link.Session].
func (s *Session) Admits(ago time.Duration) bool {
	if s.wasFresh(ago) {
		return true
	}
	if e := s.endpoint; !s.Dialled() {
		s.signal(renew, 0, netip.AddrPort{})
		e.mu.Lock()
		defer e.mu.Unlock()
		if e.ctx.Err() == nil && !s.verifying.Swap(true) {
			e.running.Go(s.verifyAgain)
		}
	}
	return false
}

func (s *Session) verifyAgain() {
	began := time.Now()
	err := s.endpoint.trust.verifyAgain(s)
	if err == nil {
		s.refresh(began)
		s.verifying.Store(false)
		return
	}
	s.endpoint.drop(packet.DropHandshake, s.remote, printable{err}.Error())
	if !s.peerRenews { // only the end of the session makes it begin another
		s.closeBecause(errRefused)
	}
}

// takeRenew makes a client's session stale, and sends the dials that wait in it elsewhere.
func (s *Session) takeRenew() {
	if s.Dialled() {
		s.validity.Store(&validity{})
		s.unlistOnce.Do(func() { close(s.unlisted) })
	}
}

// current returns l in the epoch that new connections belong to, and its session if there is one yet. The
// caller holds e.mu.
func (e *Endpoint) current(l line) (line, *Session) {
	if s := e.latest[l]; s != nil && s.wasFresh(0) {
		return s.line, s
	}
	for l.epoch = 1; e.lines[l] != nil && !e.lines[l].wasFresh(0); l.epoch++ {
	}
	return l, e.lines[l]
}

// Epoch returns the current epoch for the queue pairs that are connected by hand along a route.
func (e *Endpoint) Epoch(route link.Envelope) link.Epoch {
	e.mu.RLock()
	defer e.mu.RUnlock()
	l, _ := e.current(e.byHand(&route))
	return l.epoch
}

// End ends the sessions that match, tells their peers, and returns them. No packet of theirs is opened
// afterwards. The handshakes that are under way verify their peers once more before they make a session.
func (e *Endpoint) End(match func(netip.AddrPort, *tls.ConnectionState) bool) (ended []*Session) {
	e.mu.Lock()
	e.ends++
	e.mu.Unlock()
	for _, s := range e.all() {
		// The certificate of an anonymous client is hidden, but queue pairs that are connected by hand trust it.
		if !match(s.remote, s.State()) && (!s.anonymous || s.doubt != nil || !match(s.remote, &s.verified)) {
			continue
		}
		if s.Err() == nil {
			ended = append(ended, s)
		}
		s.closeBecause(errEnded) // one that the peer has ended would still take its packets
	}
	return ended
}

func (s *Session) closeBecause(why error) {
	s.signal(farewell, 0, netip.AddrPort{})
	s.end(why)
	s.endpoint.forget(s)
}
