//go:build linux && (amd64 || arm64)

package conformance

import (
	"os"
	"regexp"
	"strings"
	"testing"
)

func runScenarios(t *testing.T, program string) {
	for name := range strings.FieldsSeq(`threads duplicate high_descriptor signals shared_handler undumpable_signals
		blocked_calls ignored_signals whole_transfers job_control debuggers interrupted_wait killed replaced bad_addresses late_receive
		unread_events undumpable untidy_exit early_post inline_data stray_descriptor current_psns on_demand
		unknown_handle foreign_window ports two_listeners`) {
		t.Run(name, func(t *testing.T) { want(t, "ulimit -n 1024; roce exec -- "+program+" "+name, 0) })
	}
	t.Run("unmapped", func(t *testing.T) {
		want(t, "roce exec --log -- "+program+" unmapped", 0, "has unmapped or freed memory in the 8 bytes at")
	})
	t.Run("mistakes", func(t *testing.T) {
		want(t, "roce exec --log -- "+program+" mistakes", 0, "RC needs MIN_RNR_TIMER in attr_mask", "sends need RTS", "a work request has failed")
	})
}

func TestScenarios(t *testing.T) {
	compileVerbs(t, "scenarios", "scenarios.c")
	runScenarios(t, "scenarios")
	t.Run("tight limits", func(t *testing.T) {
		want(t, "ulimit -n 64; ulimit -f 200; roce exec -- env -i ./scenarios just_copy", 0)
		want(t, "ulimit -f 1; roce exec --log -- scenarios just_copy", 1, "ulimit -f")
	})
	t.Run("many channels", func(t *testing.T) {
		const limit = "ulimit -Sn 10100 && ulimit -Hn 16000"
		if shell(t, limit).Run() != nil {
			t.Skip("needs a higher limit on open files")
		}
		want(t, limit+"; roce exec --log -- scenarios many_channels", 0)
		want(t, "ulimit -n 2000; roce exec --log -- scenarios many_channels", 1, "raise ulimit -Hn")
	})
	t.Run("faults", func(t *testing.T) {
		const copied = "--no-extensions --pcap copy.pcapng -- scenarios just_copy && roce decode copy.pcapng"
		// The WRITE has 256 packets. The READ's do not count, since on a busy machine one probe repeats them all.
		resentWrite := regexp.MustCompile(`RC_WRITE_.*\[resent\]`)
		if printed := want(t, "roce exec "+copied, 0, "RC_WRITE_LAST"); len(resentWrite.FindAllString(printed, -1)) > 250 {
			t.Errorf("packets to the device itself are recorded twice:\n%s", printed)
		}
		if printed := want(t, "roce exec --loss 3% --reorder 2% --duplicate 2% --delay 1ms --seed 7 "+copied, 0); !strings.Contains(printed, " NAK") {
			t.Errorf("no NAK despite the faults:\n%s", printed)
		}
		want(t, "roce exec --log --loss 100% -- scenarios just_copy", 1, "RETRY_EXC_ERR")
	})
}

// anotherRdmaCore returns the compiler's flags for a newer rdma-core than the system's, or skips t.
func anotherRdmaCore(t *testing.T) []string {
	prefix := os.Getenv("ROCE_RDMA_CORE")
	if prefix == "" {
		t.Skip("set ROCE_RDMA_CORE to the prefix of rdma-core 60 or later")
	}
	return []string{"-I" + prefix + "/include", "-L" + prefix + "/lib", "-Wl,-rpath," + prefix + "/lib"}
}

func TestScenariosWithAnotherRdmaCore(t *testing.T) {
	compileVerbs(t, "newer", "scenarios.c", append(anotherRdmaCore(t), "-DWITH_FLUSH")...)
	runScenarios(t, "newer")
	want(t, "roce exec --log -- newer flush", 0)
}
