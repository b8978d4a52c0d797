package rxe

import (
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/goroce/roce/conformance/rxe/lab"
)

const roceCommand = "github.com/goroce/roce/cmd/roce"

func wantOutput(t *testing.T, output, text string) {
	t.Helper()
	if !strings.Contains(output, text) {
		t.Errorf("no %q in:\n%s", text, output)
	}
}

// A pingpongRun is our pingpong, as nobody, against the stock one.
type pingpongRun struct {
	typ, options string
	ipv6, serve  bool
	ours         []string // further options for our end
}

func (r pingpongRun) check(t *testing.T) {
	const port = 18515
	l := lab.Shared(t)
	ours := slices.Concat([]string{l.Build(t, roceCommand), "pingpong", "-c", "-t", r.typ}, strings.Fields(r.options), r.ours)
	guest := l.Guest.IPv4
	if r.ipv6 {
		guest = l.Guest.IPv6
	}
	// The stock tools shake hands over IPv4. Our server has every address anyway.
	if r.ipv6 && (!r.serve || r.typ != "rc") {
		ours = append(ours, "--bind", l.Host.IPv6.String())
	}
	stock := append([]string{"ibv_" + r.typ + "_pingpong", "-c", "-g", lab.GIDIndex(guest)}, strings.Fields(r.options)...)

	var server, client *lab.Process
	if r.serve {
		server = l.Nobody.Start(t, ours...)
		server.WaitTCP(port)
		client = l.Guest.Start(t, append(stock, l.Host.IPv4.String())...)
	} else {
		server = l.Guest.Start(t, stock...)
		server.WaitTCP(port)
		client = l.Nobody.Start(t, append(ours, l.Guest.IPv4.String())...)
	}
	both := client.Wait() + server.Wait()
	wantOutput(t, both, "UDP "+netip.AddrPortFrom(guest, 4791).String())
	if strings.Count(both, " iters in ") != 2 || strings.Contains(both, "invalid data") {
		t.Errorf("the two ends printed:\n%s", both)
	}
}

func TestPingpong(t *testing.T) {
	for _, r := range []pingpongRun{
		{typ: "rc", options: "-m 1024 -s 20001 -n 50"},
		{typ: "rc", options: "-m 4096 -s 70003 -n 20"},
		{typ: "uc", options: "-m 1024 -s 2502 -n 50"},
		{typ: "ud", options: "-s 333 -n 50"},
		{typ: "srq", options: "-m 1024 -s 2501 -n 200"},
	} {
		for _, r.ipv6 = range []bool{false, true} {
			for _, r.serve = range []bool{false, true} {
				t.Run(fmt.Sprintf("%s %s ipv6=%t serve=%t", r.typ, r.options, r.ipv6, r.serve), r.check)
			}
		}
	}
}

// Guides for hardware give the stock tool "-g 0", which on rxe is its IPv6 link-local address.
func TestPingpongAtGIDIndexZero(t *testing.T) {
	l := lab.Shared(t)
	ours := []string{l.Build(t, roceCommand), "pingpong", "-n", "20", l.Guest.IPv4.String()}
	serve := func() *lab.Process {
		server := l.Guest.Start(t, "ibv_rc_pingpong", "-d", "rxe0", "-g", "0", "-n", "20")
		server.WaitTCP(18515)
		return server
	}
	server := serve()
	wantOutput(t, l.Nobody.Run(t, append(ours, "-d", "rxe0", "-g", "0")...), "20 iters in")
	server.Wait()

	server = serve()
	defer server.Kill()
	output, err := l.Nobody.Start(t, ours...).Result()
	if err == nil {
		t.Error("an IPv4 address was connected to an IPv6 one")
	}
	wantOutput(t, output, "A stock server needs -g")
}

// The other tests say nothing of GSO's IPv4 IDs unless it is on.
func TestGSOIsOnForNobody(t *testing.T) {
	l := lab.Shared(t)
	wantOutput(t, l.Nobody.Run(t, l.Build(t, roceCommand), "devinfo"), "GSO on")
}

func TestOneHostNeedsNoFlags(t *testing.T) {
	l := lab.Shared(t)
	roce := l.Build(t, roceCommand)
	wantOutput(t, l.Nobody.Run(t, roce, "demo"), "All operations passed")
	for _, host := range []string{"localhost", "127.0.0.2", "::1", l.Host.IPv4.String()} {
		server := l.Nobody.Start(t, roce, "pingpong")
		server.WaitTCP(18515)
		wantOutput(t, l.Nobody.Run(t, roce, "pingpong", host), "1000 iters in")
		server.Wait()
	}
}

// captureFile returns a name that the user nobody can create. It skips t if
// there is no tshark for checkCapture.
func captureFile(t *testing.T) string {
	if _, err := exec.LookPath("tshark"); err != nil {
		t.Skip("needs tshark")
	}
	dir, err := os.MkdirTemp("", "roce-capture")
	if err == nil {
		t.Cleanup(func() { os.RemoveAll(dir) })
		err = os.Chmod(dir, 0o777)
	}
	if err != nil {
		t.Fatal(err)
	}
	return filepath.Join(dir, "trace.pcapng")
}

// checkCapture wants every record to be RoCE without a complaint to tshark, and to
// have a right ICRC. It returns the decoder's JSON.
func checkCapture(t *testing.T, file string) string {
	l := lab.Shared(t)
	decoded := l.Nobody.Run(t, l.Build(t, roceCommand), "decode", "--json", file)
	clean := l.Host.Run(t, "tshark", "-n", "-r", file, "-Y", "infiniband && !(_ws.expert.severity >= warning)",
		"-T", "fields", "-e", "frame.protocols")
	all, good, read := strings.Count(decoded, "\n"), strings.Count(decoded, `"icrc":"ok"`), strings.Count(clean, ":udp:infiniband")
	if all == 0 || good != all || read != all {
		t.Errorf("of %d packets, %d have a right ICRC and tshark reads %d", all, good, read)
	}
	return decoded
}

func TestOurCaptures(t *testing.T) {
	l := lab.Shared(t)
	file := captureFile(t)
	for _, ipv6 := range []bool{false, true} {
		pingpongRun{typ: "rc", options: "-m 1024 -s 9001 -n 10", ipv6: ipv6, ours: []string{"--pcap", file}}.check(t)
		if got, want := strings.Count(checkCapture(t, file), `"name":"RC_SEND_`), 2*10*9; got < want {
			t.Errorf("%d records of SENDs, want one for each of %d packets", got, want)
		}
	}
	l.Nobody.Run(t, l.Build(t, roceCommand), "demo", "--pcap", file)
	checkCapture(t, file)
}
