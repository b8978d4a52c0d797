package engine

import (
	"crypto/sha256"
	"crypto/tls"
	"fmt"
	"net/netip"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/packing"
	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/internal/peer"
	"github.com/goroce/roce/internal/seal"
	"github.com/goroce/roce/packet"
)

// openPeers makes the table of peers, and with TLS the endpoint of its sessions.
func (e *Engine) openPeers(seed [32]byte) {
	e.Peers = peer.NewTable(peer.Config{
		Paths: path.Device{
			Clock: e.Clock, Exit: (*exit)(e), GSO: e.Granted.GSO, MaxInFlight: e.MaxInFlight, HostPause: e.HostPause,
			Overhead: Overhead(e.TLS), NoICRC: e.TLS != nil && e.Tap == nil,
		},
		// With random numbers of their own, the peers' timing does not disturb a seeded device's keys.
		Seed: sha256.Sum256(append(seed[:], "peers"...)), Extensions: e.Extensions, Log: e.Log,
		Datagrams: func(qpn packet.QPN) peer.QP {
			if s := e.slots.get(qpn); s != nil {
				return s.owner
			}
			return nil
		},
	})
	if e.TLS != nil {
		own, _ := e.Sockets.Addr()
		e.Seal = seal.New(seal.Config{
			TLS: e.TLS, Port: own.Port(), FailFast: e.FailFast, Send: e.sendAsItIs, Drop: e.Drop, Unanswered: e.probeCleartext, Device: e.Peers,
		})
		e.Peers.Seal = e.Seal
	}
}

// Overhead returns how much longer the packets of a device with these settings are than standard ones.
func Overhead(settings *tls.Config) int {
	if settings == nil {
		return 0
	}
	return seal.Overhead
}

// An exit is the engine as its paths see it: a path.Exit.
type exit Engine

// Leaving shows the tap a batch before it is sent. Afterwards the reader could already
// have shown it the answer.
func (e *exit) Leaving(b *link.Batch) {
	if e.Tap == nil {
		return
	}
	for i, datagram := range b.All() {
		d := b.Datagram(datagram, b.Ident(i))
		d.Outbound = true
		(*Engine)(e).tap(d)
	}
}

// tap shows the tap each packet of an intact datagram.
func (e *Engine) tap(d packet.Datagram) {
	for one := range packing.Unpack(d) {
		e.Tap(one)
	}
}

// Send refuses a batch that a hop is known to drop, as the kernel would.
func (e *exit) Send(b *link.Batch) error {
	length := path.HeadersLen(b.Dst.Addr()) + b.Size() + e.Peers.Overhead
	if mtu := e.Peers.LinkMTU(length, b.Dst.Addr()); mtu < length {
		return fmt.Errorf("%w, which a router reports as %d", link.ErrTooLarge, mtu)
	}
	if e.Seal != nil {
		return e.Seal.Send(b)
	}
	return (*Engine)(e).sendAsItIs(b)
}

func (e *Engine) sendAsItIs(b *link.Batch) error { return e.Sockets.Socket(b.Src).Send(b) }

func (e *exit) SourcePorts(local netip.Addr) []uint16 { return e.Sockets.SourcePorts(local) }

// Left counts a batch as sent, or each of its datagrams as dropped.
func (e *exit) Left(b *link.Batch, err error) {
	if err == nil {
		e.traffic.packetsSent.Add(uint64(b.Len() + b.Joined))
		e.traffic.bytesSent.Add(uint64(len(b.Buf)))
		return
	}
	for range b.Len() {
		(*Engine)(e).Drop(packet.Drop{Reason: packet.DropSendFailed, Peer: b.Dst, Actual: err.Error()})
	}
}
