package packet_test

import (
	"bytes"
	"encoding/binary"
	"encoding/csv"
	"errors"
	"flag"
	"fmt"
	"io"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"
	"github.com/google/gopacket/pcapgo"

	"github.com/goroce/roce/packet"
)

var captures = flag.String("captures", "testdata", "check every Ethernet .pcap file in this `folder`")

func TestMain(m *testing.M) {
	layers.RegisterUDPPortLayerType(packet.Port, packet.LayerTypeRoCE)
	os.Exit(m.Run())
}

// A frame is a captured packet, taken apart without this package's help.
type frame struct {
	packet.Datagram
	ethernet, ip []byte
}

func (f frame) flow() *packet.Flow {
	flow := new(packet.Flow)
	flow.Reset(f.Src, f.Dst)
	return flow
}

func (f frame) icrc() uint32 { return binary.LittleEndian.Uint32(f.Payload[len(f.Payload)-4:]) }

func samples(t testing.TB) []frame { return readFrames(t, "testdata/rxe.pcap") }

// readFrames returns the RoCE packets of a capture.
func readFrames(t testing.TB, path string) (frames []frame) {
	t.Helper()
	file, err := os.ReadFile(path)
	check(t, err)
	r, err := pcapgo.NewReader(bytes.NewReader(file))
	check(t, err)
	for {
		data, _, err := r.ReadPacketData()
		if errors.Is(err, io.EOF) {
			return frames
		}
		check(t, err)
		p := gopacket.NewPacket(data, layers.LayerTypeEthernet, gopacket.Lazy)
		if udp, ok := p.TransportLayer().(*layers.UDP); ok && udp.DstPort == packet.Port {
			frames = append(frames, newFrame(p, udp))
		}
	}
}

func newFrame(p gopacket.Packet, udp *layers.UDP) frame {
	network := p.NetworkLayer()
	f := frame{ethernet: p.Data(), ip: slices.Concat(network.LayerContents(), network.LayerPayload())}
	from, to := network.NetworkFlow().Endpoints()
	src, _ := netip.AddrFromSlice(from.Raw())
	dst, _ := netip.AddrFromSlice(to.Raw())
	f.Src, f.Dst = netip.AddrPortFrom(src, uint16(udp.SrcPort)), netip.AddrPortFrom(dst, uint16(udp.DstPort))
	f.Payload = udp.Payload
	switch ip := network.(type) {
	case *layers.IPv4:
		f.TrafficClass, f.HopLimit = ip.TOS, ip.TTL
		f.Ident = packet.Ident{ID: ip.Id, MayFragment: ip.Flags&layers.IPv4DontFragment == 0}
	case *layers.IPv6:
		f.TrafficClass, f.HopLimit = ip.TrafficClass, ip.HopLimit
	}
	return f
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func sameBytes(t testing.TB, what string, got, want []byte) {
	t.Helper()
	if !bytes.Equal(got, want) {
		t.Errorf("%s:\n got %x\nwant %x", what, got, want)
	}
}

func TestCaptures(t *testing.T) {
	paths, err := filepath.Glob(filepath.Join(*captures, "*.pcap"))
	check(t, err)
	total := 0
	for _, path := range paths {
		for i, f := range readFrames(t, path) {
			total++
			t.Run(fmt.Sprintf("%s/%d", filepath.Base(path), i), func(t *testing.T) {
				checkICRC(t, f)
				checkPacket(t, f)
				checkLayers(t, f)
				checkParser(t, f)
			})
		}
	}
	if total == 0 {
		t.Fatalf("no RoCE packets in %s", *captures)
	}
	t.Logf("checked %d packets in %d files", total, len(paths))
}

func checkICRC(t *testing.T, f frame) {
	if got, err := packet.ICRC(f.ip); err != nil || got != f.icrc() {
		t.Errorf("ICRC = %#x, %v; want %#x", got, err, f.icrc())
	}
	for _, guess := range []packet.Ident{{}, f.Ident} {
		if got, ok := f.flow().Verify(f.Payload, guess); !ok || got != f.Ident {
			t.Errorf("Verify(guess %v) = %v, %t; want %v", guess, got, ok, f.Ident)
		}
	}
}

func checkPacket(t *testing.T, f frame) {
	var p packet.Packet
	check(t, p.DecodeFromBytes(f.Payload, nil))
	sameBytes(t, "Append", p.Append(nil), f.Payload)

	p.ICRC, p.PadCount = 0, 0
	encoded := p.Append(nil)
	f.flow().Seal(encoded, f.Ident)
	sameBytes(t, "AppendHeaders, Append and Seal", append(f.AppendHeaders(nil), encoded...), f.ip)
}

var recompute = gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true}

// checkLayers decodes a layer per header, and serializes them again.
func checkLayers(t *testing.T, f frame) {
	p := gopacket.NewPacket(f.ethernet, layers.LayerTypeEthernet, gopacket.Default)
	if failure := p.ErrorLayer(); failure != nil {
		t.Fatal(failure.Error())
	}
	out := gopacket.NewSerializeBuffer()
	check(t, gopacket.SerializePacket(out, gopacket.SerializeOptions{}, p))
	padding := make([]byte, max(0, 60-len(f.ethernet))) // gopacket fills a short frame up
	sameBytes(t, "SerializePacket", out.Bytes(), append(slices.Clip(f.ethernet), padding...))

	var roce []gopacket.SerializableLayer
	var contents []byte
	for _, l := range p.Layers()[3:] {
		roce, contents = append(roce, l.(gopacket.SerializableLayer)), append(contents, l.LayerContents()...)
	}
	bth := p.Layer(packet.LayerTypeBTH).(*packet.BTH)
	sameBytes(t, "LayerContents", contents, f.Payload[:len(f.Payload)-4-int(bth.PadCount)])

	bth.ICRC, bth.PadCount = 0, 0
	bth.SetFlowForChecksum(f.flow(), f.Ident)
	check(t, gopacket.SerializeLayers(out, recompute, roce...))
	sameBytes(t, "SerializeLayers", out.Bytes(), f.Payload)
}

// checkParser does the same with one layer for all the headers.
func checkParser(t *testing.T, f frame) {
	var p packet.Packet
	var decoded []gopacket.LayerType
	parser := gopacket.NewDecodingLayerParser(layers.LayerTypeEthernet,
		new(layers.Ethernet), new(layers.IPv4), new(layers.IPv6), new(layers.UDP), &p, new(gopacket.Payload))
	check(t, parser.DecodeLayers(f.ethernet, &decoded))
	if len(decoded) < 4 || decoded[3] != packet.LayerTypeRoCE {
		t.Fatalf("decoded %v", decoded)
	}
	p.ICRC, p.PadCount = 0, 0
	p.SetFlowForChecksum(f.flow(), f.Ident)
	out := gopacket.NewSerializeBuffer()
	check(t, gopacket.SerializeLayers(out, recompute, &p, gopacket.Payload(p.Payload)))
	sameBytes(t, "Packet.SerializeTo", out.Bytes(), f.Payload)
}

func TestEveryOpcodeHasASample(t *testing.T) {
	var seen [256]bool
	for _, data := range encodings(t) {
		seen[data[0]] = true
	}
	for i, sampled := range seen {
		if op := packet.Opcode(i); sampled != (op.Operation() != 0) {
			t.Errorf("%v: operation %d, sampled %t", op, op.Operation(), sampled)
		}
	}
}

// A round trip would hide a field that is misplaced both ways.
func TestFieldsMatchWireshark(t *testing.T) {
	file, err := os.ReadFile("testdata/rxe.tsv")
	check(t, err)
	r := csv.NewReader(bytes.NewReader(file))
	r.Comma = '\t'
	rows, err := r.ReadAll()
	check(t, err)
	var p packet.Packet // reused, so a header left over from the last packet shows
	for i, f := range samples(t) {
		check(t, p.DecodeFromBytes(f.Payload, nil))
		got := wiresharkFields(&p)
		for column, text := range rows[i+1] {
			name := strings.TrimPrefix(rows[0][column], "infiniband.")
			if want := wiresharkNumber(t, name, text); got[name] != want {
				t.Errorf("%v: %s = %#x, want %#x", &p, name, got[name], want)
			}
		}
	}
}

func wiresharkNumber(t *testing.T, name, text string) uint64 {
	if text == "" {
		return 0
	}
	if name == "immdt" || name == "ieth" {
		text = "0x" + text
	}
	n, err := strconv.ParseUint(text, 0, 64)
	check(t, err)
	return n
}

func wiresharkFields(p *packet.Packet) map[string]uint64 {
	flag := map[bool]uint64{true: 1}
	return map[string]uint64{
		"bth.opcode":  uint64(p.Opcode),
		"bth.se":      flag[p.Solicited],
		"bth.padcnt":  uint64(p.PadCount),
		"bth.p_key":   uint64(p.PKey),
		"bth.destqp":  uint64(p.DestQP),
		"bth.a":       flag[p.AckReq],
		"bth.psn":     uint64(p.PSN),
		"deth.q_key":  uint64(p.DETH.QKey),
		"deth.srcqp":  uint64(p.DETH.SrcQP),
		"reth.va":     p.RETH.Addr | p.AtomicETH.Addr, // Wireshark has one name for both
		"reth.r_key":  uint64(p.RETH.RKey.Uint32() | p.AtomicETH.RKey.Uint32()),
		"reth.dmalen": uint64(p.RETH.Length),
		"immdt":       uint64(p.ImmDt.Value),
		"ieth":        uint64(p.IETH.RKey.Uint32()),

		"aeth.syndrome":          uint64(p.AETH.Syndrome),
		"aeth.msn":               uint64(p.AETH.MSN),
		"atomiceth.swapdt":       p.AtomicETH.SwapAdd,
		"atomiceth.cmpdt":        p.AtomicETH.Compare,
		"atomicacketh.origremdt": p.AtomicAckETH.Original,
	}
}
