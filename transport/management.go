package transport

import (
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"net/netip"
	"strings"

	"github.com/goroce/roce/internal/cm"
	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/seal"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/packet/mad"
)

// startCM starts the connection manager. It runs whether or not anything
// listens, so that a request for an unused port is refused at once.
func (d *Device) startCM() {
	// The manager gets a random generator of its own, so that the numbers that its timers draw do
	// not change the keys of a seeded device.
	var seed []byte
	for range 4 {
		seed = binary.LittleEndian.AppendUint64(seed, d.eng.Random())
	}
	d.eng.Manager = cm.Start(cm.Config{
		GUID: d.eng.Peers.GUID(), ProbeCame: d.eng.Peers.ProbeCame,
		Send: d.sendManagement,
		MTU: func(local, peer netip.Addr) (int, error) {
			route, err := d.eng.Route(local, netip.AddrPortFrom(peer, 0))
			return route.MTU, err
		},
		Refused: func(peer netip.AddrPort, request mad.Message, why string) {
			drop := packet.Drop{Reason: packet.DropRefused, Peer: peer, QPN: packet.ManagementQPN}
			d.eng.Drop(engine.Detail(d.eng, drop, "", refusedRequest{request, why}))
		},
		Rand:       rand.NewChaCha8([32]byte(seed)).Uint64,
		MaxPending: d.eng.Limits.PendingConnections, FailFast: d.eng.FailFast,
	})
}

// A refusedRequest describes a refusal. It is formatted only if the description is wanted.
type refusedRequest struct {
	request mad.Message
	why     string
}

// String leaves out the private data, which is where applications put their tokens.
func (r refusedRequest) String() string {
	request, _, _ := strings.Cut(r.request.String(), " private=")
	return r.why + ": " + request
}

// stopCM ends every listener, handshake and connection, and tells the peers.
func (d *Device) stopCM() {
	timeout := cm.CloseTimeout
	if host, ok := d.network.(interface{ Crashed() bool }); ok && host.Crashed() {
		timeout = 0 // no peer can hear a crashed test host, let alone confirm
	}
	d.eng.Manager.Close(timeout)
}

// receiveManagement handles an intact packet for QP 1, which is the connection manager's queue
// pair. It runs on the goroutine that reads a socket.
func (d *Device) receiveManagement(envelope link.Envelope, datagram []byte) {
	var p packet.Packet
	drop := packet.Drop{Reason: engine.Decode(&p, datagram), Peer: envelope.Src, QPN: packet.ManagementQPN}
	switch msg, err := mad.Parse(p.Payload); {
	case drop.Reason != "":
	case p.Opcode != packet.UDSendOnly:
		drop.Reason = packet.DropWrongTransport
		drop = engine.Detail(d.eng, drop, packet.UDSendOnly, p.Opcode)
	case p.DETH.QKey != mad.QKey:
		drop.Reason = packet.DropBadQKey
		drop = engine.Detail(d.eng, drop, mad.QKey, p.DETH.QKey)
	case err != nil:
		drop.Reason, drop.Actual = packet.DropBadMAD, err.Error()
	case isRequest(msg) && envelope.Dst.Port() != d.Addr().Port():
		drop.Reason, drop.Actual = packet.DropRefused, "a request at a port that is only for dialling"
	case isRequest(msg) && !envelope.IsFromClient():
		drop.Reason, drop.Actual = packet.DropRefused, "a request from a peer that is verified only as a server"
	case isRequest(msg) && !envelope.MayBegin():
		drop.Reason, drop.Actual = packet.DropRefused, "a request in a session that is too old for new connections"
	case d.eng.Manager.Deliver(envelope, msg):
		return
	default:
		drop.Reason = packet.DropInboxFull
	}
	d.eng.Drop(drop)
}

func isRequest(msg mad.Message) bool {
	switch msg.(type) {
	case *mad.REQ, *mad.SIDRREQ:
		return true
	}
	return false
}

// receiveICMP takes an error to the part of the device that sent the quoted packet, which checks it for a
// number that a forger cannot know. It is called by any goroutine that uses a socket, and does not wait.
func (d *Device) receiveICMP(report link.ICMPError) {
	var p packet.Packet
	if header, ok := seal.ParseHeader(report.Quote); ok && d.eng.Seal != nil {
		d.eng.Seal.Explain(header.Src, report.Cause)
	} else if d.eng.Seal != nil || link.DestQP(report.Quote) != packet.ManagementQPN {
		d.eng.Peers.ReceiveICMP(report)
	} else if !errors.Is(report.Cause, link.ErrTooLarge) && engine.Decode(&p, report.Quote) == "" {
		if msg, err := mad.Parse(p.Payload); err == nil {
			d.eng.Manager.Undelivered(report.Dst, msg, report.Cause)
		}
	}
}

// sendManagement sends one message to a peer's QP 1. A failure is counted,
// and repaired like any other loss.
func (d *Device) sendManagement(envelope link.Envelope, msg mad.Message) {
	b := link.NewBatch(packet.UDSendOnly.Len(mad.Len))
	defer b.Free()
	b.Envelope, b.Buf = envelope, cm.AppendPacket(b.Buf, msg)
	switch err := d.eng.Peers.Send(b); {
	case errors.Is(err, link.ErrBlocked):
		d.eng.Manager.Undelivered(envelope.Dst, msg, link.ErrBlocked)
	case link.IsFinal(err):
		d.eng.Manager.Undelivered(envelope.Dst, msg, err)
	}
}
