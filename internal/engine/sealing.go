package engine

import (
	"crypto/tls"
	"errors"
	"net/netip"
	"slices"
	"time"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/seal"
	"github.com/goroce/roce/packet"
)

// This file joins package seal to the queue pairs of a device that encrypts.

// newSeal returns the device's endpoint.
func (e *Engine) newSeal() *seal.Endpoint {
	own, _ := e.Sockets.Addr()
	return seal.New(seal.Config{
		TLS: e.TLS, Port: own.Port(), FailFast: e.FailFast,
		Send: e.sendAsItIs, Drop: e.Drop, Routes: e.routes,
		Unanswered: e.sendFeeler, Failed: e.failUnheard, Ended: e.failWithSession, Introduce: e.failDisplaced,
	})
}

func (e *Engine) sendAsItIs(b *link.Batch) error { return e.Sockets.Socket(b.Src).Send(b) }

// Overhead returns how much longer the packets of a device with these settings are than standard ones.
func Overhead(settings *tls.Config) int {
	if settings == nil {
		return 0
	}
	return seal.Overhead
}

func (e *Engine) routes(yield func(link.Envelope) bool) {
	for _, o := range e.Owners() {
		if o.Ended() {
			continue
		}
		if heard := o.HeardIn(); !yield(o.Route()) || heard != nil && !yield(link.Envelope{Session: heard}) {
			return
		}
	}
}

// A Bond is what a queue pair knows of its peer.
type Bond struct {
	Route    link.Envelope
	QPN      packet.QPN
	Holder   link.Holder
	KnownFor time.Duration // since it first heard from that holder
	Unheard  bool          // it has sent requests, and had no packet ever
}

// connectedTo returns the queue pairs whose route leads to peer.
func (e *Engine) connectedTo(peer netip.AddrPort) []Owner {
	return slices.DeleteFunc(e.Owners(), func(o Owner) bool { return remoteQPAt(o.Route().Dst, 0) != remoteQPAt(peer, 0) })
}

// sever fails the queue pairs that are connected to peer, and whose bond is broken. It does not wait.
func (e *Engine) sever(peer netip.AddrPort, isBroken func(Bond) bool, why error) {
	for _, o := range e.connectedTo(peer) {
		go o.Sever(isBroken, why) // which may wait for the application's code
	}
}

// failUnheard ends the queue pairs that were connected by hand to a peer with which no session can be made.
func (e *Engine) failUnheard(peer netip.AddrPort, epoch link.Epoch, why error) {
	e.sever(peer, func(b Bond) bool { return b.Route.Epoch == epoch && b.Unheard }, why)
}

// failWithSession ends the connections in s. Queue pairs that were connected by hand get another.
func (e *Engine) failWithSession(s *seal.Session) {
	e.sever(s.Route().Dst, func(b Bond) bool { return b.Route.Session == s }, s.Err())
}

// EndSessions ends the sessions that match, and returns how many once their connections have failed.
func (e *Engine) EndSessions(match func(netip.AddrPort, *tls.ConnectionState) bool) int {
	ended := make(map[link.Session]error)
	for _, s := range e.Seal.End(match) {
		ended[s] = s.Err()
	}
	for _, o := range e.Owners() {
		if s := o.Route().Session; ended[s] != nil {
			o.Sever(func(b Bond) bool { return b.Route.Session == s }, ended[s])
		}
	}
	return len(ended)
}

var errDisplaced = errors.New("another certificate answers at the peer's address; it has probably restarted")

// failDisplaced ends the queue pairs that were connected by hand, and know the peer as another holder.
func (e *Engine) failDisplaced(peer netip.AddrPort, epoch link.Epoch, holder link.Holder, knownFor time.Duration) (found bool) {
	for _, o := range e.connectedTo(peer) {
		if o.Route().Epoch == epoch && !o.Ended() {
			o.Sever(func(b Bond) bool {
				displaced := b.Route.Epoch == epoch && b.Holder != link.Holder{} && b.Holder != holder && b.KnownFor >= knownFor
				found = found || displaced
				return displaced
			}, errDisplaced)
		}
	}
	return found
}

// Opened sorts authentic packets into inboxes, for [seal.Receiver].
func (in *Ingress) Opened(b *link.Batch) {
	e := in.engine
	e.countReceived(b)
	if e.Tap != nil {
		b.SetICRC(false) // so that a capture's tools find the packets intact
		for _, datagram := range b.All() {
			e.Tap(b.Datagram(datagram, packet.Ident{}))
		}
	}
	runQP, runStart := link.DestQP(b.Buf), 0
	for i, datagram := range b.All() {
		if qpn := link.DestQP(datagram); qpn != runQP {
			in.deliver(b, runQP, runStart, i*b.Size())
			runQP, runStart = qpn, i*b.Size()
		}
	}
	if !in.deliver(b, runQP, runStart, len(b.Buf)) {
		b.Free()
	}
}
