package packet_test

import (
	"bytes"
	"encoding/hex"
	"errors"
	"strings"
	"testing"

	"github.com/google/gopacket"

	"github.com/goroce/roce/packet"
)

func unhex(t testing.TB, text string) []byte {
	t.Helper()
	b, err := hex.DecodeString(strings.ReplaceAll(text, " ", ""))
	check(t, err)
	return b
}

var key = packet.RKeyFromUint32(0xa1a2a3a4)

// golden holds what the captures lack, written out from the header layouts.
var golden = []struct {
	wire, text string
	packet     packet.Packet
}{
	{
		"1c00ffff 00123456 80abcdef 00000012 0102030405060708 a1a2a3a4 00001000 44332211",
		"RC_FLUSH qp=0x123456 psn=0xabcdef placement=2 selectivity=1 addr=0x102030405060708 rkey=0xa1a2a3a4 length=4096 ackreq",
		packet.Packet{
			BTH: packet.BTH{Opcode: packet.RCFlush, PKey: 0xffff, DestQP: 0x123456, AckReq: true, PSN: 0xabcdef, ICRC: 0x11223344},
			Extensions: packet.Extensions{
				FETH: packet.FETH{Selectivity: packet.SelectRegion, Placement: packet.PlacementPersistent},
				RETH: packet.RETH{Addr: 0x0102030405060708, RKey: key, Length: 4096},
			},
		},
	},
	{
		"1d00ffff 00000011 00000001 0102030405060708 a1a2a3a4 00000008 3132333435363738 00000000",
		"RC_ATOMIC_WRITE qp=0x000011 psn=0x000001 addr=0x102030405060708 rkey=0xa1a2a3a4 length=8 payload=8",
		packet.Packet{
			BTH:        packet.BTH{Opcode: packet.RCAtomicWrite, PKey: 0xffff, DestQP: 0x11, PSN: 1},
			Extensions: packet.Extensions{RETH: packet.RETH{Addr: 0x0102030405060708, RKey: key, Length: 8}},
			Payload:    []byte("12345678"),
		},
	},
	{
		"8100ffff 40000011 00000000 00000000000000000000000000000000 00000000",
		"CNP qp=0x000011 psn=0x000000",
		packet.Packet{BTH: packet.BTH{Opcode: packet.CongestionNotification, PKey: 0xffff, BECN: true, DestQP: 0x11}},
	},
	{
		"04f07fff 80ffffff 00ffffff 78000000 00000000",
		"RC_SEND_ONLY qp=0xffffff psn=0xffffff payload=1 solicited",
		packet.Packet{
			BTH: packet.BTH{
				Opcode: packet.RCSendOnly, Solicited: true, MigReq: true, PadCount: 3, PKey: 0x7fff,
				FECN: true, DestQP: packet.MulticastQPN, PSN: packet.MaxPSN,
			},
			Payload: []byte("x"),
		},
	},
}

// encodings returns at least one packet of every opcode.
func encodings(t testing.TB) (all [][]byte) {
	for _, f := range samples(t) {
		all = append(all, f.Payload)
	}
	for _, g := range golden {
		all = append(all, unhex(t, g.wire))
	}
	return all
}

func TestGolden(t *testing.T) {
	for _, g := range golden {
		wire, want := unhex(t, g.wire), g.packet
		dirty := bytes.Repeat([]byte{0xEE}, want.Opcode.Len(len(want.Payload)))
		copy(want.Frame(dirty, len(want.Payload)), want.Payload)
		sameBytes(t, "Frame", dirty, wire)
		sameBytes(t, "Append", want.Append([]byte("prefix")), append([]byte("prefix"), wire...))

		var got packet.Packet
		check(t, got.DecodeFromBytes(wire, nil))
		if got.BTH != want.BTH || got.Extensions != want.Extensions || !bytes.Equal(got.Payload, want.Payload) {
			t.Errorf("decoded %+v, want %+v", got, want)
		}
		if got.String() != g.text {
			t.Errorf("String:\n got %s\nwant %s", &got, g.text)
		}
		sameBytes(t, "LayerContents", got.LayerContents(), wire[:want.Opcode.HeaderLen()])
		sameBytes(t, "layer by layer", throughLayers(t, wire), wire)
	}
}

func throughLayers(t *testing.T, data []byte) []byte {
	out := gopacket.NewSerializeBuffer()
	p := gopacket.NewPacket(data, packet.LayerTypeRoCE, gopacket.DecodeOptions{SkipDecodeRecovery: true})
	check(t, gopacket.SerializePacket(out, gopacket.SerializeOptions{}, p))
	return out.Bytes()
}

// The names come from the same table, but are spelled apart from its columns.
func TestOpcodeTableMatchesNames(t *testing.T) {
	for i := range 256 {
		op := packet.Opcode(i)
		named := func(words ...string) (found bool) {
			for _, word := range words {
				found = found || strings.Contains(op.String(), word)
			}
			return found
		}
		known := !named("OPCODE_")
		for property, agrees := range map[string]bool{
			"IsFirst":    op.IsFirst() == (known && !named("_MIDDLE", "_LAST")),
			"IsLast":     op.IsLast() == (known && !named("_MIDDLE", "_FIRST")),
			"IsResponse": op.IsResponse() == named("RESPONSE", "ACKNOWLEDGE"),
			"OpSend":     (op.Operation() == packet.OpSend) == named("_SEND_"),
			"OpWrite":    (op.Operation() == packet.OpWrite) == named("_WRITE_"),
			"PartImmDt":  op.Has(packet.PartImmDt) == named("WITH_IMM"),
			"PartIETH":   op.Has(packet.PartIETH) == named("WITH_INV"),
		} {
			if !agrees {
				t.Errorf("%v: %s disagrees with the name", op, property)
			}
		}
	}
}

func TestTruncatedPrefixes(t *testing.T) {
	for _, data := range encodings(t) {
		var whole, p packet.Packet
		check(t, whole.DecodeFromBytes(data, nil))
		// A packet states no length, so a cut in the payload is for the ICRC to find.
		shortest := len(data) - len(whole.Payload)
		for n := range len(data) {
			err := p.DecodeFromBytes(data[:n:n], nil)
			if n >= shortest {
				if err != nil || len(p.Payload) != n-shortest {
					t.Fatalf("%v cut to %d bytes: payload of %d, %v", &whole, n, len(p.Payload), err)
				}
				continue
			}
			layered := gopacket.NewPacket(data[:n:n], packet.LayerTypeRoCE, gopacket.DecodeOptions{SkipDecodeRecovery: true})
			if !errors.Is(err, packet.ErrTruncated) || !layered.Metadata().Truncated {
				t.Fatalf("%v cut to %d bytes: %v, marked truncated %t", &whole, n, err, layered.Metadata().Truncated)
			}
		}
	}
}

func TestUndecodable(t *testing.T) {
	for wire, want := range map[string]error{
		"1500ffff 00000011 00000001 00000000": packet.ErrOpcode,
		"2c00ffff 00000011 00000001 00000000": packet.ErrOpcode, // UC has no READ
		"0401ffff 00000011 00000001 00000000": packet.ErrVersion,
		"0410ffff 00000011 00000001 00000000": packet.ErrTruncated, // no room for its padding
	} {
		var p packet.Packet
		if err := p.DecodeFromBytes(unhex(t, wire), nil); !errors.Is(err, want) || p.DestQP != 0x11 {
			t.Errorf("%s: %v for QP %v, want %v for QP 0x11", wire, err, p.DestQP, want)
		}
	}
}

func TestFrameRefusesAWrongLength(t *testing.T) {
	p := packet.Packet{BTH: packet.BTH{Opcode: packet.RCWriteOnly}}
	right := p.Opcode.Len(5)
	for _, c := range []struct{ size, n int }{{0, 5}, {right - 1, 5}, {right + 1, 5}, {p.Opcode.Len(0), -1}} {
		b := make([]byte, c.size)
		if p.Frame(b, c.n) != nil {
			t.Errorf("a payload of %d was framed in %d bytes", c.n, c.size)
		}
		sameBytes(t, "Frame", b, make([]byte, c.size))
	}
}

func TestHeadersDecodeAlone(t *testing.T) {
	type header interface {
		gopacket.Layer
		SerializeTo(gopacket.SerializeBuffer, gopacket.SerializeOptions) error
		DecodeFromBytes([]byte, gopacket.DecodeFeedback) error
	}
	for h, wire := range map[header]string{
		new(packet.BTH):          "0400ffff 00000011 00000001 01020304",
		new(packet.DETH):         "01020304 00050607",
		new(packet.FETH):         "00000013",
		new(packet.RETH):         "0102030405060708 090a0b0c 0d0e0f10",
		new(packet.AtomicETH):    "0102030405060708 090a0b0c 0d0e0f1011121314 15161718191a1b1c",
		new(packet.AETH):         "1f010203",
		new(packet.AtomicAckETH): "0102030405060708",
		new(packet.ImmDt):        "01020304",
		new(packet.IETH):         "01020304",
		new(packet.CNP):          strings.Repeat("00", 16),
	} {
		data := unhex(t, wire)
		for n := range len(data) {
			if err := h.DecodeFromBytes(data[:n:n], nil); !errors.Is(err, packet.ErrTruncated) {
				t.Errorf("%v of %d bytes: %v", h.LayerType(), n, err)
			}
		}
		check(t, h.DecodeFromBytes(data, nil))
		out := gopacket.NewSerializeBuffer()
		check(t, h.SerializeTo(out, gopacket.SerializeOptions{}))
		sameBytes(t, h.LayerType().String(), out.Bytes(), data)
	}
}

func TestChecksumNeedsAFlow(t *testing.T) {
	if err := new(packet.BTH).SerializeTo(gopacket.NewSerializeBuffer(), recompute); err == nil {
		t.Error("computed an ICRC without addresses")
	}
}

func TestDataPathAllocatesNothing(t *testing.T) {
	frames, junk := samples(t), unhex(t, "ff00ffff 00000011 00000001 00000000")
	var p packet.Packet
	var flow packet.Flow
	out := make([]byte, 0, 8192)
	allocs := testing.AllocsPerRun(10, func() {
		for _, f := range frames {
			flow.Reset(f.Src, f.Dst)
			ident, ok := flow.Verify(f.Payload, packet.Ident{})
			if !ok || p.DecodeFromBytes(junk, nil) == nil || p.DecodeFromBytes(f.Payload, nil) != nil {
				t.Fatal("misjudged a packet")
			}
			flow.Seal(p.Append(out), ident)
		}
	})
	if allocs != 0 {
		t.Errorf("%v allocations for %d packets", allocs, len(frames))
	}
}

// FuzzDecode checks that whatever decodes encodes to a packet that means the
// same. The bytes may differ, since reserved bits and padding are not kept.
func FuzzDecode(f *testing.F) {
	for _, data := range encodings(f) {
		f.Add(data)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		var p, again packet.Packet
		err := p.DecodeFromBytes(data, nil)
		layered := gopacket.NewPacket(data, packet.LayerTypeRoCE, gopacket.DecodeOptions{SkipDecodeRecovery: true})
		if (err == nil) != (layered.ErrorLayer() == nil) {
			t.Fatalf("Packet says %v, the layers say %v", err, layered.ErrorLayer())
		}
		if err != nil {
			return
		}
		aligned := len(data)%4 == 0
		encoded := p.Append(nil)
		check(t, again.DecodeFromBytes(encoded, nil))
		if again.BTH != p.BTH || again.Extensions != p.Extensions || !bytes.Equal(again.Payload, p.Payload) {
			t.Fatalf("%v came back as %v", &p, &again)
		}
		if aligned {
			sameBytes(t, "layer by layer", throughLayers(t, data), encoded)
		}
	})
}
