package link

import (
	"errors"
	"net/netip"
	"time"

	"github.com/goroce/roce/packet"
)

// Why a device that encrypts cannot send. Unlike a loss, neither mends by itself.
var (
	ErrEncryption  = errors.New("the ends cannot agree on encryption")
	ErrSessionOver = errors.New("the encrypted session is over")
)

// IsFinal reports whether an error is one of those two.
func IsFinal(err error) bool { return errors.Is(err, ErrEncryption) || errors.Is(err, ErrSessionOver) }

// An Envelope is what surrounds a packet on its way: the IP and UDP headers, NAT and encryption. The
// envelope of the packets that we send to a peer is called the route to it.
type Envelope struct {
	Src, Dst     netip.AddrPort // never IPv4-mapped or wildcards
	TrafficClass uint8          // DSCP and ECN
	HopLimit     uint8          // 0 for the system's default, or if unknown

	// Translated means that NAT rewrites the addresses on the way, so the ICRC leaves them out.
	Translated bool

	// Session is that of a packet which a device that encrypts has opened. A route without one leaves
	// it to its Tunnel to find one, and with neither it takes the device's latest.
	Session Session
	Tunnel  Tunnel
}

// A Session is the result of an encrypted handshake. It is a *seal.Session.
type Session interface {
	// Dialled reports whether this end has begun it. The peer is then verified as a server, and
	// has not been admitted as a client.
	Dialled() bool

	// Doubt returns why the peer cannot be taken for the device at its address, or nil.
	Doubt() error

	// Admits reports whether the session is recent enough for a connection that began some time ago, or
	// with 0 for a new one. If not, a server asks its client for another session. It does not wait.
	Admits(ago time.Duration) bool
}

// A Tunnel encrypts and sends batches, and makes sessions as it needs them. It is a *seal.Tunnel.
type Tunnel interface{ Send(*Batch) error }

// nowhere stands for both addresses in a translated ICRC. As IPv6 it has no ID that could hide damage.
var nowhere = netip.AddrPortFrom(netip.IPv6Unspecified(), 0)

// Prepare sets a flow up for the ICRCs of datagrams in e.
func (e *Envelope) Prepare(flow *packet.Flow) {
	if e.Translated {
		flow.Reset(nowhere, nowhere)
	} else {
		flow.Reset(e.Src, e.Dst)
	}
}

// IsTranslated reports whether a datagram has the ICRC of a translated path.
func IsTranslated(datagram []byte) bool {
	var flow packet.Flow
	flow.Reset(nowhere, nowhere)
	_, intact := flow.Verify(datagram, packet.Ident{})
	return intact
}

// Datagram describes payload, which travels in e, for a tap.
func (e Envelope) Datagram(payload []byte, ident packet.Ident) packet.Datagram {
	return packet.Datagram{Src: e.Src, Dst: e.Dst, TrafficClass: e.TrafficClass, HopLimit: e.HopLimit, Ident: ident, Payload: payload}
}

// Back returns the route to the address and port from which a packet has arrived.
func (e *Envelope) Back() Envelope {
	return Envelope{Src: e.Dst, Dst: e.Src, TrafficClass: e.TrafficClass &^ ECNMask, Translated: e.Translated, Session: e.Session}
}

// CanAnswer reports whether a packet has arrived from one device, and was sent to this one alone.
func (e *Envelope) CanAnswer() bool {
	from := e.Src.Addr()
	return e.Src.Port() != 0 && !from.IsMulticast() && !from.IsUnspecified() && !e.Dst.Addr().IsMulticast()
}

// Follow makes a route leave from the port of another, in its form and its session.
func (e *Envelope) Follow(other Envelope) {
	e.Src, e.Translated, e.Session = netip.AddrPortFrom(e.Src.Addr(), other.Src.Port()), other.Translated, other.Session
}

// IsStandard reports whether e is that of standard RoCE, whose senders use any source port. Behind NAT
// or in a session, the port tells peers apart, and is the way back.
func (e *Envelope) IsStandard() bool { return !e.Translated && e.Session == nil }

// IsUnproven reports whether a route leads to a port that a standard peer would not answer, and that has yet
// to show that it receives. That is so through NAT without a session, and little may be sent there unasked.
func (e *Envelope) IsUnproven() bool { return e.Translated && e.Session == nil }

// Hears reports whether a packet has come from the peer that the route e leads to.
func (e *Envelope) Hears(arrived *Envelope) bool {
	switch {
	case e.Session != nil:
		return e.Session == arrived.Session
	case arrived.Session != nil:
		if arrived.Session.Doubt() != nil {
			return false
		}
	case e.Translated != arrived.Translated:
		return false
	}
	return SameHost(arrived.Src, e.Dst) && SameHost(arrived.Dst, e.Src) && (arrived.IsStandard() || arrived.Src.Port() == e.Dst.Port())
}

// SameHost reports whether two addresses differ at most in their zones and ports.
func SameHost(a, b netip.AddrPort) bool {
	return a.Addr() == b.Addr() || a.Addr().WithZone("") == b.Addr().WithZone("")
}

// IsFromClient reports whether the sender of a packet that has arrived may ask for something unbidden.
func (e *Envelope) IsFromClient() bool { return e.Session == nil || !e.Session.Dialled() }

// MayBegin reports whether a new connection may begin in e.
func (e *Envelope) MayBegin() bool { return e.Session == nil || e.Session.Admits(0) }

// MayCarryUD reports whether a UD queue pair takes a packet that has arrived in e.
func (e *Envelope) MayCarryUD() bool { return !e.Translated && e.IsFromClient() && e.MayBegin() }
