package cm

import (
	"cmp"
	"net/netip"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/packet/mad"
)

// This file tells where answers go, and which messages are from an exchange's peer.

// wayBack returns the route to the sender of a message.
func wayBack(arrived link.Envelope, msg mad.Message) link.Envelope {
	// A standard peer's UDP source port says nothing about where that peer listens.
	port, class := uint16(packet.Port), arrived.TrafficClass&^link.ECNMask
	switch msg := msg.(type) {
	case *mad.REQ:
		port, class = link.PortOfSender(msg.LocalLID, arrived.Src.Port()), cmp.Or(msg.TrafficClass&^link.ECNMask, class)
	case *mad.SIDRREQ:
		port = link.PortOfSender(msg.LocalLID, arrived.Src.Port())
	}
	// Through NAT, however, the source port is the only way back, and in an encrypted session it is
	// the peer's true port.
	if arrived.Translated || arrived.Session != nil {
		port = arrived.Src.Port()
	}
	return link.Envelope{
		Src: arrived.Dst, Dst: netip.AddrPortFrom(arrived.Src.Addr(), port),
		TrafficClass: class, Translated: arrived.Translated, Session: arrived.Session,
	}
}

// adoptPath updates the path of one of our requests from the peer's answer, which shows whether NAT
// lies between the ends and which encrypted session they use.
func (x *Exchange) adoptPath(arrived *link.Envelope) {
	switch {
	case x.Path.Session != nil:
	case arrived.Session != nil && x.Path.Hears(arrived):
		x.Path.Translated, x.Path.Session = arrived.Translated, arrived.Session
	case arrived.Session == nil && arrived.Translated && x.state == requesting && arrived.Src == x.Path.Dst:
		x.Path.Translated = true
	}
}

// A sender identifies the peer that a request came from.
type sender struct {
	addr    netip.AddrPort // with a port only behind NAT
	session link.Session
}

// senderOf returns the peer that back leads to.
func senderOf(back link.Envelope) sender {
	if back.Translated {
		return sender{back.Dst, back.Session}
	}
	return sender{netip.AddrPortFrom(back.Dst.Addr(), 0), back.Session}
}

// hears reports whether a message has come from x's peer, with the same NAT setting and the same
// encrypted session as x's path.
func (x *Exchange) hears(back link.Envelope) bool {
	return sameHost(x.Path.Dst, back.Dst) && back.Translated == x.Path.Translated && back.Session == x.Path.Session &&
		senderOf(back).addr.Port() == senderOf(x.Path).addr.Port()
}

func sameHost(a, b netip.AddrPort) bool { return a.Addr().WithZone("") == b.Addr().WithZone("") }

// isRationed reports whether the REPs of x are limited by sparePerRequest. That is so through NAT
// without an encrypted session: the client's address has yet to show that it receives our packets,
// and is one that a standard peer would not answer.
func (x *Exchange) isRationed() bool { return x.Path.Translated && x.Path.Session == nil }

// isStandard reports whether nothing on x's path has shown that the peer has extensions.
func (x *Exchange) isStandard() bool { return !x.Path.Translated && x.Path.Session == nil }

// namesItsPath reports whether the GIDs in a request are the addresses of its packet, as far as
// those can be trusted to have stayed the same.
func namesItsPath(req *mad.REQ, back link.Envelope) bool {
	return back.Translated || req.LocalGID.As16() == back.Dst.Addr().As16() && req.RemoteGID.As16() == back.Src.Addr().As16()
}
