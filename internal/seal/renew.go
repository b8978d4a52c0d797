package seal

import (
	"crypto/tls"
	"crypto/x509"
	"net/netip"
	"time"

	"github.com/goroce/roce/packet"
)

// This file keeps a session from vouching for new connections for ever.
//
// A session is stale once it is ten minutes old or a certificate in it has expired. It goes on carrying the
// connections that it has, and the client makes another session for new ones. Each has a [Tunnel].
//
// The server does not rely on the client for that. In a stale session it takes nothing new, tells the client
// to renew, and verifies the client's certificate again. If that succeeds the session is fresh again, which
// serves clients that do not know how to renew.

const freshTime = 10 * time.Minute

// A validity is how long a session stays fresh.
type validity struct {
	until    time.Time
	notAfter time.Time // by the clock of the TLS settings; zero if no certificate has yet to expire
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

// isFresh reports whether s is fresh, if it may be over its age and its certificates past their expiry by so much.
func (s *Session) isFresh(overAge, pastExpiry time.Duration) bool {
	v := s.validity.Load()
	return time.Since(v.until) < overAge && (v.notAfter.IsZero() || !s.endpoint.trust.now().Add(-pastExpiry).After(v.notAfter))
}

// Admits implements [link.Session].
func (s *Session) Admits(ago time.Duration) bool {
	if s.isFresh(ago, ago) {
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
		s.discard(errRefused)
	}
}

// takeRenew makes a client's session stale, and sends the dials that wait in it elsewhere.
func (s *Session) takeRenew() {
	if s.Dialled() {
		s.validity.Store(&validity{})
		s.retire()
	}
}

// End ends the sessions that match, tells their peers, and returns them. No packet of theirs is opened
// afterwards. The handshakes that are under way verify their peers once more before they make a session.
func (e *Endpoint) End(match func(netip.AddrPort, *tls.ConnectionState) bool) (ended []*Session) {
	e.mu.Lock()
	e.ends++
	e.mu.Unlock()
	for _, s := range e.Sessions() {
		// The certificate of an anonymous client is hidden, but queue pairs that are connected by hand trust it.
		if !match(s.remote, s.State()) && (!s.anonymous || s.doubt != nil || !match(s.remote, &s.verified)) {
			continue
		}
		if s.Err() == nil {
			ended = append(ended, s)
		}
		s.discard(errEnded) // one that the peer has ended would still take its packets
	}
	return ended
}
