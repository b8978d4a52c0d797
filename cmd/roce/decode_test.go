package main

import (
	"bufio"
	"bytes"
	"context"
	"io"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/goroce/roce/internal/selective"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/capture"
	"github.com/goroce/roce/transport/rocetest"
)

const captures = "../internal/decode/testdata/"

func readCapture(t *testing.T, name string) []byte {
	t.Helper()
	file, err := os.ReadFile(captures + name)
	if err != nil {
		t.Fatal(err)
	}
	return file
}

func TestDecode(t *testing.T) {
	roce(t, "decode", captures+"cm-rping.pcap").succeeds(t, "CM REQ", "service=tcp/7174", "CM DREP", "29 RoCE packets in 29 frames")
	roce(t, "decode", captures+"nak-rnr-multi.pcap").succeeds(t,
		"     6   0.055170  10.77.0.3 > 10.77.0.2  RC_SEND_FIRST qp=0x000011 psn=0x000100 payload=1024 [resent]\n",
		"10.77.0.3  10.77.0.2  0x000011  RC    13       2         2509   9       0         0\n",
		"3 RNR, 3 sequence\n")
}

func TestDecodeSpellsOutHellos(t *testing.T) {
	file := filepath.Join(t.TempDir(), "hello.pcapng")
	w, err := capture.Create(file)
	if err != nil {
		t.Fatal(err)
	}
	n := rocetest.NewNetwork(t, rocetest.Config{Tap: w.Record})
	rocetest.ConnectDevices(t, n.NewHost().Open(transport.Config{}), n.NewHost().Open(transport.Config{}), transport.ConnConfig{})
	if err := w.Close(); err != nil {
		t.Fatal(err)
	}
	got := roce(t, "decode", file)
	got.succeeds(t, "qp=0x000000 psn=0x000000 hello question token=0x", "hello answer token=0x",
		" from=10.0.0.1:4791 to=10.0.0.2:4791 selective-repeat=1 roll-call=1 packing=1 probe-mtu=4096\n")
	if strings.Contains(got.stdout, "GSO") {
		t.Errorf("a probe is taken for a batch:\n%s", got.stdout)
	}
}

func TestDecodeSpellsOutRanges(t *testing.T) {
	p := packet.Packet{Payload: []byte{0, 1, 0, 5}}
	p.Opcode, p.PKey, p.DestQP, p.PSN, p.AETH.Syndrome = packet.RCAcknowledge, packet.DefaultPKey, 2, 0x102, packet.ACK
	d := packet.Datagram{Src: netip.MustParseAddrPort("10.0.0.1:4791"), Dst: netip.MustParseAddrPort("10.0.0.2:4791"), Payload: p.Append(nil)}
	selective.Extended.Set(d.Payload)
	var flow packet.Flow
	flow.Reset(d.Src, d.Dst)
	flow.Seal(d.Payload, d.Ident)

	file := filepath.Join(t.TempDir(), "ranges.pcapng")
	w, err := capture.Create(file)
	if err != nil {
		t.Fatal(err)
	}
	w.Record(d)
	if err := w.Close(); err != nil {
		t.Fatal(err)
	}
	roce(t, "decode", file).succeeds(t, " msn=0 kept=0x000104-0x000107\n")
	roce(t, "decode", "--json", file).succeeds(t, ` msn=0 kept=0x000104-0x000107"}`)
}

func TestDecodeJSONOfACutFile(t *testing.T) {
	file := readCapture(t, "nak-sequence.pcap")
	got := execute(t.Context(), bytes.NewReader(file[:len(file)-1]), "decode", "--json", "-")
	got.fails(t, "standard input: after frame 12: the capture is cut short")
	lines := strings.Split(strings.TrimSpace(got.stdout), "\n")
	const fields = `"opcode":6,"name":"RC_WRITE_FIRST","dest_qp":38,"psn":256,"payload_len":1024,"icrc":"ok"`
	if len(lines) != 12 || !strings.HasPrefix(lines[0], `{"frame":1,`) || !strings.Contains(lines[0], fields) {
		t.Errorf("got:\n%s", got.stdout)
	}
}

func TestDecodeBadInput(t *testing.T) {
	roce(t, "decode").fails(t, "name one capture file")
	roce(t, "decode", "absent.pcap").fails(t, "absent.pcap")
	roce(t, "decode", "main.go").fails(t, "main.go: not a pcap or pcapng capture")
	roce(t, "decode", "-").fails(t, "it is empty")
	roce(t, "decode", "--port", "65536", "-").fails(t, "--port 65536")
}

func TestDecodeFollowsAPipeUntilInterrupted(t *testing.T) {
	silent, stdin := io.Pipe()
	defer stdin.Close()
	printed, stdout := io.Pipe()
	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	in := io.MultiReader(bytes.NewReader(readCapture(t, "cm-reject.pcap")), silent)
	status := make(chan int, 1)
	go func() {
		defer stdout.Close()
		status <- run(ctx, []string{"decode", "-"}, in, stdout, io.Discard)
	}()
	var last string
	for lines := bufio.NewScanner(printed); lines.Scan(); {
		if last = lines.Text(); strings.Contains(last, "CM REJ") {
			interrupt()
		}
	}
	if got := <-status; got != exitInterrupted || last != "2 RoCE packets in 2 frames" {
		t.Errorf("exit status %d after %q", got, last)
	}
}
