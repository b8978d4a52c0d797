package main

import (
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/goroce/roce/cmd/internal/perftest"
)

// perfPair runs both ends, which share options, and gives the client more.
func perfPair(t *testing.T, options, more string) (client, server outcome) {
	s := serve(t, strings.Fields("perf "+options+" --bind 127.0.0.1:0 -p 0")...)
	return roce(t, strings.Fields("perf "+options+" 127.0.0.1 -p "+s.lastWord()+" "+more)...), s.wait()
}

func TestPerfTable(t *testing.T) {
	for options, want := range map[string][]string{
		"write_bw -n 9":                                                         {"RDMA_Write BW Test", "BW average[MB/sec]", "\n 65536      9 "},
		"ib_read_bw -n 9 -s 3K -q 2 -b -o 4":                                    {"Bidirectional", "Outstand reads  : 4", "\n 3072       18 "},
		"atomic_bw -n 9 -A CMP_AND_SWAP --verify":                               {"CMP_AND_SWAP", "Data verified"},
		"send_lat -n 9 -c UD -m 512 -s 1M":                                      {"Mtu             : 512[B]", "t_typical[usec]", "\n 512     9 "},
		"send_bw -d mlx5_0 -i 1 -x 3 -F --report_gbits --iters=9 --size=64 -t8": {"BW average[Gb/sec]", "TX depth        : 8", "\n 64         9 "},
	} {
		client, server := perfPair(t, options, "")
		client.succeeds(t, want...)
		server.succeeds(t, want...)
	}
}

func TestPerfJSON(t *testing.T) {
	for options, want := range map[string]string{
		"write_bw -s 1001": "bytes gbit_s iterations mmsg_s",
		"read_lat -s 1001": "bytes gbit_s iterations mmsg_s rtt_p50_us rtt_p999_us rtt_p99_us",
	} {
		client, _ := perfPair(t, options, "-D 0.02 --json")
		client.succeeds(t)
		var got map[string]float64
		if err := json.Unmarshal([]byte(client.stdout), &got); err != nil {
			t.Fatalf("%v in %q", err, client.stdout)
		}
		if strings.Join(slices.Sorted(maps.Keys(got)), " ") != want || got["bytes"] != 1001 || got["iterations"] < 1 ||
			math.Abs(got["gbit_s"]/got["mmsg_s"]-8.008) > 1e-6 || got["rtt_p50_us"] > got["rtt_p999_us"] {
			t.Errorf("%s printed %v", options, got)
		}
	}
}

func TestPerfHalvesOnlyPingPongs(t *testing.T) {
	r := perftest.Result{Size: 2, Iters: 1, RTT: &perftest.Latencies{Min: 30 * time.Microsecond, Max: 30 * time.Microsecond}}
	for test, want := range map[perftest.Test]float64{perftest.SendLat: 15, perftest.WriteLat: 15, perftest.ReadLat: 30, perftest.AtomicLat: 30} {
		var table, object strings.Builder
		(&perfPrinter{out: &table, cfg: perftest.Defaults(test)}).result(r)
		(&perfPrinter{out: &object, perfOutput: perfOutput{json: true}}).result(r)
		if strings.Fields(table.String())[4] != fmt.Sprintf("%.2f", want) || !strings.Contains(object.String(), `"rtt_p50_us":30,`) {
			t.Errorf("%s printed %q and %q", test, table.String(), object.String())
		}
	}
}

func TestPerfProgressIsErased(t *testing.T) {
	var status strings.Builder
	p := perfPrinter{status: &status, perfOutput: perfOutput{json: true}}
	p.progress(perftest.Progress{Size: 1000, Iters: 250000, Elapsed: 2 * time.Second})
	_ = p.end(true)
	const line = " 1000 bytes: 250000 messages in 2.0 s, 1.00 Gb/sec, 0.1250 Mpps"
	if want := "\r" + line + "\r\r" + strings.Repeat(" ", len(line)) + "\r"; status.String() != want {
		t.Errorf("the terminal got %q, want %q", status.String(), want)
	}
}

func TestPerfMismatch(t *testing.T) {
	client, server := perfPair(t, "write_bw", "-s 1M")
	client.fails(t, "-s is 1048576 at the client and 65536 at the server")
	server.fails(t, "-s is 1048576 at the client")
}

func TestPerfBadInput(t *testing.T) {
	for options, cause := range map[string]string{
		"":                                     "name a test: send_bw write_bw",
		"wirte_bw -s 4":                        `no test is called "wirte_bw"`,
		"write_bw -FO":                         "-O is not supported",
		"write_bw --use_cuda=0":                "--use_cuda is not supported",
		"write_bw --rate 1":                    "--rate is ambiguous: it may mean --rate_limit or",
		"write_bw -l 16 -t 8":                  "-l 16 is not from 0 to 8",
		"write_bw -D 2 -f 1":                   "-f 1 is not less than half",
		"write_bw --rate_limit 0":              "not a positive number",
		"write_bw --output latency":            "does not measure",
		"write_bw --payload_file_path main.go": "no 32-bit number",
		"write_lat --run_infinitely":           "only for bandwidth tests",
		"send_bw -g -M 10.0.0.1":               "no multicast group",
		"write_bw -s":                          "needs an argument",
		"write_bw -s 0":                        "-s 0 is not from 1",
		"write_bw -s 4Q":                       "invalid syntax",
		"write_bw -n 0":                        "-n 0",
		"write_bw -D 0":                        "-D 0",
		"write_bw -D NaN":                      "want a number of seconds",
		"write_bw -D 1 -a":                     "-a cannot be combined with -D",
		"write_bw -m 1500":                     "-m 1500 is not 256",
		"write_bw -q 0":                        "-q 0",
		"write_bw -q 9999 -a":                  "too much memory",
		"write_bw -t 0":                        "-t 0",
		"write_bw -c XRC":                      "-c XRC is not supported",
		"write_bw -c UD":                       "write_bw cannot run over -c UD",
		"write_bw -c UC -R":                    "-R with -c UC is not supported",
		"write_bw -c UC --verify":              "--verify needs -c RC",
		"read_lat -c UC":                       "read_lat cannot run over -c UC",
		"read_lat -b":                          "-b is only for bandwidth tests",
		"send_lat -q 2":                        "-q is only for bandwidth tests",
		"send_lat -n 1":                        "needs -n 2 or more",
		"atomic_bw -s 16":                      "always 8 bytes",
		"atomic_bw -A XOR":                     "-A XOR",
		"write_bw a b":                         "at most 1",
		"read_bw -o 129 --bind 127.0.0.1:0":    "-o 129 is above the limit of 128",
		"read_bw -t 99999 --bind 127.0.0.1:0":  "-t 99999 is above the limit",
	} {
		roce(t, strings.Fields("perf "+options)...).fails(t, cause)
	}
}
