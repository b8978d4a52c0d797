package rxe

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/goroce/roce/conformance/rxe/lab"
)

// An rpingRun is our rping, as nobody, against the stock one.
type rpingRun struct {
	size, count int
	ipv6, serve bool
	ours        []string // further options for our end
}

func (r rpingRun) check(t *testing.T) {
	const port = 7174
	l := lab.Shared(t)
	node := l.Guest
	if r.serve {
		node = l.Host
	}
	addr := node.IPv4
	if r.ipv6 {
		addr = node.IPv6
	}
	stock := strings.Fields(fmt.Sprintf("rping -V -a %v -C %d -S %d", addr, r.count, r.size))
	ours := slices.Concat([]string{l.Build(t, roceCommand)}, stock, r.ours)

	var us, them *lab.Process
	if r.serve {
		us = l.Nobody.Start(t, append(ours, "-s")...)
		us.WaitOutput("waiting for a client")
		them = l.Guest.Start(t, append(stock, "-c")...)
	} else {
		them = l.Guest.Start(t, append(stock, "-s")...)
		them.WaitCM(port)
		us = l.Nobody.Start(t, append(ours, "-c")...)
	}
	wantOutput(t, us.Wait(), fmt.Sprint(r.count, " pings with "))
	// The stock client exits with 0 after any error if it has been disconnected.
	if output := them.Wait(); strings.Contains(output, "mismatch") || strings.Contains(output, "failed") {
		t.Errorf("the stock tool printed:\n%s", output)
	}
}

func TestRping(t *testing.T) {
	// The text's first letter wraps after 58 pings.
	for _, r := range []rpingRun{{size: 64, count: 60}, {size: 65535, count: 5}} {
		for _, r.ipv6 = range []bool{false, true} {
			for _, r.serve = range []bool{false, true} {
				t.Run(fmt.Sprintf("-S %d ipv6=%t serve=%t", r.size, r.ipv6, r.serve), r.check)
			}
		}
	}
}

func TestRpingCapture(t *testing.T) {
	file := captureFile(t)
	rpingRun{size: 100, count: 3, ours: []string{"--pcap", file}}.check(t)
	decoded := checkCapture(t, file)
	for _, message := range []string{"REQ", "REP", "RTU", "DREQ", "DREP"} {
		if !strings.Contains(decoded, " CM "+message+" ") {
			t.Errorf("the capture has no %s", message)
		}
	}
}

func TestRpingRefused(t *testing.T) {
	l := lab.Shared(t)
	output, err := l.Nobody.Start(t, l.Build(t, roceCommand), "rping", "-c", "-a", l.Guest.IPv4.String()).Result()
	if err == nil || !strings.Contains(output, "refused") {
		t.Errorf("got %v and %q", err, output)
	}
}
