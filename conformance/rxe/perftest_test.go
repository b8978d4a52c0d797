package rxe

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/goroce/roce/conformance/rxe/lab"
)

// A perfCase is one run of roce perf against the stock tool.
type perfCase struct {
	test  string
	flags string // for both ends
	ipv6  bool
	sizes []int // that the client must report
	iters int   // at each size; 0 if the time decides
}

func perfCases() []perfCase {
	var all []int
	for size := 2; size <= 1<<23; size *= 2 {
		all = append(all, size)
	}
	cases := []perfCase{
		{"write_bw", "-n 5 -a", false, all, 5},
		{"send_bw", "-n 20 -a -c UD -m 256", false, all[:8], 20},
		{"write_lat", "-D 4", false, []int{2}, 0},
		{"send_bw", "-D 4 -b -s 1001", false, []int{1001}, 0},
		{"write_bw", "-n 20 -b", false, []int{65536}, 20},
		{"write_bw", "-n 20 -q 4", false, []int{65536}, 80},
		{"send_bw", "-n 20 -b -q 2 -R", false, []int{65536}, 40},
		{"write_bw", "-n 20 -c UC -s 5000", false, []int{5000}, 20},
		{"write_bw", "-n 20 -s 10002 -m 1024", false, []int{10002}, 20},
		{"write_bw", "-n 20 -s 10003 -m 1024", true, []int{10003}, 20},
		{"write_bw", "-n 20 -s 70001 -m 4096", true, []int{70001}, 20},
	}
	for _, test := range []string{"send_bw", "write_bw", "read_bw", "atomic_bw", "send_lat", "write_lat", "read_lat", "atomic_lat"} {
		flags, size := "-n 20 -s 5001 -m 4096", 5001
		if strings.HasPrefix(test, "atomic") {
			flags, size = "-n 20", 8
		}
		cases = append(cases, perfCase{test, flags, false, []int{size}, 20}, perfCase{test, flags + " -R", false, []int{size}, 20})
	}
	return cases
}

// TestPerftest runs each case in both roles. rxe sends to one UDP port at each
// address, so cases that run at once each have addresses of their own.
func TestPerftest(t *testing.T) {
	l := lab.Shared(t)
	roce := l.Build(t, "github.com/goroce/roce/cmd/roce")
	const lanes = 4
	free := make(chan perfLane, lanes)
	for i := range lanes {
		free <- newPerfLane(t, l, roce, i)
	}
	var running sync.WaitGroup
	for _, c := range perfCases() {
		for _, role := range []string{"client", "server"} {
			lane := <-free
			running.Go(func() {
				defer func() { free <- lane }()
				t.Run(fmt.Sprintf("%s %s ipv6=%v/%s", c.test, c.flags, c.ipv6, role), func(t *testing.T) { lane.run(t, c, role == "client") })
			})
		}
		if slices.Max(c.sizes) > 1<<20 {
			running.Wait() // others' polling would starve it of the guest's one processor
		}
	}
	running.Wait()
}

// A perfLane is a pair of addresses, and a range of ports, for one case at a time.
type perfLane struct {
	lab        *lab.Lab
	roce       string
	ipv4, ipv6 netip.Addr
	port       *int // the last one used
}

func newPerfLane(t *testing.T, l *lab.Lab, roce string, index int) perfLane {
	lane := perfLane{
		lab: l, roce: roce, port: new(19000 + 200*index),
		ipv4: netip.MustParseAddr(fmt.Sprint("10.77.0.", 100+index)), ipv6: netip.MustParseAddr(fmt.Sprint("fd77::", 100+index)),
	}
	// Secondary and deprecated, so that neither is picked as a source for other traffic.
	l.Host.Run(t, "ip", "addr", "add", lane.ipv4.String()+"/24", "dev", "br0")
	l.Host.Run(t, "ip", "addr", "add", lane.ipv6.String()+"/64", "dev", "br0", "nodad", "preferred_lft", "0")
	t.Cleanup(func() {
		l.Host.Run(t, "ip", "addr", "del", lane.ipv4.String()+"/24", "dev", "br0")
		l.Host.Run(t, "ip", "addr", "del", lane.ipv6.String()+"/64", "dev", "br0")
	})
	return lane
}

func (p perfLane) run(t *testing.T, c perfCase, asClient bool) {
	*p.port++
	bind, port := p.ipv4, *p.port
	if c.ipv6 {
		bind = p.ipv6
	}
	flags := append(strings.Fields(c.flags), "-F", "-d", "rxe0", "-x", lab.GIDIndex(bind), "-p", strconv.Itoa(port))
	stock := slices.Concat([]string{"ib_" + c.test}, flags)
	ours := slices.Concat([]string{p.roce, "perf", c.test, "--json", "--bind", bind.String()}, flags)
	if !asClient {
		server := p.lab.Nobody.Start(t, ours...)
		server.WaitOutput("waiting for a client")
		c.checkTable(t, p.lab.Guest.Run(t, append(stock, p.ipv4.String())...), c.sizes)
		c.checkJSON(t, server.Wait(), c.serverSizes())
		return
	}
	server := p.lab.Guest.Start(t, stock...)
	if slices.Contains(flags, "-R") {
		server.WaitCM(port)
	} else {
		server.WaitTCP(port)
	}
	c.checkJSON(t, p.lab.Nobody.Run(t, append(ours, p.lab.Guest.IPv4.String())...), c.sizes)
	c.checkTable(t, server.Wait(), c.serverSizes())
}

// serverSizes returns the sizes that a server reports.
func (c perfCase) serverSizes() []int {
	switch {
	case c.test == "read_lat" || c.test == "atomic_lat":
		return nil
	case strings.HasPrefix(c.test, "send") || c.test == "write_lat" || strings.Contains(c.flags, "-b"):
		return c.sizes
	}
	return c.sizes[len(c.sizes)-1:]
}

func (c perfCase) checkJSON(t *testing.T, output string, want []int) {
	t.Helper()
	var sizes []int
	for line := range strings.Lines(output) {
		var row struct {
			Bytes, Iterations int
			Gbits             float64 `json:"gbit_s"`
		}
		if json.Unmarshal([]byte(line), &row) == nil && row.Gbits > 0 && c.counts(row.Iterations) {
			sizes = append(sizes, row.Bytes)
		}
	}
	if !slices.Equal(sizes, want) {
		t.Errorf("roce perf reported sizes %v, want %v with %d iterations:\n%s", sizes, want, c.iters, output)
	}
}

func (c perfCase) checkTable(t *testing.T, output string, want []int) {
	t.Helper()
	var sizes []int
	for line := range strings.Lines(output) {
		var size, iters int
		var figure float64
		if _, err := fmt.Sscan(line, &size, &iters, &figure); err == nil && c.counts(iters) {
			sizes = append(sizes, size)
		}
	}
	if !slices.Equal(sizes, want) {
		t.Errorf("ib_%s reported sizes %v, want %v with %d iterations:\n%s", c.test, sizes, want, c.iters, output)
	}
}

func (c perfCase) counts(iters int) bool { return iters == c.iters || c.iters == 0 && iters > 0 }
