package cm

import (
	"cmp"
	"net/netip"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet/mad"
)

// This file tells where answers go, and which messages are from an exchange's peer.

// wayBack returns the route to the sender of a message.
func wayBack(arrived link.Envelope, msg mad.Message) link.Envelope {
	back, lid := arrived.Back(), uint16(0)
	switch msg := msg.(type) {
	case *mad.REQ:
		lid, back.TrafficClass = msg.LocalLID, cmp.Or(msg.TrafficClass&^link.ECNMask, back.TrafficClass)
	case *mad.SIDRREQ:
		lid = msg.LocalLID
	}
	back.FollowLID(lid)
	return back
}

// adoptPath updates the route of one of our requests from the peer's answer, which shows whether NAT
// lies between the ends and which encrypted session they use.
func (x *Exchange) adoptPath(arrived *link.Envelope) {
	inSession := arrived.Session != nil && x.Path.Hears(arrived)
	throughNAT := arrived.IsUnproven() && x.state == requesting && arrived.Src == x.Path.Dst
	if x.Path.Session == nil && arrived.Dst.Port() == x.Path.Src.Port() && (inSession || throughNAT) {
		x.Path.Follow(arrived.Back())
	}
}

// A sender identifies the peer that a request came from.
type sender struct {
	addr    netip.AddrPort // without a port for a standard peer
	session link.Session
}

// senderOf returns the peer that back leads to.
func senderOf(back link.Envelope) sender {
	if back.IsStandard() {
		back.Dst = netip.AddrPortFrom(back.Dst.Addr(), 0)
	}
	return sender{back.Dst, back.Session}
}

// hears reports whether a message has come from x's peer, in the form and the session of x's route.
func (x *Exchange) hears(back link.Envelope) bool {
	return link.SameHost(x.Path.Dst, back.Dst) && back.Session == x.Path.Session && senderOf(back).addr.Port() == senderOf(x.Path).addr.Port()
}

// namesItsPath reports whether the GIDs in a request are the addresses of its packet, as the standard demands.
func namesItsPath(req *mad.REQ, back link.Envelope) bool {
	return !back.IsStandard() || req.LocalGID.As16() == back.Dst.Addr().As16() && req.RemoteGID.As16() == back.Src.Addr().As16()
}
