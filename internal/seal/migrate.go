package seal

import (
	"cmp"
	"net/netip"
	"time"
)

// This file follows a client whose NAT mapping has changed, as in section 9 of RFC 9000. Whoever
// sees a packet can send it on from any address. So a new address gets only pings with a secret
// value, at most one for each packet from it, until the client has repeated that value.

const challengeGap = 10 * time.Millisecond

// A candidate is an address that the client may have moved to. The inbound half's lock guards it.
type candidate struct {
	addr    netip.AddrPort
	secret  uint64
	askedAt time.Time

	accepted netip.AddrPort // the latest that has proved itself
}

// noteSender takes the source of the newest packet, and returns the value to ping it with, or 0.
func (c *candidate) noteSender(from, home netip.AddrPort) uint64 {
	if from == cmp.Or(c.accepted, home) || time.Since(c.askedAt) < challengeGap {
		return 0
	}
	if from != c.addr {
		c.addr, c.secret = from, uint64(newID())
	}
	c.askedAt = time.Now()
	return c.secret
}

func (s *Session) migrateIfProven(value uint64) {
	s.in.mu.Lock()
	defer s.in.mu.Unlock()
	if c := &s.in.candidate; c.addr.IsValid() && value == c.secret {
		*c = candidate{accepted: c.addr}
		s.out.mu.Lock()
		defer s.out.mu.Unlock()
		s.out.to = c.accepted
	}
}
