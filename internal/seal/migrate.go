package seal

import (
	"cmp"
	"net/netip"
	"time"
)

// This file follows a client whose NAT mapping has changed, as in section 9 of RFC 9000. Whoever
// sees a packet can send it on from any address. So a new address gets only pings with a secret
// value, at most one for each packet from it, until the client has repeated that value.

const challengeGap, challengeTime = 10 * time.Millisecond, 3 * time.Second

// A candidate is an address that the client may have moved to. The inbound half's lock guards it.
type candidate struct {
	addr             netip.AddrPort
	secret           uint64
	drawnAt, askedAt time.Time

	accepted netip.AddrPort // the latest that has proved itself
}

// noteSender takes the source of the newest packet, and returns the value to ping it with, or 0.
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

// migrateIfProven takes the value of a pong. After a move it pings the former address, as section 9.3.3
// says: if somebody has only relayed packets, the client's answer from there starts the way back.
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
