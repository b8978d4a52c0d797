package decode

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/goroce/roce/internal/packing"
	"github.com/goroce/roce/internal/pcap"
	"github.com/goroce/roce/internal/selective"
	"github.com/goroce/roce/packet"
)

func TestEachPacketOfADatagramIsARecord(t *testing.T) {
	d := packet.Datagram{Src: netip.MustParseAddrPort("10.0.0.1:5"), Dst: netip.MustParseAddrPort("10.0.0.2:4791")}
	add := func(op packet.Opcode, psn packet.PSN, payload []byte, mark func([]byte)) {
		p := (&packet.Packet{BTH: packet.BTH{Opcode: op, DestQP: 2, PSN: psn}, Payload: payload}).Append(nil)
		mark(p)
		packing.MarkFollowed(p)
		d.Payload = append(d.Payload, p[:len(p)-packing.ICRCLen]...)
	}
	add(packet.RCReadRequest, 0, []byte{0, 0, 0, 32}, selective.Extended.Set)
	add(packet.RCSendFirst, 2, make([]byte, 48), packing.MarkShort)
	d.Payload = append(d.Payload, make([]byte, 24)...)
	var flow packet.Flow
	flow.Reset(d.Src, d.Dst)
	flow.Seal(d.Payload, packet.Ident{})
	ip := append(d.AppendHeaders(nil), d.Payload...)

	for captured, icrc := range map[int]Verdict{len(ip): Good, len(ip) - 60: Truncated} {
		records, s := decodeAll(t, plain(pcap.LinkRaw, []frame{{data: ip[:captured], length: len(ip)}}))
		var got []string
		for _, r := range records {
			got = append(got, fmt.Sprint(r.Packet.Opcode, r.DescribePacking(), " ", r.ICRC))
		}
		sameLines(t, got, []string{"RC_READ_REQUEST skew=32 [packed] " + string(icrc), "RC_SEND_FIRST short [packed] " + string(icrc)})
		if s.Flows[0].Bytes != 48 {
			t.Errorf("%d bytes of data, want 48", s.Flows[0].Bytes)
		}
	}
}
