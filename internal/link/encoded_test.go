package link

import (
	"bytes"
	"testing"

	"github.com/goroce/roce/packet"
)

func TestEncodedFieldsAgreeWithTheCodec(t *testing.T) {
	p := packet.Packet{BTH: packet.BTH{Opcode: packet.RCSendOnly, BECN: true, DestQP: 0xABCDEF, PSN: 0x123456}}
	datagram := p.Append(nil)
	if got := DestQP(datagram); got != p.DestQP {
		t.Errorf("DestQP = %v, want %v", got, p.DestQP)
	}
	if got := DestQP(datagram[:BTHLen-1]); got != 0 {
		t.Errorf("DestQP of a partial BTH = %v", got)
	}
	SetAckReq(datagram)
	p.AckReq = true
	if want := p.Append(nil); !bytes.Equal(datagram, want) {
		t.Errorf("SetAckReq gave %x, want %x", datagram, want)
	}
}
