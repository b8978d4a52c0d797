package link

import (
	"errors"
	"net/netip"
	"time"
)

// Why a device that encrypts cannot send. Unlike a loss, neither mends by itself.
var (
	ErrEncryption  = errors.New("the ends cannot agree on encryption")
	ErrSessionOver = errors.New("the encrypted session is over")
)

// IsFinal reports whether an error is one of those two.
func IsFinal(err error) bool { return errors.Is(err, ErrEncryption) || errors.Is(err, ErrSessionOver) }

// A Session is the result of an encrypted handshake. Only package seal knows more of it than this.
type Session interface {
	// Dialled reports whether this end has begun it. The peer is then verified as a server, and
	// has not been admitted as a client.
	Dialled() bool

	// Vouch returns who the peer is, or why it cannot be taken for the device at its address.
	Vouch() (Holder, error)

	// Admits reports whether the session is recent enough for a connection that began some time ago, or
	// with 0 for a new one. If not, a server asks its client for another session. It does not wait.
	Admits(ago time.Duration) bool
}

// An Epoch tells apart the sessions that have followed one another to the same peer. It counts from 1.
type Epoch uint32

// A Holder is a digest of the public key in a peer's certificate.
type Holder [32]byte

// Hears reports whether a packet has come from the peer that the route e leads to. It heeds the port
// only behind NAT or in a session, where that tells peers apart. Others may send from any.
func (e *Envelope) Hears(arrived *Envelope) bool {
	switch {
	case e.Session != nil:
		return e.Session == arrived.Session
	case arrived.Session != nil:
		if _, doubt := arrived.Session.Vouch(); doubt != nil {
			return false
		}
	case e.Translated != arrived.Translated:
		return false
	}
	anyPort := !e.Translated && arrived.Session == nil
	return sameIP(arrived.Src, e.Dst) && sameIP(arrived.Dst, e.Src) && (anyPort || arrived.Src.Port() == e.Dst.Port())
}

func sameIP(a, b netip.AddrPort) bool {
	return a.Addr() == b.Addr() || a.Addr().WithZone("") == b.Addr().WithZone("")
}

// IsFromClient reports whether the sender of a packet that has arrived may ask for something unbidden.
func (e *Envelope) IsFromClient() bool { return e.Session == nil || !e.Session.Dialled() }

// MayBegin reports whether a packet that has arrived may be the first of a connection that this end made
// some time ago, or with 0 of a new one.
func (e *Envelope) MayBegin(ago time.Duration) bool { return e.Session == nil || e.Session.Admits(ago) }

// A Pin keeps a queue pair that was connected by hand to the first certificate that it hears from.
// The zero Pin has heard none.
type Pin struct{ Holder Holder }

// Admits reports whether a packet that its route hears is from that peer.
func (p *Pin) Admits(arrived *Envelope) bool {
	if arrived.Session == nil {
		return true
	}
	holder, _ := arrived.Session.Vouch()
	if p.Holder == (Holder{}) {
		p.Holder = holder
	}
	return p.Holder == holder
}
