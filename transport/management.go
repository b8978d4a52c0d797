package transport

import (
	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet"
)

// managementQKey is the well-known Q_Key of QP 1.
const managementQKey packet.QKey = 0x80010000

// receiveManagement takes an intact packet for QP 1, on a socket's goroutine.
func (d *Device) receiveManagement(path link.Path, datagram []byte) {
	var p packet.Packet
	drop := packet.Drop{Reason: engine.Decode(&p, datagram), Peer: path.Src, QPN: packet.ManagementQPN}
	switch {
	case drop.Reason != "":
	case p.Opcode != packet.UDSendOnly:
		drop.Reason = packet.DropWrongTransport
		drop = engine.Detail(d.host, drop, packet.UDSendOnly, p.Opcode)
	case p.DETH.QKey != managementQKey:
		drop.Reason = packet.DropBadQKey
		drop = engine.Detail(d.host, drop, managementQKey, p.DETH.QKey)
	default:
		drop.Reason = packet.DropBadMAD
	}
	d.host.Drop(drop)
}

// sendManagement sends one message to a peer's QP 1.
func (d *Device) sendManagement(path link.Path, mad []byte) error {
	p := packet.Packet{Payload: mad}
	p.Opcode, p.PKey, p.DestQP = packet.UDSendOnly, packet.DefaultPKey, packet.ManagementQPN
	p.DETH.QKey, p.DETH.SrcQP = managementQKey, packet.ManagementQPN
	b := link.NewBatch(p.Opcode.Len(len(mad)))
	defer b.Free()
	b.Path, b.Buf = path, p.Append(b.Buf)
	b.Size = len(b.Buf)
	return d.host.Send(b)
}
