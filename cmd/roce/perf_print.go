package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/goroce/roce/cmd/internal/perftest"
)

// A perfPrinter prints a run as perftest's table, or as figures and nothing else.
type perfPrinter struct {
	perfOutput
	out, status io.Writer
	cfg         perftest.Config

	mu    sync.Mutex // guards what follows, since progress and results may come at once
	shown int        // the length of the progress line on the terminal
	times cpuTimes   // at the last result
	err   error      // of the report file

	results                 int
	bestBandwidth, bestRate float64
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
	CPU        *float64 `json:"cpu_percent,omitempty"`
}

var (
	perfRule = strings.Repeat("-", 87)
	onOff    = map[bool]string{true: "ON", false: "OFF"}
)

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
	if !p.hasTable() {
		to = p.status
	}
	if cm {
		kind = "service"
	}
	fmt.Fprintf(to, "waiting for a client on %s port %d\n", kind, port)
}

func (p *perfPrinter) begin(s *perftest.Side) {
	if p.cpu {
		p.times, p.err = readCPUTimes()
	}
	if p.cfg = s.Config; !p.hasTable() {
		return
	}
	c := p.cfg
	fmt.Fprintf(p.out, "%s\n%20s%s\n", perfRule, "", perfTitle(c))
	fmt.Fprintf(p.out, " Number of qps   : %d\n Connection type : %v\n TX depth        : %d\n Mtu             : %d[B]\n", c.QueuePairs, c.Type, c.Depth, c.MTU)
	fmt.Fprintf(p.out, " Outstand reads  : %d\n rdma_cm QPs     : %s\n%s\n", c.Outstanding, onOff[c.CM], perfRule)
	printEndpoints(p.out, "local address: ", s.Local)
	printEndpoints(p.out, "remote address:", s.Remote)
	fmt.Fprintln(p.out, perfRule)
	if !c.KeepSamples {
		p.heading()
	}
}

func (p *perfPrinter) heading() {
	heading := " #bytes     #iterations    BW peak[MB/sec]    BW average[MB/sec]   MsgRate[Mpps]"
	if p.cfg.Test.Latency() {
		heading = " #bytes #iterations    t_min[usec]    t_max[usec]  t_typical[usec]    t_avg[usec]    t_stdev[usec]   99% percentile[usec]   99.9% percentile[usec]"
	} else if p.cfg.Gbits {
		heading = strings.ReplaceAll(heading, "MB", "Gb")
	}
	if p.cpu {
		heading += "    CPU_Util[%]"
	}
	fmt.Fprintln(p.out, heading)
}

func perfTitle(c perftest.Config) string {
	verbs := map[string]string{"send": "Send", "write": "RDMA_Write", "read": "RDMA_Read", "atomic": "Atomic FETCH_AND_ADD"}
	verb, _, _ := strings.Cut(string(c.Test), "_")
	title := verbs[verb]
	if c.CompareSwap {
		title = "Atomic CMP_AND_SWAP"
	}
	if c.WithImm {
		title += "_imm"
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
	p.mu.Lock()
	defer p.mu.Unlock()
	p.setStatus("")
	if p.noPeak {
		r.PeakRate = 0
	}
	p.results, p.bestBandwidth, p.bestRate = p.results+1, max(p.bestBandwidth, r.Bandwidth(r.Rate, p.cfg.Gbits)), max(p.bestRate, r.Rate/1e6)
	var cpuPercent float64
	if p.cpu {
		now, err := readCPUTimes()
		cpuPercent, p.times, p.err = now.percentSince(p.times), now, cmp.Or(p.err, err)
	}
	if p.toFile {
		p.err = cmp.Or(p.err, p.writeReport(r, cpuPercent))
	}
	if p.cfg.KeepSamples {
		p.samples(r.RTT.Samples)
	}
	switch {
	case p.json:
		object := perfObject{Bytes: r.Size, Iterations: r.Iters, Gbits: r.Gbits(), Mmsgs: r.Rate / 1e6}
		if r.RTT != nil {
			object.P50, object.P99, object.P999 = new(micros(r.RTT.Percentile(50))), new(micros(r.RTT.Percentile(99))), new(micros(r.RTT.Percentile(99.9)))
		}
		if p.cpu {
			object.CPU = &cpuPercent
		}
		_ = json.NewEncoder(p.out).Encode(object) // vitalWriter handles a failed write
	case p.only != "":
		fmt.Fprintf(p.out, "%f\n", p.onlyFigure(r))
	default:
		p.rows(r, cpuPercent)
	}
}

func (p *perfPrinter) onlyFigure(r perftest.Result) float64 {
	switch p.only {
	case "latency":
		return p.oneWay(r.RTT.Mean())
	case "message_rate":
		return r.Rate / 1e6
	}
	return r.Bandwidth(r.Rate, p.cfg.Gbits)
}

func (p *perfPrinter) rows(r perftest.Result, cpuPercent float64) {
	row := p.row(r)
	if p.cpu {
		row += fmt.Sprintf("    %14.2f", cpuPercent)
	}
	fmt.Fprintln(p.out, row)
	if p.both && p.cfg.Bidirectional {
		for i, rate := range []float64{r.Own, r.Other} {
			r.Rate, r.PeakRate = rate, 0
			fmt.Fprintf(p.out, " %s results:\n%s\n", []string{"Local", "Remote"}[i], p.row(r))
		}
	}
}

func (p *perfPrinter) row(r perftest.Result) string {
	if gbits := p.cfg.Gbits; r.RTT == nil {
		return fmt.Sprintf(" %-10d %-14d %-18.2f %-20.2f %.6f", r.Size, r.Iters, r.Bandwidth(r.PeakRate, gbits), r.Bandwidth(r.Rate, gbits), r.Rate/1e6)
	}
	us := p.latencies(r)
	return fmt.Sprintf(" %-7d %-13d %-14.2f %-12.2f %-18.2f %-14.2f %-15.2f %-22.2f %.2f", r.Size, r.Iters, us[0], us[1], us[2], us[3], us[4], us[5], us[6])
}

// latencies returns the figures of a latency test, in the order of the table's columns.
func (p *perfPrinter) latencies(r perftest.Result) (us [7]float64) {
	t := r.RTT
	for i, d := range []time.Duration{t.Min, t.Max, t.Percentile(50), t.Mean(), t.Deviation(), t.Percentile(99), t.Percentile(99.9)} {
		us[i] = p.oneWay(d)
	}
	return us
}

// oneWay halves the round trip of a ping-pong, as perftest does.
func (p *perfPrinter) oneWay(d time.Duration) float64 {
	if p.cfg.Test == perftest.SendLat || p.cfg.Test == perftest.WriteLat {
		return micros(d) / 2
	}
	return micros(d)
}

func (p *perfPrinter) samples(all []time.Duration) {
	if !p.unsorted {
		slices.Sort(all)
	}
	fmt.Fprintln(p.out, "#, usec")
	for i, d := range all {
		fmt.Fprintf(p.out, "%d, %g\n", i+1, p.oneWay(d))
	}
	if p.hasTable() {
		fmt.Fprintln(p.out, perfRule)
		p.heading()
	}
}

func micros(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }

func (p *perfPrinter) progress(at perftest.Progress) {
	p.mu.Lock()
	defer p.mu.Unlock()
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

// end returns an error if the report file could not be written, or the figures fall short of -w or -y.
func (p *perfPrinter) end(passed bool) error {
	if p.setStatus(""); p.hasTable() {
		fmt.Fprintln(p.out, perfRule)
		if passed && p.cfg.Verify {
			fmt.Fprintln(p.out, " Data verified")
		}
	}
	switch {
	case p.results == 0:
	case p.bestBandwidth < p.leastBandwidth:
		return fmt.Errorf("the bandwidth, %.2f, is below -w %v", p.bestBandwidth, p.leastBandwidth)
	case p.bestRate < p.leastRate:
		return fmt.Errorf("the message rate, %f, is below -y %v", p.bestRate, p.leastRate)
	}
	return p.err
}
