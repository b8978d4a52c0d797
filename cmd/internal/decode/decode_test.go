package decode

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/goroce/roce/internal/pcap"
	"github.com/goroce/roce/packet"
)

func tryDecode(in io.Reader, ports ...uint16) (records []Record, s *Summary, err error) {
	s, err = Read(in, ports, func(r *Record) error {
		records = append(records, *r)
		return nil
	})
	return records, s, err
}

func decodeAll(t *testing.T, file []byte, ports ...uint16) ([]Record, *Summary) {
	t.Helper()
	records, s, err := tryDecode(bytes.NewReader(file), ports...)
	if err != nil {
		t.Fatal(err)
	}
	return records, s
}

func sameLines(t *testing.T, got, want []string) {
	t.Helper()
	for i := range min(len(got), len(want)) {
		if got[i] != want[i] {
			t.Fatalf("line %d is %q, want %q", i+1, got[i], want[i])
		}
	}
	if len(got) != len(want) {
		t.Fatalf("%d lines, want %d", len(got), len(want))
	}
}

func TestEveryFormDecodesAlike(t *testing.T) {
	frames := loadAll(t)
	original, _ := decodeAll(t, plain(pcap.LinkEthernet, frames))
	line := func(r Record, icrc Verdict) string {
		return fmt.Sprint(r.Time, r.Src, r.Dst, r.Packet.String(), icrc)
	}
	for name, file := range forms(frames) {
		t.Run(name, func(t *testing.T) {
			var got, want []string
			for _, r := range original {
				if name == "short-snap" && frames[r.Frame-1].length > shortSnap {
					want = append(want, line(r, Truncated))
				} else {
					want = append(want, line(r, Good))
				}
			}
			records, _ := decodeAll(t, file)
			for _, r := range records {
				got = append(got, line(r, r.ICRC))
			}
			sameLines(t, got, want)
		})
	}
}

func TestSummary(t *testing.T) {
	type counts struct {
		messages, bytes, resent int
		naks                    NAKs
	}
	// The requester's flow, then the responder's.
	for name, want := range map[string][]counts{
		"nak-rnr-multi":       {{2, 2501 + 8, 9, NAKs{}}, {naks: NAKs{RNR: 3, Sequence: 3}}},
		"nak-sequence":        {{2, 6001 + 8, 4, NAKs{}}, {naks: NAKs{Sequence: 1}}},
		"nak-access-write":    {{2, 8 + 64, 0, NAKs{}}, {naks: NAKs{RemoteAccess: 1}}},
		"nak-invalid-request": {{2, 8 + 8, 0, NAKs{}}, {naks: NAKs{InvalidRequest: 1}}},
		"nak-send-too-long":   {{2, 8 + 200, 0, NAKs{}}, {naks: NAKs{RemoteOperation: 1}}},
		"retry-read":          {{2, 8, 1, NAKs{}}, {0, 5001, 3, NAKs{}}},
		"retry-atomic":        {{2, 8, 1, NAKs{}}, {resent: 1}},
		"rc-mixed-ipv6":       {{6, 13 + 2501, 0, NAKs{}}, {bytes: 2502}},
		"uc-ops":              {{7, 9 + 9 + 2501 + 10 + 2502 + 11 + 2503, 0, NAKs{}}},
	} {
		_, s := decodeAll(t, plain(pcap.LinkEthernet, load(t, "testdata/"+name+".pcap")))
		var got []counts
		for _, f := range s.Flows {
			got = append(got, counts{f.Messages, int(f.Bytes), f.Resent, f.NAKs})
		}
		if !slices.Equal(got, want) {
			t.Errorf("%s: got %+v, want %+v", name, got, want)
		}
	}
}

func TestSequence(t *testing.T) {
	const resent, fresh, late = "resent", "fresh", "late"
	var s sequence
	for i, step := range []struct {
		psn          packet.PSN
		addr, length int // of a READ
		want         string
	}{
		{psn: packet.MaxPSN, want: fresh},
		{psn: 1, want: fresh},
		{psn: 0, want: late},
		{psn: 0, want: resent},
		{psn: packet.MaxPSN - 1, want: late},
		{2, 0, 4096, fresh},
		{6, 0, 4096, fresh},
		{3, 1024, 3072, resent},
		{8, 2048, 2048, resent},
		{psn: 0xC00000, want: fresh}, // the QP's number was reused
		{psn: 0xC00001, want: fresh},
	} {
		var p packet.Packet
		if p.PSN = step.psn; step.length > 0 {
			p.Opcode, p.RETH.Addr, p.RETH.Length = packet.RCReadRequest, uint64(step.addr), uint32(step.length)
		}
		if isResent, isFresh := s.see(&p, false); isResent != (step.want != fresh) || isFresh != (step.want != resent) {
			t.Errorf("step %d: resent %t and fresh %t, want %s", i, isResent, isFresh, step.want)
		}
	}
}

func TestOnePacketOnTwoInterfacesIsNotResent(t *testing.T) {
	f := load(t, "testdata/nak-sequence.pcap")[0]
	_, s := decodeAll(t, ng(little, []frame{f, f}, pcap.LinkEthernet, pcap.LinkRaw))
	if len(s.Flows) != 2 || s.Flows[1].Resent != 0 {
		t.Errorf("flows: %+v", s.Flows)
	}
}

func TestICRCCoversTheIPv4ID(t *testing.T) {
	frames := load(t, "testdata/nak-sequence.pcap")
	frames[1].data[14+5]++
	records, s := decodeAll(t, plain(pcap.LinkEthernet, frames))
	if records[0].ICRC != Good || records[1].ICRC != Bad || s.Flows[0].BadICRC != 1 {
		t.Errorf("ICRCs %s and %s, %d counted bad", records[0].ICRC, records[1].ICRC, s.Flows[0].BadICRC)
	}
}

// batch returns an IP packet with SENDs of the given sizes, as GSO leaves them.
func batch(src, dst string, qp packet.QPN, psn packet.PSN, sizes ...int) frame {
	d := packet.Datagram{Src: netip.MustParseAddrPort(src), Dst: netip.MustParseAddrPort(dst)}
	var flow packet.Flow
	flow.Reset(d.Src, d.Dst)
	for k, size := range sizes {
		p := packet.Packet{Payload: bytes.Repeat([]byte{4, 0, 0xFF, 0xFF}, size)[:size]} // BTHs everywhere
		p.Opcode, p.PKey, p.DestQP, p.PSN = packet.RCSendOnly, packet.DefaultPKey, qp, psn.Add(k)
		segment := p.Append(nil)
		flow.Seal(segment, packet.Ident{ID: uint16(k)})
		d.Payload = append(d.Payload, segment...)
	}
	ip := append(d.AppendHeaders(nil), d.Payload...)
	return frame{data: ip, length: len(ip)}
}

func TestBatches(t *testing.T) {
	v4 := func(sizes ...int) frame { return batch("127.0.0.1:5", "127.0.0.1:4791", 7, 0, sizes...) }
	damage := func(f frame, at int) frame { f.data[at] ^= 1; return f }
	cut := func(f frame, n int) frame { return snap([]frame{f}, n)[0] }
	for name, c := range map[string]struct {
		frame frame
		want  string
	}{
		"IPv4":          {v4(1024, 1024, 5), "1:1024:ok 2:1024:ok 3:5:ok"},
		"IPv6":          {batch("[::1]:5", "[::1]:4791", 7, 0, 4096, 4096), "1:4096:ok 2:4096:ok"},
		"empty":         {v4(0, 0), "1:0:ok 2:0:ok"},
		"second bad":    {damage(v4(64, 64, 64), 150), "1:64:ok 2:64:bad 3:64:ok"},
		"first bad":     {damage(v4(4096, 4096), 150), "0:8208:bad:unsplit"},
		"cut in second": {cut(v4(64, 64, 64), 150), "1:64:ok 2:64:truncated"},
		"cut in first":  {cut(v4(4096, 4096), 150), "0:8208:truncated:unsplit"},
	} {
		records, _ := decodeAll(t, plain(pcap.LinkRaw, []frame{c.frame}))
		var got []string
		for _, r := range records {
			text := fmt.Sprintf("%d:%d:%s", r.Segment, len(r.Packet.Payload), r.ICRC)
			if r.Unsplit {
				text += ":unsplit"
			}
			got = append(got, text)
		}
		if got := strings.Join(got, " "); got != c.want {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}

func TestPorts(t *testing.T) {
	notRoCE := batch("10.0.0.1:4791", "10.0.0.2:53", 7, 0, 8)
	copy(notRoCE.data[28:], "some query")
	file := plain(pcap.LinkRaw, []frame{
		notRoCE, batch("10.0.0.1:4791", "10.0.0.2:6000", 7, 0, 8), batch("10.0.0.1:6000", "10.0.0.2:7000", 7, 1, 8),
	})
	if records, s := decodeAll(t, file); len(records) != 1 || records[0].Frame != 2 || s.OtherPort != 7000 {
		t.Errorf("%d packets and a hint at port %d, want 1 and 7000", len(records), s.OtherPort)
	}
	if records, s := decodeAll(t, file, 7000); len(records) != 2 || s.OtherPort != 0 {
		t.Errorf("with the port: %d packets and a hint at port %d", len(records), s.OtherPort)
	}
}

func TestSnapInsideTheHeaders(t *testing.T) {
	write := load(t, "testdata/nak-sequence.pcap")[:1]
	records, _ := decodeAll(t, plain(pcap.LinkEthernet, snap(write, 42+bthLen)))
	if r := records[0]; r.Headers || r.ICRC != Truncated || r.Packet.PSN != 0x100 || len(r.Packet.Payload) != 1024 {
		t.Errorf("with only a BTH: %+v", r)
	}
	if records, s := decodeAll(t, plain(pcap.LinkEthernet, snap(write, 42+bthLen-1))); len(records) != 0 || s.Headless != 1 {
		t.Errorf("without a BTH: %d packets, %d counted", len(records), s.Headless)
	}
}

func TestCutShortGivesWhatItHolds(t *testing.T) {
	frames := load(t, "testdata/retry-atomic.pcap")
	for _, save := range []func([]frame) []byte{
		func(f []frame) []byte { return plain(pcap.LinkEthernet, f) },
		func(f []frame) []byte { return ng(big, f, pcap.LinkEthernet) },
	} {
		for n := range len(frames) - 1 {
			file := save(frames[:n+1])
			for end := len(save(frames[:n])) + 1; end < len(file); end++ {
				records, _, err := tryDecode(bytes.NewReader(file[:end]))
				if len(records) != n || !errors.Is(err, pcap.ErrCutShort) {
					t.Fatalf("cut at %d: %d packets and %v, want %d", end, len(records), err, n)
				}
			}
		}
	}
	zipped := gzipped(plain(pcap.LinkEthernet, frames))
	if records, _, err := tryDecode(bytes.NewReader(zipped[:len(zipped)-3])); len(records) != len(frames) || !errors.Is(err, pcap.ErrCutShort) {
		t.Errorf("gzip: %d packets and %v", len(records), err)
	}
}

func TestBadFiles(t *testing.T) {
	empty, emptyNG := plain(pcap.LinkRaw, nil), ng(little, nil, pcap.LinkRaw)
	packetBlock := func(id, length int) []byte {
		return slices.Concat(emptyNG, block(little, pcap.BlockPacket, words(little, nil, id, 0, 0, length, length)))
	}
	for _, c := range []struct {
		file []byte
		want string
	}{
		{nil, "not a pcap or pcapng capture: it is empty"},
		{[]byte("hi"), "not a pcap"},
		{[]byte("No.,Time,Source\n"), "not a pcap"},
		{[]byte("\n\r\r\n and then some text"), "not a pcap"},
		{gzipped([]byte("some text")), "not a pcap"},
		{[]byte("\x28\xb5\x2f\xfd...."), "zstd"},
		{empty[:10], "cut short"},
		{words(little, empty, 0, 0, 1<<30, 1<<30), "claims a length of 1073741824"},
		{words(little, slices.Clone(emptyNG), pcap.BlockPacket, 1<<23, 0), "claims a length of 8388608"},
		{words(little, slices.Clone(emptyNG), 99, 1<<30, 0), "claims a length"},
		{words(little, slices.Clone(emptyNG), 99, 0, 0), "claims a length of 0"},
		{packetBlock(0, 100), "claims a length of 100"},
		{packetBlock(1, 0), "interface 1"},
		{plain(105, []frame{{}}), "link type 105"},
	} {
		if _, _, err := tryDecode(bytes.NewReader(c.file)); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%.40q: got %v, want %q", c.file, err, c.want)
		}
	}
}

func TestMemoryIsBounded(t *testing.T) {
	var frames []frame
	for i := range maxFlows + 5 {
		frames = append(frames,
			batch("10.0.0.1:5", "10.0.0.2:4791", 2, packet.PSN(2*i), 0),
			batch("10.0.0.1:5", "10.0.0.2:4791", packet.QPN(3+i), 0, 0))
	}
	_, s := decodeAll(t, plain(pcap.LinkRaw, frames))
	if gaps := len(s.Flows[0].requests.gaps); len(s.index) != maxFlows || s.Untracked != 6 || gaps != minGaps {
		t.Errorf("%d flows, %d packets outside them, %d gaps", len(s.index), s.Untracked, gaps)
	}
}

func FuzzRead(f *testing.F) {
	for _, file := range forms(append(load(f, "testdata/retry-atomic.pcap"), load(f, "testdata/cm-reject.pcap")...)) {
		f.Add(file)
	}
	f.Add(plain(pcap.LinkRaw, []frame{batch("[::1]:5", "[::1]:4791", 7, 0, 8, 8, 1)}))
	f.Fuzz(func(t *testing.T, file []byte) {
		records, s, _ := tryDecode(bytes.NewReader(file))
		counted := s.Untracked
		for _, flow := range s.Flows {
			counted += flow.Packets
		}
		if len(records) != s.Packets || counted != s.Packets {
			t.Errorf("%d records, %d packets, %d in flows", len(records), s.Packets, counted)
		}
	})
}
