package engine

import (
	"net/netip"
	"time"

	"github.com/goroce/roce/internal/keepalive"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/packet"
)

// This file is what the engine does only for queue pairs that a handshake has connected.

// Attached is what a peer needs of a queue pair that leads to it.
type Attached interface {
	keepalive.Conn
	// Bounced tells a connection of a request that may have found the peer's port closed.
	Bounced(packet.PSN)
	// HasSent reports whether a quote is the start of one of the latest packets that went to a peer.
	HasSent(peer netip.AddrPort, quote []byte) bool
	// Reading does not wait.
	Reading() Reading
	// IsConnectedTo reports whether the queue pair works, and has this peer. It does not wait.
	IsConnectedTo(arrived link.Envelope, qpn packet.QPN) bool
	// Route returns the way to the peer, or the zero value if there is none. It does not wait.
	Route() link.Envelope
	// HeardIn returns the session of the peer's latest packet, if the queue pair is connected by hand.
	HeardIn() link.Session
	// Sever fails the queue pair as if its retries had run out, if its bond is broken.
	Sever(isBroken func(Bond) bool, why error)
	// Introduce is [path.Flow.Introduce], for the queue pair's flow.
	Introduce(*path.Peer)
	Introduced() *path.Peer
	// Path returns the path of an RC queue pair that is connected, or else nil.
	Path() *path.Path
}

// A Reading is what a connected queue pair adds to the statistics of its peer.
type Reading struct {
	Sent, Resent uint64 // packets
	MTU          int
	Peer         *path.Peer // nil if unknown
}

// A remoteQP is what the packets of a connection are addressed to.
type remoteQP struct {
	device netip.AddrPort // without a zone
	qpn    packet.QPN
}

func remoteQPAt(device netip.AddrPort, qpn packet.QPN) remoteQP {
	return remoteQP{netip.AddrPortFrom(device.Addr().WithZone(""), device.Port()), qpn}
}

// BecomeConnection has s found by its other end. The caller has the step lock.
func (s *Slot) BecomeConnection(peer netip.AddrPort, qpn packet.QPN) {
	s.Engine.connections.removeIf(s.remote, s)
	s.remote = remoteQPAt(peer, qpn)
	s.Engine.connections.put(s.remote, s)
}

// Bounced takes the news that a request has found its peer's port closed. It may be called within a
// step, and so leaves the check to a goroutine, of which even a flood starts one at a time.
func (e *Engine) Bounced(peer netip.AddrPort, qpn packet.QPN, psn packet.PSN) {
	if s := e.connections.get(remoteQPAt(peer, qpn)); s != nil && !s.checksBounce.Swap(true) {
		go func() {
			defer s.checksBounce.Store(false)
			s.owner.Bounced(psn)
		}()
	}
}

// A peer sends to a connection until it hears of its end. Such packets are no sign of trouble, so
// for a while they are not counted as drops.
const (
	departedTime = 10 * time.Second
	maxDeparted  = 1024
)

// departed has the numbers of the connections that have ended lately.
type departed struct {
	at    table[packet.QPN, time.Duration]
	order []packet.QPN // oldest first; guarded by the engine's lock
}

func (d *departed) add(qpn packet.QPN, now time.Duration) {
	for len(d.order) >= maxDeparted || len(d.order) > 0 && !d.has(d.order[0], now) {
		d.at.remove(d.order[0])
		d.order = d.order[1:]
	}
	d.at.put(qpn, &now)
	d.order = append(d.order, qpn)
}

func (d *departed) has(qpn packet.QPN, now time.Duration) bool {
	at := d.at.get(qpn)
	return at != nil && now-*at < departedTime
}
