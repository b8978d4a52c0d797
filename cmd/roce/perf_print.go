package main

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/goroce/roce/internal/tool/perftest"
)

// A perfPrinter prints a run as perftest's table, or as JSON and nothing else.
type perfPrinter struct {
	out, status io.Writer
	json        bool
	cfg         perftest.Config
	shown       int // the length of the progress line on the terminal
}

// A perfObject is one line of --json.
type perfObject struct {
	Bytes      int      `json:"bytes"`
	Iterations int64    `json:"iterations"`
	Gbits      float64  `json:"gbit_s"`
	Mmsgs      float64  `json:"mmsg_s"`
	P50        *float64 `json:"rtt_p50_us,omitempty"`
	P99        *float64 `json:"rtt_p99_us,omitempty"`
	P999       *float64 `json:"rtt_p999_us,omitempty"`
}

var perfRule = strings.Repeat("-", 87)

func isTerminal(w io.Writer) bool {
	file, ok := w.(*os.File)
	if !ok {
		return false
	}
	info, err := file.Stat()
	return err == nil && info.Mode()&os.ModeCharDevice != 0
}

func (p *perfPrinter) waiting(port uint16, cm bool) {
	to, kind := p.out, "TCP"
	if p.json {
		to = p.status
	}
	if cm {
		kind = "service"
	}
	fmt.Fprintf(to, "waiting for a client on %s port %d\n", kind, port)
}

func (p *perfPrinter) begin(s *perftest.Session) {
	if p.cfg = s.Config; p.json {
		return
	}
	c, onOff := p.cfg, map[bool]string{true: "ON", false: "OFF"}
	fmt.Fprintf(p.out, "%s\n%20s%s\n", perfRule, "", perfTitle(c))
	fmt.Fprintf(p.out, " Number of qps   : %d\n Connection type : %v\n TX depth        : %d\n Mtu             : %d[B]\n", c.QueuePairs, c.Type, c.Depth, c.MTU)
	fmt.Fprintf(p.out, " Outstand reads  : %d\n rdma_cm QPs     : %s\n%s\n", c.Outstanding, onOff[c.CM], perfRule)
	printEndpoints(p.out, "local address: ", s.Local)
	printEndpoints(p.out, "remote address:", s.Remote)
	fmt.Fprintln(p.out, perfRule)
	switch {
	case c.Test.Latency():
		fmt.Fprintln(p.out, " #bytes #iterations    t_min[usec]    t_max[usec]  t_typical[usec]    t_avg[usec]    t_stdev[usec]   99% percentile[usec]   99.9% percentile[usec]")
	case c.Gbits:
		fmt.Fprintln(p.out, " #bytes     #iterations    BW peak[Gb/sec]    BW average[Gb/sec]   MsgRate[Mpps]")
	default:
		fmt.Fprintln(p.out, " #bytes     #iterations    BW peak[MB/sec]    BW average[MB/sec]   MsgRate[Mpps]")
	}
}

func perfTitle(c perftest.Config) string {
	verbs := map[string]string{"send": "Send", "write": "RDMA_Write", "read": "RDMA_Read", "atomic": "Atomic FETCH_AND_ADD"}
	verb, _, _ := strings.Cut(string(c.Test), "_")
	title := verbs[verb]
	if c.CompareSwap {
		title = "Atomic CMP_AND_SWAP"
	}
	switch {
	case c.Test.Latency():
		return title + " Latency Test"
	case c.Bidirectional:
		return title + " Bidirectional BW Test"
	}
	return title + " BW Test"
}

func (p *perfPrinter) result(r perftest.Result) {
	p.setStatus("")
	switch gbits := p.cfg.Gbits; {
	case p.json:
		object := perfObject{Bytes: r.Size, Iterations: r.Iters, Gbits: r.Gbits(), Mmsgs: r.Rate / 1e6}
		if r.RTT != nil {
			object.P50, object.P99, object.P999 = new(micros(r.RTT.Percentile(50))), new(micros(r.RTT.Percentile(99))), new(micros(r.RTT.Percentile(99.9)))
		}
		_ = json.NewEncoder(p.out).Encode(object) // like all printing
	case r.RTT != nil:
		p.latencyRow(r)
	default:
		fmt.Fprintf(p.out, " %-10d %-14d %-18.2f %-20.2f %.6f\n", r.Size, r.Iters, r.Bandwidth(r.PeakRate, gbits), r.Bandwidth(r.Rate, gbits), r.Rate/1e6)
	}
}

// latencyRow halves the round trips of a ping-pong, as perftest does.
func (p *perfPrinter) latencyRow(r perftest.Result) {
	legs := 1.0
	if p.cfg.Test == perftest.SendLat || p.cfg.Test == perftest.WriteLat {
		legs = 2
	}
	us := func(d time.Duration) float64 { return micros(d) / legs }
	fmt.Fprintf(p.out, " %-7d %-13d %-14.2f %-12.2f %-18.2f %-14.2f %-15.2f %-22.2f %.2f\n", r.Size, r.Iters,
		us(r.RTT.Min), us(r.RTT.Max), us(r.RTT.Percentile(50)), us(r.RTT.Mean()), us(r.RTT.Deviation()),
		us(r.RTT.Percentile(99)), us(r.RTT.Percentile(99.9)))
}

func micros(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }

func (p *perfPrinter) progress(at perftest.Progress) {
	if at.Elapsed > 0 {
		rate := float64(at.Iters) / at.Elapsed.Seconds()
		p.setStatus(fmt.Sprintf(" %d bytes: %d messages in %.1f s, %.2f Gb/sec, %.4f Mpps",
			at.Size, at.Iters, at.Elapsed.Seconds(), perftest.Result{Size: at.Size, Rate: rate}.Gbits(), rate/1e6))
	}
}

// setStatus replaces the progress line.
func (p *perfPrinter) setStatus(line string) {
	if p.shown > 0 || line != "" {
		fmt.Fprintf(p.status, "\r%-*s\r", p.shown, line)
	}
	p.shown = len(line)
}

func (p *perfPrinter) end(passed bool) {
	if p.setStatus(""); p.json {
		return
	}
	fmt.Fprintln(p.out, perfRule)
	if passed && p.cfg.Verify {
		fmt.Fprintln(p.out, " Data verified")
	}
}
