package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/spf13/pflag"

	"github.com/goroce/roce/cmd/internal/perftest"
)

// This file has the flags that choose what is reported, and perftest's report file.

type perfOutput struct {
	json                bool
	only                string // the one figure to print, or ""
	noPeak, both, cpu   bool
	histogram, unsorted bool
	toFile              bool
	file                string

	leastBandwidth, leastRate float64
}

func (o *perfOutput) register(flags *pflag.FlagSet) {
	flags.BoolVar(&o.json, "json", false, "print one JSON object for each size")
	flags.StringVar(&o.only, "output", "", "print only one `FIGURE`: bandwidth, message_rate or latency")
	flags.BoolVarP(&o.noPeak, "noPeak", "N", false, "report the peak as 0")
	flags.BoolVar(&o.both, "report-both", false, "with -b, also report each direction")
	flags.BoolVar(&o.cpu, "cpu_util", false, "report how busy the host's processors were (Linux)")
	flags.BoolVarP(&o.histogram, "report-histogram", "H", false, "print every round's time, sorted")
	flags.BoolVarP(&o.unsorted, "report-unsorted", "U", false, "print every round's time, in order")
	flags.BoolVar(&o.toFile, "out_json", false, "write the last result to a file, as perftest does")
	flags.StringVar(&o.file, "out_json_file", "perftest_out.json", "the name of that `FILE`")
	flags.Float64VarP(&o.leastBandwidth, "limit_bw", "w", 0, "fail unless some size reaches this `BANDWIDTH`, in the table's unit")
	flags.Float64VarP(&o.leastRate, "limit_msgrate", "y", 0, "fail unless some size reaches this `RATE`, in millions a second")
}

func (o *perfOutput) check(test perftest.Test) error {
	switch {
	case o.only != "" && o.only != "bandwidth" && o.only != "message_rate" && o.only != "latency":
		return fmt.Errorf("--output %s is not bandwidth, message_rate or latency", o.only)
	case o.only != "" && test.Latency() != (o.only == "latency"):
		return fmt.Errorf("%s does not measure --output %s", test, o.only)
	case o.json && (o.only != "" || o.histogram || o.unsorted):
		return errors.New("--json cannot be combined with --output, -H or -U")
	case test.Latency() && o.leastBandwidth+o.leastRate != 0:
		return errors.New("-w and -y are only for bandwidth tests")
	case o.cpu:
		_, err := readCPUTimes()
		return err
	}
	return nil
}

// hasTable reports whether standard output gets perftest's table with its headings, rather than figures
// alone.
func (o *perfOutput) hasTable() bool { return !o.json && o.only == "" }

// cpuTimes are the ticks of all of the host's processors.
type cpuTimes struct{ idle, all float64 }

func readCPUTimes() (cpuTimes, error) {
	text, err := os.ReadFile("/proc/stat")
	if err != nil {
		return cpuTimes{}, fmt.Errorf("--cpu_util: %w", err)
	}
	var user, nice, system, idle float64
	if _, err := fmt.Sscanf(string(text), "cpu %f %f %f %f", &user, &nice, &system, &idle); err != nil {
		return cpuTimes{}, fmt.Errorf("--cpu_util: /proc/stat: %w", err)
	}
	return cpuTimes{idle, user + nice + system + idle}, nil
}

// percentSince returns how busy the processors have been.
func (t cpuTimes) percentSince(earlier cpuTimes) float64 {
	all := t.all - earlier.all
	return 100 * (all - (t.idle - earlier.idle)) / max(all, 1)
}

// writeReport writes a result to the file of --out_json, under perftest's field names. It leaves out the
// fields that describe a NIC.
func (p *perfPrinter) writeReport(r perftest.Result, cpuPercent float64) error {
	c, exchange := p.cfg, "Ethernet"
	if c.CM || c.CMRecords {
		exchange = "rdma_cm"
	}
	text := func(s string) json.RawMessage { return json.RawMessage(strconv.Quote(s)) } // all are our own ASCII
	whole := func(n int) json.RawMessage { return json.RawMessage(strconv.Itoa(n)) }
	info := map[string]json.RawMessage{
		"test": text(strings.ReplaceAll(perfTitle(c), " ", "_")), "Number_of_qps": whole(c.QueuePairs), "Transport_type": text("IB"),
		"Connection_type": text(c.Type.String()), "Using_SRQ": text(onOff[c.SRQ]), "TX_depth": whole(c.Depth), "Mtu": whole(c.MTU),
		"Link_type": text("Ethernet"), "Max_inline_data": whole(c.Inline), "Outstand_reads": whole(c.Outstanding),
		"rdma_cm_QPs": text(onOff[c.CM]), "Data_ex_method": text(exchange),
	}
	results := map[string]float64{"MsgSize": float64(r.Size), "n_iterations": float64(r.Iters)}
	if r.RTT != nil {
		for i, figure := range p.latencies(r) {
			results[[]string{"t_min", "t_max", "t_typical", "t_avg", "t_stdev", "percentile_99", "percentile_99.9"}[i]] = figure
		}
		results["tps_average"] = r.Rate
	} else {
		results["BW_peak"], results["BW_average"], results["MsgRate"] = r.Bandwidth(r.PeakRate, c.Gbits), r.Bandwidth(r.Rate, c.Gbits), r.Rate/1e6
	}
	if p.only != "" {
		results[map[string]string{"bandwidth": "bw_avg", "message_rate": "msgRate_avg", "latency": "avg_lat"}[p.only]] = p.onlyFigure(r)
	}
	if p.cpu {
		results["CPU_util"] = cpuPercent
	}
	report, err := json.MarshalIndent(perfReport{info, results}, "", "  ")
	if err != nil {
		return err
	}
	return os.WriteFile(p.file, append(report, '\n'), 0o666)
}

// A perfReport is the file of --out_json.
type perfReport struct {
	Info    map[string]json.RawMessage `json:"test_info"`
	Results map[string]float64         `json:"results"`
}
