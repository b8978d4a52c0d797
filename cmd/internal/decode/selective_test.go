package decode

import (
	"net/netip"
	"testing"

	"github.com/goroce/roce/internal/pcap"
	"github.com/goroce/roce/internal/selective"
	"github.com/goroce/roce/packet"
)

// flagged returns an IP packet that holds p with some flags.
func flagged(p packet.Packet, op packet.Opcode, psn packet.PSN, flags selective.Flags) frame {
	p.Opcode, p.PKey, p.DestQP, p.PSN = op, packet.DefaultPKey, 2, psn
	d := packet.Datagram{Src: netip.MustParseAddrPort("10.0.0.1:5"), Dst: netip.MustParseAddrPort("10.0.0.2:4791"), Payload: p.Append(nil)}
	flags.Set(d.Payload)
	var flow packet.Flow
	flow.Reset(d.Src, d.Dst)
	flow.Seal(d.Payload, packet.Ident{})
	ip := append(d.AppendHeaders(nil), d.Payload...)
	return frame{data: ip, length: len(ip)}
}

func selectiveACK(psn packet.PSN, ranges ...byte) frame {
	p := packet.Packet{Payload: ranges}
	p.AETH.Syndrome = packet.ACK
	return flagged(p, packet.RCAcknowledge, psn, selective.Extended)
}

func readRequest(psn packet.PSN, addr uint64, length uint32, flags selective.Flags) frame {
	var p packet.Packet
	p.RETH.Addr, p.RETH.Length = addr, length
	return flagged(p, packet.RCReadRequest, psn, flags)
}

func TestDescribeSelective(t *testing.T) {
	two := selectiveACK(0x102, 0, 1, 0, 5, 0, 7, 0, 8)
	for i, c := range []struct {
		frame frame
		want  string
	}{
		{two, " kept=0x000104-0x000107,0x00010a"},
		{selectiveACK(packet.MaxPSN-2, 0, 1, 0, 4), " kept=0xffffff-0x000001"},
		{snap([]frame{two}, two.length-4)[0], " kept=0x000104-0x000107,0x00010a"},
		{snap([]frame{two}, two.length-5)[0], " extended"},
		{selectiveACK(0, 0, 2, 0, 1), " extended [bad ranges]"},
		{readRequest(0, 0, 8, selective.Extended), " extended"},
		{readRequest(0, 0, 8, selective.Extended|selective.Unordered), " extended unordered"},
		{readRequest(0, 0, 8, selective.Unordered), ""},
		{flagged(packet.Packet{}, packet.RCSendOnly, 0, selective.Extended), ""},
	} {
		records, s := decodeAll(t, plain(pcap.LinkRaw, []frame{c.frame}))
		if got := records[0].DescribeSelective(); got != c.want || s.Flows[0].Bytes != 0 || s.Malformed != 0 {
			t.Errorf("case %d: %q, %d bytes and %d malformed, want %q", i, got, s.Flows[0].Bytes, s.Malformed, c.want)
		}
	}
}

func TestPartsOfAReadAreNotMessages(t *testing.T) {
	_, s := decodeAll(t, plain(pcap.LinkRaw, []frame{
		readRequest(0, 0, 8192, selective.Extended),
		readRequest(2, 2048, 1024, selective.Extended),
		readRequest(5, 5120, 2048, selective.Extended),
		readRequest(8, 8192, 8192, selective.Extended),
		readRequest(3, 3072, 1024, selective.Extended),
	}))
	if f := s.Flows[0]; f.Messages != 2 || f.Resent != 3 {
		t.Errorf("%d messages and %d resent, want 2 and 3", f.Messages, f.Resent)
	}
}

func TestManyOpenGapsAreAllFilled(t *testing.T) {
	const count = 2000
	var frames []frame
	for first := range packet.PSN(2) {
		for psn := first; psn < count; psn += 2 {
			frames = append(frames, batch("10.0.0.1:5", "10.0.0.2:4791", 2, psn, 8))
		}
	}
	_, s := decodeAll(t, plain(pcap.LinkRaw, frames))
	if f := s.Flows[0]; f.Messages != count || f.Bytes != 8*count {
		t.Errorf("%d messages and %d bytes, want %d of 8 each", f.Messages, f.Bytes, count)
	}
}
