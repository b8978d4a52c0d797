package packet

import (
	"fmt"
	"time"
)

// A Syndrome is the responder's answer in an [AETH]. It is an ACK, or a negative acknowledgement
// (NAK). A "receiver not ready" (RNR) NAK means that no receive was posted, and asks the requester
// to try again after a delay. An ACK may carry a credit count, which tells how many receives are
// posted.
type Syndrome uint8

// These are the ACK without a credit count, and the NAKs other than [RNRNAK].
const (
	ACK                Syndrome = 0x1F
	NAKSequence        Syndrome = 0x60
	NAKInvalidRequest  Syndrome = 0x61
	NAKRemoteAccess    Syndrome = 0x62
	NAKRemoteOperation Syndrome = 0x63
)

const (
	syndromeKind = 0x60 // the top bit is reserved
	syndromeRNR  = 0x20
	syndromeCode = 0x1F
)

// RNRNAK returns the "receiver not ready" NAK that asks for the shortest wait
// of at least delay. Waits run from 10 µs to 655.36 ms.
func RNRNAK(delay time.Duration) Syndrome {
	for s := Syndrome(syndromeRNR + 1); s <= syndromeRNR+syndromeCode; s++ {
		if s.RNRDelay() >= delay {
			return s
		}
	}
	return syndromeRNR
}

// IsACK reports whether s is an ACK, whatever its credit count.
func (s Syndrome) IsACK() bool { return s&syndromeKind == 0 }

// IsRNR reports whether s is an RNR NAK.
func (s Syndrome) IsRNR() bool { return s&syndromeKind == syndromeRNR }

// RNRDelay returns the wait that an RNR NAK asks for.
func (s Syndrome) RNRDelay() time.Duration {
	const unit = 10 * time.Microsecond
	code := s & syndromeCode
	switch {
	case code == 0:
		return unit << 16
	case code == 1:
		return unit
	case code%2 == 0:
		return unit << (code / 2)
	default:
		return 3 * unit << (code/2 - 1)
	}
}

// String describes s in a few words.
func (s Syndrome) String() string {
	switch {
	case s.IsACK():
		return "ACK"
	case s.IsRNR():
		return fmt.Sprintf("RNR NAK (%v)", s.RNRDelay())
	case s == NAKSequence:
		return "NAK (PSN sequence error)"
	case s == NAKInvalidRequest:
		return "NAK (invalid request)"
	case s == NAKRemoteAccess:
		return "NAK (remote access error)"
	case s == NAKRemoteOperation:
		return "NAK (remote operational error)"
	}
	return fmt.Sprintf("NAK (0x%02x)", uint8(s))
}
