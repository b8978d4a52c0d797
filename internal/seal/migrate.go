package seal

import (
	"cmp"
	"net/netip"
	"time"
)

// This file follows a client whose NAT mapping has changed, as in section 9 of RFC 9000. Anybody who sees a
// packet can send a copy from another address, so a new source address is not trusted at once. Until the
// client has echoed a secret value, the new address gets only pings with that value, and at most one for each
// packet that came from it.

const challengeGap, challengeTime = 10 * time.Millisecond, 3 * time.Second

// A candidate is an address that the client may have moved to. The inbound half's lock guards it.
type candidate struct {
	addr             netip.AddrPort
	secret           uint64
	drawnAt, askedAt time.Time

	accepted netip.AddrPort // the latest address that has been proven
}

// noteSender records the source of the newest packet. It returns the value with which to ping that address,
// or 0 if no ping is due. The argument home is the address at which the handshake was made.
func (c *candidate) noteSender(from, home netip.AddrPort) uint64 {
	if from == cmp.Or(c.accepted, home) || time.Since(c.askedAt) < challengeGap {
		return 0
	}
	if from != c.addr || time.Since(c.drawnAt) > challengeTime {
		c.addr, c.secret, c.drawnAt = from, uint64(newID()), time.Now()
	}
	c.askedAt = time.Now()
	return c.secret
}

// migrateIfProven moves the session to the candidate address if a pong's value is the candidate's secret. It
// then pings the former address, as section 9.3.3 of RFC 9000 says. If an attacker has only relayed packets,
// the client answers from the former address, and the session starts to move back.
func (s *Session) migrateIfProven(value uint64) {
	if former := s.move(value); former.IsValid() {
		s.signal(ping, s.out.generation(), former)
	}
}

func (s *Session) move(value uint64) (former netip.AddrPort) {
	s.in.mu.Lock()
	defer s.in.mu.Unlock()
	if c := &s.in.candidate; c.addr.IsValid() && value == c.secret && time.Since(c.drawnAt) <= 2*challengeTime {
		*c = candidate{accepted: c.addr}
		s.out.mu.Lock()
		defer s.out.mu.Unlock()
		former, s.out.to = s.out.to, c.accepted
	}
	return former
}
