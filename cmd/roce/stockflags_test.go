package main

import (
	"encoding/json"
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/spf13/pflag"

	"github.com/goroce/roce/cmd/internal/perftest"
)

// A stockTool has every flag in the help of some stock programs, from perftest 4.5 to 6.29 and rdma-core 44 to 65.
type stockTool struct {
	programs []string
	command  string

	// Each key of working is the flags of a run at both ends, and its value what the client prints.
	working          map[string]string
	elsewhere        string // these work too, but have a test of their own
	ignored, refused string
}

func perftestFlags(scratch string) stockTool {
	var programs []string
	for _, test := range perftest.Tests {
		programs = append(programs, "ib_"+string(test))
	}
	return stockTool{
		programs: programs, command: "perf send_bw",
		working: map[string]string{
			"read_bw -a --all -n 1 --iters 1 -o 3 --outs 3":                                 "\n 8388608    1 ",
			"atomic_bw -A CMP_AND_SWAP --atomic_type CMP_AND_SWAP -n 5 --data_validation":   "Data verified",
			"write_bw -b --bidirectional --report-both -n 5 -q 2 --qp 2":                    "Remote results:\n 65536      10 ",
			"send_bw -c UD --connection UD -m 512 --mtu 512 -n 5 --send_with_imm":           "\n 512        5 ",
			"write_bw -D 50ms --duration 0.05s -f 0.01 --margin 0.01 -N --noPeak -s 1k":     " 0.00  ",
			"write_bw -l 4 --post_list 4 -Q 7 --cq-mod 7 -t 8 --tx-depth 8 -n 50 --verify":  "\n 65536      50 ",
			"write_bw -I 64 --inline_size 64 --size 64 -n 9 --perform_warm_up --cqe_poll 1": "\n 64         9 ",
			"send_bw -r 8 --rx-depth 8 --recv_post_list 4 --use-srq -q 2 -n 50 -e --events": "\n 65536      100 ",
			"write_bw --write_with_imm -b -a -n 1 --no_enhanced_reorder --wait_destroy 1ms": "RDMA_Write_imm",
			"write_lat --write_with_imm -n 9 -H --report-histogram --latency_gap 10":        "\n8, ",
			"read_lat -n 9 -U --report-unsorted -u 14 --qp-timeout 14 --retry_count 3":      "\n9, ",
			"write_bw --reversed -n 9 --report_gbits --force-link Ethernet --pkey_index 0":  "[Gb/sec]",
			"read_bw -n 9 -w 0.001 --limit_bw 0.001 -y 1e-9 --limit_msgrate 1e-9":           "\n 65536      9 ",
			"write_bw -n 9 --payload_file_path " + filepath.Join(scratch, "payload"):        "\n 65536      9 ",
		},
		elsewhere: `-h --help -V --version -p --port -R --rdma_cm -z --comm_rdma_cm --com_rdma_cm -T --tos --tclass -L --hop_limit
			--out_json --out_json_file --output --cpu_util --run_infinitely --rate_limit --rate_units --rate_limit_type --burst_size
			-g --mcg -M --MGID --ipv6 --ipv6-addr --bind_source_ip --source_ip`,
		ignored: `-F --CPU-freq -d --ib-dev -x --gid-index -i --ib-port -S --sl -X --vector --odp --use_hugepages --mr_per_qp
			--use_old_post_send --no_lock --disable_dynamic_polling --disable_pcie_relaxed --disable_numa --data_validation_debug`,
		refused: `-C --report-cycles -O --dualport --report-per-port -W --report-counters --aes_block_size --aes_xts --credentials_path
			--data_enc_key_app_path --data_enc_keys_number --encrypt_on_tx --kek_path --sig_before --sig_offload --dlid --inline_recv
			--log_active_dci_streams --log_dci_streams --mmap --mmap-offset --typical_pkt_size --use-null-mr --use_ooo --unsolicited_write
			--tph_mem --cpu_id --ph --congest_type --gpu_touch --use_cuda --cuda_mem_type --use_cuda_bus_id --use_cuda_dmabuf
			--use_cuda_pcie_mapping --use_data_direct --use_musa --use_musa_bus_id --use_musa_dmabuf --use_musa_pcie_mapping --use_rocm
			--use_rocm_dmabuf --use_neuron --use_neuron_dmabuf --use_hl --use_mlu --use_mlu_dmabuf --use_opencl --opencl_platform_id
			--use_ib_dm_dmabuf --pin_cores --numa_node --flow_label --connectionless --dont_xchg_versions`,
	}
}

var pingpongFlags = stockTool{
	programs: []string{"ibv_rc_pingpong", "ibv_uc_pingpong", "ibv_ud_pingpong", "ibv_srq_pingpong"}, command: "pingpong",
	working: map[string]string{
		"-s 10 --size 10 -m 256 --mtu 256 -n 7 --iters 7 -c --chk -e --events -g 0 --gid-idx 0": "140 bytes",
		"-t srq -q 3 --num-qp 3 -n 7": "7 iters", // the stock -t is --ts
	},
	elsewhere: "-p --port",
	ignored:   "-d --ib-dev -i --ib-port -l --sl -r --rx-depth -o --odp -O --iodp -P --prefetch -N --new_send -U --allow-cc-unprotected",
	refused:   "--ts -j --dm",
}

var rpingFlags = stockTool{programs: []string{"rping"}, command: "rping", elsewhere: "-s -c -a -p -C -S -v -V -I -d -P", ignored: "-q"}

func (s stockTool) known() []string {
	known := strings.Fields(s.elsewhere + " " + s.ignored + " " + s.refused)
	for flags := range s.working {
		known = append(known, strings.Fields(flags)...)
	}
	return known
}

func (s stockTool) lookUp(name string) *pflag.Flag {
	cmd, _, _ := newRootCommand().Find(strings.Fields(s.command)) // which fails only for an unknown command
	if long, ok := strings.CutPrefix(name, "--"); ok {
		return cmd.Flags().Lookup(long)
	}
	return cmd.Flags().ShorthandLookup(name[1:])
}

func TestEveryStockFlag(t *testing.T) {
	scratch := t.TempDir()
	if err := os.WriteFile(filepath.Join(scratch, "payload"), []byte("\ufeff0xaaaaaaaa, 0xbbbbbbbb\r\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	for _, tool := range []stockTool{perftestFlags(scratch), pingpongFlags, rpingFlags} {
		for flags, want := range tool.working {
			var client, server outcome
			if tool.command == "pingpong" {
				s := pingpongServer(t, flags)
				client, server = pingpongClient(t, s.lastWord(), flags), s.wait()
			} else {
				client, server = perfPair(t, flags, "")
			}
			client.succeeds(t, want)
			server.succeeds(t)
		}
		for _, name := range strings.Fields(tool.elsewhere + " " + tool.ignored) {
			if f := tool.lookUp(name); f == nil || strings.HasPrefix(f.Usage, "ignored: ") != slices.Contains(strings.Fields(tool.ignored), name) {
				t.Errorf("roce %s has %s as %+v", tool.command, name, f)
			}
		}
		for name := range strings.FieldsSeq(tool.refused) {
			roce(t, strings.Fields(tool.command+" "+name)...).fails(t, name+" is not supported")
		}
	}
}

var flagInHelp = regexp.MustCompile(`(?m)^\s+(-\w\b)?,? ?(--[\w-]+)?`)

func TestNoStockFlagIsOverlooked(t *testing.T) {
	for _, tool := range []stockTool{perftestFlags(""), pingpongFlags, rpingFlags} {
		for _, program := range tool.programs {
			help, err := exec.CommandContext(t.Context(), program, "-h").CombinedOutput()
			if errors.Is(err, exec.ErrNotFound) {
				t.Skipf("needs %s", program)
			}
			var names []string
			for _, match := range flagInHelp.FindAllStringSubmatch(string(help), -1) {
				names = append(names, strings.Fields(match[1]+" "+match[2])...)
			}
			for _, name := range names {
				if !slices.Contains(tool.known(), name) {
					t.Errorf("%s has %s", program, name)
				}
			}
			if len(names) < 10 {
				t.Errorf("%s has printed %s", program, help)
			}
		}
	}
}

func TestFiguresAlone(t *testing.T) {
	file := filepath.Join(t.TempDir(), "report")
	for units, limit := range map[string]string{"p": "1000", "M": "0.9765625 --burst_size 2", "g": "0.008192 -q 3 -n 17"} {
		// The server's flags leave it a port to print.
		s := serve(t, strings.Fields("perf write_bw --bind 127.0.0.1:0 -p 0 --rate_limit "+limit)...)
		client := roce(t, strings.Fields("perf write_bw 127.0.0.1 -p "+s.lastWord()+" -s 1024 -n 50 --output=message_rate --out_json --out_json_f "+file+
			" --rate_limit_type SW --rate_units "+units+" --rate_limit "+limit)...)
		client.succeeds(t)
		var report struct{ Results map[string]float64 }
		text, _ := os.ReadFile(file) // the next line tells
		rate, err := strconv.ParseFloat(strings.TrimSpace(client.stdout), 64)
		if errors.Join(err, json.Unmarshal(text, &report)) != nil || rate <= 0 || rate > 0.00105 || report.Results["MsgSize"] != 1024 {
			t.Errorf("at 1,000 messages a second in %s, it has printed %q and written %s", units, client.stdout, text)
		}
	}
	client, _ := perfPair(t, "write_bw -n 5", "-w 1e9")
	client.fails(t, "is below -w")
	roce(t, "perf", "write_bw", "-V").succeeds(t, "roce version")
}

func TestARunUntilStopped(t *testing.T) {
	for _, test := range []string{"write_bw", "read_bw -b", "send_bw", "write_bw --write_with_imm"} {
		options := "perf " + test + " --run_inf -D 10ms -s 64 "
		s := serve(t, strings.Fields(options+"--bind 127.0.0.1:0 -p 0")...)
		c := serve(t, strings.Fields(options+"--json 127.0.0.1 -p "+s.lastWord())...)
		if strings.HasSuffix(test, "-b") {
			<-s.reported // it measures its own requests, which may begin later than the client's
		}
		c.interrupt()
		c.wait().succeeds(t, `"bytes":64`)
		s.wait().succeeds(t, "\n 64 ")
	}
}

func TestStoppingAReversedRun(t *testing.T) {
	for _, test := range []string{"write_bw", "send_bw"} {
		options := "perf " + test + " --reversed --run_inf -D 10ms -s 64 "
		s := serve(t, strings.Fields(options+"--bind 127.0.0.1:0 -p 0")...)
		c := serve(t, strings.Fields(options+"127.0.0.1 -p "+s.lastWord())...)
		c.interrupt()
		c.wait().succeeds(t)
		s.wait().succeeds(t)
	}
}

func TestUnknownTopics(t *testing.T) {
	for _, command := range []string{"help", "completion"} {
		roce(t, command).succeeds(t, "Usage:")
		roce(t, command, "foo").fails(t, `unknown command "foo"`)
	}
}

func TestAPersistentRping(t *testing.T) {
	s, client := rpingServer(t, "-a 127.0.0.1+0 -P")
	endless := serve(t, strings.Fields(client+"-v")...)
	for range 2 {
		if o := roce(t, strings.Fields(client+"-C 2 -q -d -I 127.0.0.1")...); o.status != 0 || !strings.Contains(o.stderr, "device open") {
			t.Errorf("got %+v", o)
		}
	}
	endless.interrupt()
	endless.wait().succeeds(t)
	s.interrupt()
	s.wait().succeeds(t, "2 pings")
}

type fullDisk struct{}

func (fullDisk) Write([]byte) (int, error) { return 0, errors.New("no space left") }

func TestLostOutputIsAFailure(t *testing.T) {
	for _, command := range []string{"demo", "devinfo", "--version", "--help", "completion bash", "pingpong --bind 127.0.0.1:0 -p 0"} {
		var stderr strings.Builder
		status := run(t.Context(), strings.Fields(command), io.MultiReader(), fullDisk{}, &stderr)
		if status != exitFailure || !strings.Contains(stderr.String(), "cannot print: no space left") {
			t.Errorf("%s: status %d, and %q", command, status, stderr.String())
		}
	}
}
