package engine

import (
	"net/netip"

	"github.com/goroce/roce/internal/cm"
	"github.com/goroce/roce/internal/hello"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/packet/mad"
)

// This file recognises packets that have come through NAT. docs/internals/extensions.md has the rules.

// A claim is the addresses with which a hello or a connection request says that it has left.
type claim struct {
	src, dst netip.AddrPort
	isOurs   bool // its sender has extensions
}

// claimIn returns what a datagram claims, if that is not how it has arrived.
func claimIn(datagram []byte, arrived link.Envelope) (c claim, differs bool) {
	var p packet.Packet
	if link.DestQP(datagram) > packet.ManagementQPN || Decode(&p, datagram) != "" {
		return c, false
	}
	if msg, _ := mad.Parse(p.Payload); hello.Is(&p) {
		m, err := hello.Parse(p.Payload)
		c, differs = claim{m.Src, m.Dst, true}, err == nil
	} else if req, isRequest := msg.(*mad.REQ); isRequest {
		c, differs = claim{endOf(req.LocalGID, req.LocalLID), endOf(req.RemoteGID, req.RemoteLID), cm.IsMarked(req.GUID)}, true
	}
	same := func(a, b netip.AddrPort) bool { // a standard peer sends from any port
		return a.Addr() == b.Addr().WithZone("") && (a.Port() == b.Port() || !c.isOurs)
	}
	return c, differs && (!same(c.src, arrived.Src) || !same(c.dst, arrived.Dst))
}

func endOf(gid netip.Addr, lid uint16) netip.AddrPort {
	return netip.AddrPortFrom(gid.Unmap(), link.PortInLID(lid))
}

// takeTranslatedFirst hands on a hello or a request whose sender does not know yet that its path is
// translated, and reports whether it was one.
func (in *Ingress) takeTranslatedFirst(b *link.Batch, datagram []byte) bool {
	e := in.engine
	c, differs := claimIn(datagram, b.Envelope)
	if !differs || !c.isOurs || !e.Extensions || b.Dst.Addr().IsMulticast() {
		return false
	}
	// Only with the one IPv4 ID that such a packet is sent with does the check have all its bits.
	var flow packet.Flow
	flow.Reset(c.src, c.dst)
	if ident, intact := flow.Verify(datagram, packet.Ident{}); !intact || ident != (packet.Ident{}) {
		return false
	}
	arrived := b.Envelope
	arrived.Translated = true
	e.receiveControl(arrived, datagram)
	return true
}

// guessForm decides in which form to check a batch first. A translated packet could pass for a
// standard one, of which IPv4 lets us check only 15 bits, but hardly the other way round.
func (in *Ingress) guessForm(b *link.Batch) {
	if b.Translated = in.lastTranslated; b.Src != in.lastSender {
		b.Translated = in.engine.seesNAT.Load() && in.isIntactAs(b.Envelope, true, b.Buf[:b.Size()])
	}
	in.useForm(b)
}

func (in *Ingress) useForm(b *link.Batch) {
	in.lastSender, in.lastTranslated = b.Src, b.Translated
	if b.Translated && !in.engine.seesNAT.Load() {
		in.engine.seesNAT.Store(true)
	}
	b.Prepare(&in.flow)
}

func (in *Ingress) isIntactAs(e link.Envelope, translated bool, datagram []byte) bool {
	if !in.engine.Extensions || e.Dst.Addr().IsMulticast() {
		return false
	}
	e.Translated = translated
	e.Prepare(&in.otherFlow)
	_, intact := in.otherFlow.Verify(datagram, packet.Ident{})
	return intact
}
