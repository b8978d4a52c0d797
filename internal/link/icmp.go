package link

import (
	"errors"
	"fmt"
	"net/netip"
)

// Why a datagram has come back.
var (
	ErrPortClosed      = errors.New("its UDP port is closed")
	ErrHostUnreachable = errors.New("the network reports its host as unreachable")
)

// ErrPeerGone is why a connection ends whose packets have found the port closed.
var ErrPeerGone = fmt.Errorf("the peer is gone: %w", ErrPortClosed)

// ErrPeerRestarted means that another device now answers at a peer's address, and knows none of its connections.
var ErrPeerRestarted = errors.New("the peer has restarted")

// An ICMPError reports that a datagram has not been delivered. Anybody can forge one,
// so it deserves belief only as far as it quotes something that a stranger cannot know.
type ICMPError struct {
	Dst   netip.AddrPort // of the datagram
	Quote []byte         // its start, which may be empty
	Cause error          // ErrPortClosed, ErrHostUnreachable or ErrTooLarge
	MTU   int            // with ErrTooLarge, that of the hop
}
