package packet_test

import (
	"encoding/hex"
	"fmt"
	"log"
	"net/netip"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"

	"github.com/goroce/roce/packet"
)

// This example decodes a captured IP packet with gopacket, and checks its ICRC.
func Example() {
	layers.RegisterUDPPortLayerType(packet.Port, packet.LayerTypeRoCE)

	ip, err := hex.DecodeString("60000000001c1140fd000000000000000000000000000001fd000000000000000000000000000002" +
		"c00012b7001c0000" + "1100ffff0000001100000005" + "1f000001" + "d046d55f")
	if err != nil {
		log.Fatal(err)
	}
	p := gopacket.NewPacket(ip, layers.LayerTypeIPv6, gopacket.Default)
	for _, layer := range p.Layers() {
		switch h := layer.(type) {
		case *packet.BTH:
			icrc, err := packet.ICRC(ip)
			fmt.Println(h.Opcode, "for PSN", h.PSN, "intact:", err == nil && icrc == h.ICRC)
		case *packet.AETH:
			fmt.Println(h.Syndrome, "of message", h.MSN)
		}
	}
	// Output:
	// RC_ACKNOWLEDGE for PSN 0x000005 intact: true
	// ACK of message 1
}

// This example sets the ICRC of a packet for a UDP socket. It then checks the ICRC as the receiving
// socket would, without seeing the IPv4 ID.
func ExampleFlow() {
	var flow packet.Flow
	flow.Reset(netip.MustParseAddrPort("192.0.2.1:4791"), netip.MustParseAddrPort("192.0.2.2:4791"))

	send := packet.Packet{
		BTH:     packet.BTH{Opcode: packet.RCSendOnly, PKey: packet.DefaultPKey, DestQP: 17, PSN: 5},
		Payload: []byte("hello"),
	}
	datagram := send.Append(nil)
	flow.Seal(datagram, packet.Ident{ID: 3})

	ident, intact := flow.Verify(datagram, packet.Ident{})
	fmt.Println(ident.ID, intact)
	// Output: 3 true
}
