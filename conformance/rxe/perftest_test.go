package rxe

import (
	"encoding/json"
	"fmt"
	"math"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/goroce/roce/conformance/rxe/lab"
)

// otherPerftest is a folder with the tools of another release, or "" for those on the PATH.
var otherPerftest = os.Getenv("ROCE_PERFTEST")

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
		{"write_bw", "-n 20 -b -q 32 -t 1 -s 1000", false, []int{1000}, 640}, // queue pairs share sends
		{"send_bw", "-n 20 -b -q 2 -R", false, []int{65536}, 40},
		{"write_bw", "-n 20 -c UC -s 5000", false, []int{5000}, 20},
		{"write_bw", "-n 20 -s 10002 -m 1024", false, []int{10002}, 20},
		{"write_bw", "-n 20 -s 10003 -m 1024", true, []int{10003}, 20},
		{"write_bw", "-n 20 -s 70001 -m 4096", true, []int{70001}, 20},
		{"write_bw", "-n 20 -z -l 5 -I 64 -s 64 --tclass 106", false, []int{64}, 20},
		{"read_bw", "-n 20 -R -T 104 -Q 4 --report_gbits -s 999", false, []int{999}, 20},
		{"send_bw", "-n 20 -e --use-srq -q 2 -r 32 --recv_post_list 4 -s 999", false, []int{999}, 40},
		{"write_bw", "-n 20 --reversed -s 999", false, []int{999}, 20},
		{"send_bw", "-n 20 --reversed -s 999", false, []int{999}, 20},
		{"send_bw", "-n 20 --reversed -a -c UD -m 256", false, all[:8], 20},
		{"send_bw", "-n 20 -R -c UD -s 999", false, []int{999}, 20},
		{"send_bw", "-n 20 -R -c UD -b -s 999", false, []int{999}, 20},
		{"send_lat", "-n 20 -R -c UD -s 64", false, []int{64}, 20},
		{"write_lat", "-n 20 --latency_gap 1000", false, []int{2}, 20},
	}
	if otherPerftest != "" { // Debian 12's lacks these
		cases = append(cases,
			perfCase{"write_bw", "-n 20 --write_with_imm -s 999", false, []int{999}, 20},
			perfCase{"write_bw", "-n 5 --write_with_imm -a", false, all, 5},
			perfCase{"write_bw", "-n 20 --write_with_imm -b -s 999", false, []int{999}, 20},
			perfCase{"write_lat", "-n 20 --write_with_imm", false, []int{2}, 20},
		)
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
	stock := slices.Concat([]string{filepath.Join(otherPerftest, "ib_"+c.test)}, flags)
	ours := slices.Concat([]string{p.roce, "perf", c.test, "--json", "--bind", bind.String()}, flags)
	var objects, table string
	ourSizes, stockSizes := c.sizes, c.serverSizes()
	if asClient {
		server := p.lab.Guest.Start(t, stock...)
		if slices.Contains(flags, "-R") || slices.Contains(flags, "-z") {
			server.WaitCM(port)
		} else {
			server.WaitTCP(port)
		}
		objects = p.lab.Nobody.Run(t, append(ours, p.lab.Guest.IPv4.String())...)
		table = server.Wait()
	} else {
		server := p.lab.Nobody.Start(t, ours...)
		server.WaitOutput("waiting for a client")
		table = p.lab.Guest.Run(t, append(stock, p.ipv4.String())...)
		objects = server.Wait()
		ourSizes, stockSizes = stockSizes, ourSizes
	}
	ourRows, stockRows := parsePerfJSON(objects), parsePerfTable(table)
	if !c.matches(ourRows, ourSizes) || !c.matches(stockRows, stockSizes) {
		t.Fatalf("want sizes %v from us and %v from the stock tool, with %d iterations:\n%s%s", ourSizes, stockSizes, c.iters, objects, table)
	}
	// In these tests both ends print the client's report. A stock client in a busy
	// guest may report a rate of zero.
	if strings.HasSuffix(c.test, "_bw") && c.test != "send_bw" && !slices.Contains(flags, "-b") && !slices.Contains(flags, "--write_with_imm") {
		ourRate, stockRate := ourRows[len(ourRows)-1].Mmsgs, stockRows[len(stockRows)-1].Mmsgs
		if math.Abs(ourRate-stockRate) > 1e-6 || asClient && ourRate <= 0 && !slices.Contains(flags, "--reversed") {
			t.Errorf("the ends disagree on the message rate:\n%s%s", objects, table)
		}
	}
}

// serverSizes returns the sizes that a server reports.
func (c perfCase) serverSizes() []int {
	switch {
	case c.test == "read_lat" || c.test == "atomic_lat":
		return nil
	case strings.HasPrefix(c.test, "send") || c.test == "write_lat" || strings.Contains(c.flags, "-b") || strings.Contains(c.flags, "_imm"):
		return c.sizes
	}
	return c.sizes[len(c.sizes)-1:]
}

// A perfRow is what either tool prints for one size.
type perfRow struct {
	Bytes, Iterations int
	Mmsgs             float64 `json:"mmsg_s"` // of a table, only in a bandwidth test
}

func parsePerfJSON(output string) (rows []perfRow) {
	for line := range strings.Lines(output) {
		if row := (perfRow{}); json.Unmarshal([]byte(line), &row) == nil {
			rows = append(rows, row)
		}
	}
	return rows
}

func parsePerfTable(output string) (rows []perfRow) {
	for line := range strings.Lines(output) {
		var row perfRow
		var skipped float64
		if n, _ := fmt.Sscan(line, &row.Bytes, &row.Iterations, &skipped, &skipped, &row.Mmsgs); n >= 2 {
			rows = append(rows, row)
		}
	}
	return rows
}

func (c perfCase) matches(rows []perfRow, sizes []int) bool {
	return slices.EqualFunc(rows, sizes, func(row perfRow, size int) bool {
		return row.Bytes == size && (row.Iterations == c.iters || c.iters == 0 && row.Iterations > 0)
	})
}

// TestPerftestUntilStopped has a stock client run until it gets a signal, as people end it.
func TestPerftestUntilStopped(t *testing.T) {
	l := lab.Shared(t)
	roce := l.Build(t, "github.com/goroce/roce/cmd/roce")
	for _, test := range []string{"write_bw", "read_bw", "send_bw"} {
		flags := strings.Fields("--run_infinitely -D 1 -s 4096 -F -x " + lab.GIDIndex(l.Host.IPv4))
		server := l.Nobody.Start(t, slices.Concat([]string{roce, "perf", test, "--json", "--bind", l.Host.IPv4.String()}, flags)...)
		server.WaitOutput("waiting for a client")
		stock := slices.Concat([]string{"timeout", "-s", "INT", "7", filepath.Join(otherPerftest, "ib_"+test)}, flags, []string{l.Host.IPv4.String()})
		table, _ := l.Guest.Start(t, stock...).Result() // which is that of timeout
		objects := server.Wait()
		if rows := parsePerfJSON(objects); len(rows) == 0 || rows[0].Bytes != 4096 || rows[0].Iterations < 10 || rows[0].Mmsgs <= 0 {
			t.Errorf("%s: our server has printed\n%s%s", test, objects, table)
		}
	}
}
