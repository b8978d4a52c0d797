package engine

import (
	"fmt"
	"net/netip"
	"time"

	"github.com/goroce/roce/internal/cm"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/internal/seal"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/packet/mad"
)

// This file is how both ends learn that only one of them encrypts. All that it sends is in the
// clear, and no longer than what has drawn it.

// The two mismatches, as errors of this end.
var (
	ErrPeerEncrypts = fmt.Errorf("%w: the peer encrypts, and this device has no key or TLS settings", link.ErrEncryption)
	errPeerIsPlain  = fmt.Errorf("%w: this device encrypts, and the peer does not", link.ErrEncryption)
)

const (
	// Nobody has probeService, so every standard peer rejects a request for it.
	probeService mad.ServiceID = 0x02_72_6f_63_65_00_00_01

	noticeGap = 10 * time.Millisecond
)

// probeCleartext asks whether a peer that ignores the handshake with an ID speaks plain RoCE.
func (e *Engine) probeCleartext(route link.Envelope, id seal.ID) {
	req := mad.REQ{Service: probeService, MTU: path.MinMTU}
	req.Transaction, req.Local, req.GUID = uint64(id), mad.CommID(id)|1, cm.MarkedGUID(0)
	cm.Address(&req, route)
	e.sendInTheClear(route, cm.AppendPacket(nil, &req))
}

func (e *Engine) sendInTheClear(route link.Envelope, datagram []byte) {
	b := &link.Batch{Envelope: route, Buf: datagram}
	b.SetICRC(false)
	_ = e.sendAsItIs(b) // the peer's next packet draws another
}

// Unsealed counts what a device that encrypts cannot open, for [seal.Receiver].
func (in *Ingress) Unsealed(arrived link.Envelope, datagram []byte) {
	e, drop := in.engine, packet.Drop{Reason: packet.DropCleartext, Peer: arrived.Src}
	back := arrived.Back()
	c, translated := claimIn(datagram, arrived)
	var p packet.Packet
	switch {
	case Decode(&p, datagram) != "" || !translated && !in.isIntactAs(arrived, false, datagram) && !in.isIntactAs(arrived, true, datagram):
		drop.Reason = packet.DropUnknownSession
	case !arrived.CanAnswer():
	case p.DestQP == packet.ManagementQPN:
		back.Translated = translated && c.isOurs
		if msg, err := mad.Parse(p.Payload); err == nil && e.takeInTheClear(back, msg) {
			return
		}
	case p.DestQP > packet.ManagementQPN && len(datagram) >= seal.NoticeLen && e.notices.isOpen(e.Clock.Now(), noticeGap):
		notice := seal.NoticeOf(datagram)
		_ = e.sendAsItIs(&link.Batch{Envelope: back, Buf: notice}) // the peer's next packet draws another
	}
	if drop.Reason == packet.DropCleartext {
		drop.Actual = "a packet in the clear; this device encrypts, and the peer does not"
	}
	e.Drop(drop)
}

// takeInTheClear refuses a request, or takes the answer to probeCleartext. It reports whether the message
// was part of a handshake, and so is no drop.
func (e *Engine) takeInTheClear(back link.Envelope, msg mad.Message) bool {
	var lid uint16
	switch msg := msg.(type) {
	case *mad.REJ:
		return !cm.DemandsEncryption(msg.Private[:]) && e.Seal.Explain(seal.ID(msg.Transaction), errPeerIsPlain)
	case *mad.REQ:
		if lid = msg.LocalLID; msg.Service == probeService {
			return true // its sender's retry request was lost or slow
		}
	case *mad.SIDRREQ:
		lid = msg.LocalLID
	default:
		return false
	}
	back.FollowLID(lid)
	e.sendInTheClear(back, cm.AppendPacket(nil, cm.Refusal(msg, mad.ReasonConsumer, []byte(cm.MustEncrypt))))
	return false
}

// takeEncrypted counts a datagram if it is from a device that encrypts, as this one does not, and
// reports whether it was.
func (e *Engine) takeEncrypted(from netip.AddrPort, datagram []byte) bool {
	header, isSealed := seal.ParseHeader(datagram)
	if !isSealed {
		return false
	}
	e.Drop(packet.Drop{Reason: packet.DropEncrypted, Peer: from, Actual: "the peer encrypts, and this device has no key or TLS settings"})
	if header.Kind == seal.Notice && e.notices.isOpen(e.Clock.Now(), noticeGap) {
		e.Peers.RefusedAsCleartext(from, seal.QuoteIn(datagram), ErrPeerEncrypts)
	}
	return true
}
