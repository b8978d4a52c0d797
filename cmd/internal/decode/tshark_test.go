package decode

import (
	"bytes"
	"flag"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

var captures = flag.String("captures", "testdata", "folder of Ethernet pcap files to convert and decode")

func loadAll(t testing.TB) (frames []frame) {
	names, _ := filepath.Glob(filepath.Join(*captures, "*.pcap"))
	if len(names) == 0 {
		t.Fatalf("no captures in %s", *captures)
	}
	for _, name := range names {
		frames = append(frames, load(t, name)...)
	}
	return frames
}

func command(t *testing.T, stdin []byte, name string, args ...string) []byte {
	t.Helper()
	if _, err := exec.LookPath(name); err != nil {
		t.Skipf("needs %s", name)
	}
	var stderr bytes.Buffer
	cmd := exec.CommandContext(t.Context(), name, args...)
	cmd.Stdin, cmd.Stderr = bytes.NewReader(stdin), &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v: %s", name, err, &stderr)
	}
	return out
}

func TestAgreesWithTshark(t *testing.T) {
	if testing.Short() {
		t.Skip("starts tshark for each form")
	}
	all := forms(loadAll(t))
	for _, args := range []string{"-F pcapng", "-F nsecpcap", "-F modpcap", "-F pcapng -a 2:comment -s 200"} {
		all["editcap "+args] = command(t, all["pcap"], "editcap", append(strings.Fields(args), "-", "-")...)
	}
	for _, name := range slices.Sorted(maps.Keys(all)) {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			file := filepath.Join(t.TempDir(), "capture")
			if err := os.WriteFile(file, all[name], 0o600); err != nil {
				t.Fatal(err)
			}
			out := command(t, nil, "tshark", "-n", "-r", file, "-Y", "infiniband", "-T", "fields", "-e", "frame.number",
				"-e", "infiniband.bth.opcode", "-e", "infiniband.bth.destqp", "-e", "infiniband.bth.psn", "-e", "frame.time_epoch")
			var got []string
			records, _ := decodeAll(t, all[name])
			for _, r := range records {
				got = append(got, fmt.Sprintf("%d\t%d\t%v\t%d\t%d.%09d",
					r.Frame, r.Packet.Opcode, r.Packet.DestQP, r.Packet.PSN, r.Time.Unix(), r.Time.Nanosecond()))
			}
			sameLines(t, got, strings.Split(strings.TrimSpace(string(out)), "\n"))
			t.Logf("%d packets", len(got))
		})
	}
}
