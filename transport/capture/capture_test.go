package capture

import (
	"bytes"
	"errors"
	"io"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/google/gopacket/pcapgo"

	"github.com/goroce/roce/packet"
)

func datagram(src, dst string, size int) packet.Datagram {
	d := packet.Datagram{Src: netip.MustParseAddrPort(src), Dst: netip.MustParseAddrPort(dst), Ident: packet.Ident{ID: 3}}
	p := packet.Packet{Payload: bytes.Repeat([]byte{0xA5}, size)}
	p.Opcode, p.PKey, p.DestQP, p.PSN = packet.RCWriteMiddle, packet.DefaultPKey, 17, packet.PSN(size)
	d.Payload = p.Append(nil)
	var flow packet.Flow
	flow.Reset(d.Src, d.Dst)
	flow.Seal(d.Payload, d.Ident)
	return d
}

func samples() []packet.Datagram {
	outbound := datagram("10.0.0.1:4791", "10.0.0.2:50000", 256)
	outbound.Outbound = true
	return []packet.Datagram{
		datagram("10.0.0.1:50000", "10.0.0.2:4791", 1024),
		outbound,
		datagram("127.0.0.1:50000", "127.0.0.1:50001", 512),
		datagram("[fd00::1]:50000", "[fd00::2]:4791", 4096),
		datagram("[fd00::1]:50000", "[fd00::2]:50001", 2048),
	}
}

func record(t *testing.T, datagrams ...packet.Datagram) []byte {
	t.Helper()
	var file bytes.Buffer
	w := NewWriter(&file)
	for _, d := range datagrams {
		w.Record(d)
	}
	if err := w.Close(); err != nil {
		t.Fatal(err)
	}
	return file.Bytes()
}

// intact reads a capture with gopacket, and tells of each ICRC whether it is right.
func intact(t *testing.T, file []byte) (verdicts []bool) {
	t.Helper()
	r, err := pcapgo.NewNgReader(bytes.NewReader(file), pcapgo.DefaultNgReaderOptions)
	for err == nil {
		var ip []byte
		if ip, _, err = r.ReadPacketData(); err == nil {
			icrc, short := packet.ICRC(ip)
			verdicts = append(verdicts, short == nil && icrc == le.Uint32(ip[len(ip)-4:]))
		}
	}
	if !errors.Is(err, io.EOF) {
		t.Fatal(err)
	}
	return verdicts
}

func TestICRCsStayRightOrWrong(t *testing.T) {
	damaged, runt := datagram("[::1]:1", "[::1]:2", 8), datagram("[::1]:1", "[::1]:2", 8)
	damaged.Payload[13]++
	runt.Payload = runt.Payload[:3]
	before := slices.Clone(damaged.Payload)
	got := intact(t, record(t, append(samples(), damaged, runt)...))
	if want := []bool{true, true, true, true, true, false, false}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
	if !bytes.Equal(damaged.Payload, before) {
		t.Error("Record changed the caller's payload")
	}
}

func TestTsharkDecodesIt(t *testing.T) {
	if _, err := exec.LookPath("tshark"); err != nil {
		t.Skip("needs tshark")
	}
	cmd := exec.Command("tshark", "-n", "-r", "-", "-o", "udp.check_checksum:true", "-o", "ip.check_checksum:true",
		"-Y", "!(_ws.expert.severity >= warning)", "-T", "fields", "-E", "separator=,",
		"-e", "infiniband.bth.psn", "-e", "udp.dstport", "-e", "frame.packet_flags_direction", "-e", "frame.comment")
	cmd.Stdin = bytes.NewReader(record(t, samples()...))
	out, err := cmd.Output()
	const want = `1024,4791,1,
256,50000,2,
512,4791,1,sent to UDP port 50001
4096,4791,1,
2048,4791,1,sent to UDP port 50001
`
	if got := strings.ReplaceAll(string(out), "0x0000000", ""); err != nil || got != want {
		t.Errorf("tshark: %v\n%s", err, got)
	}
}

func TestSlowOutputDropsAndCounts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		stalled, out := io.Pipe()
		w := NewWriter(out)
		synctest.Wait()
		const goroutines, each = 4, queueLimit / 4096 / 3
		var senders sync.WaitGroup
		for range goroutines {
			senders.Go(func() {
				d := datagram("10.0.0.1:1", "10.0.0.2:4791", 4096)
				for range each {
					w.Record(d)
				}
			})
		}
		senders.Wait()
		go func() { out.CloseWithError(w.Close()) }()
		file, err := io.ReadAll(stalled)
		if err != nil {
			t.Fatal(err)
		}
		stats, got := w.Stats(), intact(t, file)
		if stats.Dropped == 0 || stats.Written+stats.Dropped != goroutines*each || uint64(len(got)) != stats.Written || slices.Contains(got, false) {
			t.Errorf("%+v, and %d records in the file", stats, len(got))
		}
		if noted := le.Uint64(file[len(file)-16:]); noted != stats.Dropped {
			t.Errorf("the file tells of %d drops, want %d", noted, stats.Dropped)
		}
	})
}

func TestFailedOutput(t *testing.T) {
	full := errors.New("disk full")
	in, out := io.Pipe()
	in.CloseWithError(full)
	w := NewWriter(out)
	w.Record(samples()[0])
	for range 2 {
		if err := w.Close(); !errors.Is(err, full) {
			t.Errorf("Close returned %v", err)
		}
	}
	w.Record(samples()[0])
	if got := w.Stats(); got != (Stats{Dropped: 2}) {
		t.Errorf("got %+v", got)
	}
}

func TestCreateMakesAnOldFilePrivate(t *testing.T) {
	name := filepath.Join(t.TempDir(), "old.pcapng")
	if err := os.WriteFile(name, bytes.Repeat([]byte("old"), 9999), 0o644); err != nil {
		t.Fatal(err)
	}
	w, err := Create(name)
	if err != nil {
		t.Fatal(err)
	}
	w.Record(samples()[0])
	if err := w.Close(); err != nil {
		t.Fatal(err)
	}
	if info, _ := os.Stat(name); runtime.GOOS != "windows" && info.Mode().Perm() != 0o600 {
		t.Errorf("mode %v", info.Mode())
	}
	if file, _ := os.ReadFile(name); len(intact(t, file)) != 1 {
		t.Error("the file does not hold the one packet")
	}
	if _, err := Create(filepath.Join(name, "below a file")); err == nil {
		t.Error("no error for an impossible name")
	}
}
