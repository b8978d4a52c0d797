package packet_test

import (
	"bytes"
	"errors"
	"hash/crc32"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet"
)

var (
	src4, dst4 = netip.MustParseAddrPort("192.0.2.1:49152"), netip.MustParseAddrPort("192.0.2.2:4791")
	src6, dst6 = netip.MustParseAddrPort("[fd00::1]:49152"), netip.MustParseAddrPort("[fd00::2]:4791")
)

func TestIPv6Vector(t *testing.T) {
	ip := unhex(t, "60000000001c1140 fd000000000000000000000000000001 fd000000000000000000000000000002"+
		"c00012b7001c0000 1100ffff0000001100000005 1f000001 d046d55f")
	checkICRC(t, frame{Datagram: packet.Datagram{Src: src6, Dst: dst6, Payload: ip[48:]}, ip: ip})
}

// One Flow serves changing lengths and families, as a device's does.
func TestVerifyRecoversAnyIdent(t *testing.T) {
	source := rand.NewChaCha8([32]byte{})
	rng := rand.New(source)
	var flow packet.Flow
	for i := range 2000 {
		d := packet.Datagram{Src: src6, Dst: dst6, Payload: make([]byte, packet.MinLen+rng.IntN(4200))}
		if i%500 == 1 {
			d.Payload = make([]byte, 65507)
		}
		if i%4 != 0 {
			d.Src, d.Dst, d.Ident = src4, dst4, packet.Ident{ID: uint16(rng.Uint32()), MayFragment: i%3 == 0}
		}
		_, _ = source.Read(d.Payload)
		flow.Reset(d.Src, d.Dst)
		computed := flow.Seal(d.Payload, d.Ident)
		if full, err := packet.ICRC(append(d.AppendHeaders(nil), d.Payload...)); err != nil || full != computed {
			t.Fatalf("%d bytes under %v: computed %#x, ICRC %#x, %v", len(d.Payload), d.Ident, computed, full, err)
		}
		if got, ok := flow.Verify(d.Payload, packet.Ident{}); !ok || got != d.Ident {
			t.Fatalf("%d bytes under %v: Verify = %v, %t", len(d.Payload), d.Ident, got, ok)
		}
	}
}

func TestSealWithAgreesWithSeal(t *testing.T) {
	source, flow := rand.NewChaCha8([32]byte{}), samples(t)[0].flow()
	for n := range 4200 {
		datagram, ident := make([]byte, packet.MinLen+n), packet.Ident{ID: uint16(n)}
		_, _ = source.Read(datagram)
		want := slices.Clone(datagram)
		if flow.SealWith(datagram, ident, crc32.ChecksumIEEE(datagram[12:][:n])) != flow.Seal(want, ident) || !bytes.Equal(datagram, want) {
			t.Fatalf("they differ for %d bytes", n)
		}
	}
}

func TestMappedAddressesAreIPv4(t *testing.T) {
	mapped := func(a netip.AddrPort) netip.AddrPort {
		return netip.AddrPortFrom(netip.AddrFrom16(a.Addr().As16()), a.Port())
	}
	f := samples(t)[0]
	f.Src, f.Dst = mapped(f.Src), mapped(f.Dst)
	checkICRC(t, f)
}

// variant returns the bits of each byte, from the IP header on, that a router
// may change.
func variant(ipv4 bool) map[int]byte {
	if ipv4 {
		return map[int]byte{1: 0xFF, 8: 0xFF, 10: 0xFF, 11: 0xFF, 26: 0xFF, 27: 0xFF, 32: 0xFF}
	}
	return map[int]byte{0: 0x0F, 1: 0xFF, 2: 0xFF, 3: 0xFF, 7: 0xFF, 46: 0xFF, 47: 0xFF, 52: 0xFF}
}

func TestICRCCoversAllButVariantBits(t *testing.T) {
	for _, f := range samples(t) {
		ip, masks := slices.Clone(f.ip), variant(f.Dst.Addr().Is4())
		for bit := range 8 * (len(ip) - 4) {
			at, mask := bit/8, byte(1)<<(bit%8)
			ip[at] ^= mask
			got, err := packet.ICRC(ip)
			ip[at] ^= mask
			if unchanged := err == nil && got == f.icrc(); unchanged != (masks[at]&mask != 0) {
				t.Fatalf("%v to %v, byte %d, bit %#x: ICRC unchanged is %t", packet.Opcode(f.Payload[0]), f.Dst, at, mask, unchanged)
			}
		}
	}
}

// flipsAccepted lists the bytes, in a packet of the largest size, that can have
// one bit wrong and pass Verify. The packet's contents make no difference.
func flipsAccepted(src, dst netip.AddrPort) (accepted []int) {
	const congestionByte = 4
	var flow packet.Flow
	flow.Reset(src, dst)
	data := make([]byte, packet.RCWriteOnlyImm.Len(4096))
	flow.Seal(data, packet.Ident{})
	for bit := range 8 * len(data) {
		data[bit/8] ^= 1 << (bit % 8)
		if _, ok := flow.Verify(data, packet.Ident{}); ok && bit/8 != congestionByte {
			accepted = append(accepted, bit/8)
		}
		data[bit/8] ^= 1 << (bit % 8)
	}
	return accepted
}

func TestVerifyRefusesCorruption(t *testing.T) {
	if at := flipsAccepted(src6, dst6); len(at) != 0 {
		t.Errorf("IPv6: errors pass in bytes %v", at)
	}
	// The price of not seeing the IPv4 ID: two of these 33,056 errors look
	// exactly like an intact packet under another ID.
	if at, want := flipsAccepted(src4, dst4), []int{173, 1834}; !slices.Equal(at, want) {
		t.Errorf("IPv4: errors pass in bytes %v, want %v", at, want)
	}
}

func TestVerifyRefusesOtherFlowsAndLengths(t *testing.T) {
	for _, f := range samples(t) {
		translated, moved := f, f
		translated.Src = netip.AddrPortFrom(f.Src.Addr(), f.Src.Port()+1)
		moved.Dst = netip.AddrPortFrom(f.Dst.Addr().Next(), f.Dst.Port())
		for _, other := range []frame{translated, moved} {
			if _, ok := other.flow().Verify(f.Payload, f.Ident); ok {
				t.Errorf("a packet from %v to %v passes from %v to %v", f.Src, f.Dst, other.Src, other.Dst)
			}
		}
		for n := range min(len(f.Payload), 2*packet.MinLen) {
			if _, ok := f.flow().Verify(f.Payload[:n:n], f.Ident); ok {
				t.Errorf("%d of %d bytes pass", n, len(f.Payload))
			}
		}
	}
}

func TestFlushFromRxe(t *testing.T) {
	for _, captured := range []string{
		"4500004087f9400040119e17 0a4d0002 0a4d0001 cbe412b7002c0000" +
			"1c00ffff002e174a80fffff6 00000001 010203040506076c a1b2c3d4 00001388 92cd9f4c",
		"60000000002c1140 fd770000000000000000000000000002 fd770000000000000000000000000001 e85f12b7002c0000" +
			"1c00ffff00bdb40880fffff6 00000001 010203040506076c a1b2c3d4 00001388 c75a181d",
	} {
		ip, first := unhex(t, captured), layers.LayerTypeIPv4
		if ip[0]>>4 == 6 {
			first = layers.LayerTypeIPv6
		}
		p := gopacket.NewPacket(ip, first, gopacket.Default)
		f := newFrame(p, p.TransportLayer().(*layers.UDP))

		standard, asRxe := slices.Clone(f.Payload), slices.Clone(f.Payload)
		if icrc, err := packet.ICRC(ip); err != nil || icrc == f.icrc() || icrc != f.flow().Seal(standard, f.Ident) {
			t.Errorf("ICRC = %#x, %v; want Seal's, and not rxe's", icrc, err)
		}
		link.SetRxeICRC(f.flow(), asRxe, f.Ident)
		sameBytes(t, "SetRxeICRC", asRxe, f.Payload)
		for _, datagram := range [][]byte{standard, asRxe} {
			if ident, ok := f.flow().Verify(datagram, packet.Ident{}); !ok || ident != f.Ident {
				t.Errorf("Verify(%x) = %v, %t; want %v", datagram, ident, ok, f.Ident)
			}
			datagram[20] ^= 1
			if _, ok := f.flow().Verify(datagram, f.Ident); ok {
				t.Errorf("a damaged FLUSH passes: %x", datagram)
			}
		}
	}
	for _, f := range samples(t) {
		if got := link.SetRxeICRC(f.flow(), slices.Clone(f.Payload), f.Ident); got != f.icrc() {
			t.Errorf("SetRxeICRC of %v = %#x, want %#x", packet.Opcode(f.Payload[0]), got, f.icrc())
		}
	}
}

func TestSealLeavesARuntAlone(t *testing.T) {
	runt := make([]byte, packet.MinLen-1)
	samples(t)[0].flow().Seal(runt, packet.Ident{})
	sameBytes(t, "Seal", runt, make([]byte, len(runt)))
}

func TestICRCOfPartialAndPaddedPackets(t *testing.T) {
	for _, f := range samples(t) {
		for n := range len(f.ip) {
			if _, err := packet.ICRC(f.ip[:n:n]); !errors.Is(err, packet.ErrTruncated) {
				t.Fatalf("%d of %d bytes: %v", n, len(f.ip), err)
			}
		}
		if got, err := packet.ICRC(slices.Concat(f.ip, []byte{1, 2, 3})); err != nil || got != f.icrc() {
			t.Errorf("with link padding: %#x, %v; want %#x", got, err, f.icrc())
		}
	}
}

func FuzzICRC(f *testing.F) {
	for _, sample := range samples(f) {
		f.Add(sample.ip)
	}
	f.Fuzz(func(t *testing.T, ip []byte) {
		before := bytes.Clone(ip)
		_, _ = packet.ICRC(ip)
		sameBytes(t, "the input", ip, before)
	})
}
