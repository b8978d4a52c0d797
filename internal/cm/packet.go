package cm

import (
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/packet/mad"
)

// AppendPacket appends the packet that takes a message to a peer's QP 1, with room for its
// checksum, the ICRC.
func AppendPacket(b []byte, msg mad.Message) []byte {
	p := packet.Packet{Payload: mad.Append(nil, msg)}
	p.Opcode, p.PKey, p.DestQP = packet.UDSendOnly, packet.DefaultPKey, packet.ManagementQPN
	p.DETH.QKey, p.DETH.SrcQP = mad.QKey, packet.ManagementQPN
	return p.Append(b)
}
