package peer

import (
	"crypto/tls"
	"errors"
	"net/netip"
	"time"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/seal"
)

// This file ties queue pairs to encrypted sessions. A connection lives and ends with the session of its
// handshake. A queue pair that is connected by hand sends through a tunnel instead, and hears any session with
// the certificate that it has heard first, so that it carries on when certificates expire or change.

var errDisplaced = errors.New("another certificate answers at the peer's address; it has probably restarted")

// encryption is the part of a member that this file keeps.
type encryption struct {
	session *seal.Session // of the handshake, or else of the peer's latest packet
	tunnel  *seal.Tunnel  // chosen when the queue pair first sends or receives, until when it counts as new
	knownAt time.Duration // when it joined, and later when it first heard from the peer
}

func (m *Member) endEncryption() {
	if m.session != nil {
		m.session.Users.Add(-1)
	}
	if m.tunnel != nil {
		m.tunnel.Users.Add(-1)
	}
}

// admit reports whether a queue pair that is connected by hand takes a batch, which its route hears.
func (m *Member) admit(b *link.Batch) bool {
	s, now := seal.Of(&b.Envelope), m.peer.now
	switch {
	case s == m.session:
		return true
	case m.session == nil && !s.Admits(now()-m.knownAt), m.session != nil && s.Holder() != m.session.Holder():
		return false
	case m.left:
		return true
	}
	m.chooseTunnel()
	m.peer.mu.Lock()
	defer m.peer.mu.Unlock()
	if s.Users.Add(1); m.session == nil {
		m.knownAt = now()
	} else {
		m.session.Users.Add(-1)
	}
	m.session = s
	return true
}

func (m *Member) chooseTunnel() {
	endpoint := m.peer.table.Seal
	if endpoint == nil || m.tunnel != nil || m.Route.Session != nil || m.left {
		return
	}
	t := endpoint.Tunnel(m.Route)
	t.Users.Add(1)
	m.flow.SetTunnel(t)
	m.peer.mu.Lock()
	defer m.peer.mu.Unlock()
	m.tunnel, m.Route.Tunnel = t, t
}

func (t *Table) membersIn(s *seal.Session) []*Member {
	return t.membersAt(s.Route().Dst, func(m *Member) bool { return m.Route.Session == s })
}

// SessionEnded implements [seal.Device].
func (t *Table) SessionEnded(s *seal.Session) {
	for _, m := range t.membersIn(s) {
		m.abort(s.Err())
	}
}

// EndSessions ends the sessions that match, and returns how many once their connections have failed.
func (t *Table) EndSessions(match func(netip.AddrPort, *tls.ConnectionState) bool) int {
	ended := t.Seal.End(match)
	for _, s := range ended {
		for _, m := range t.membersIn(s) {
			m.abortNow(s.Err())
		}
	}
	return len(ended)
}

// TunnelRefused implements [seal.Device].
func (t *Table) TunnelRefused(tunnel *seal.Tunnel, why error) {
	for _, m := range t.membersAt(tunnel.Remote(), func(m *Member) bool { return m.tunnel == tunnel && m.unheard.Load() }) {
		m.abort(why)
	}
}

// Displace implements [seal.Device].
func (t *Table) Displace(tunnel *seal.Tunnel, holder seal.Holder, knownFor time.Duration) bool {
	displaced := t.membersAt(tunnel.Remote(), func(m *Member) bool {
		return m.tunnel == tunnel && m.session != nil && m.session.Holder() != holder && m.peer.now()-m.knownAt >= knownFor
	})
	for _, m := range displaced {
		m.abortNow(errDisplaced)
	}
	return len(displaced) > 0
}

// RefusedAsCleartext takes a notice from a device that encrypts, which quotes one of our packets. Like an ICMP
// error, it counts only if it has the QP number.
func (t *Table) RefusedAsCleartext(from netip.AddrPort, quote []byte, why error) {
	for _, m := range t.quoted(from, quote) {
		if m.unheard.Load() {
			m.abort(why)
		}
	}
}
