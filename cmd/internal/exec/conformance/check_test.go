//go:build linux && (amd64 || arm64)

package conformance

import (
	"flag"
	"regexp"
	"strings"
	"testing"
)

var checkRuns = flag.Int("check.runs", 2, "how often TestEachMistakeIsReported runs each program")

func TestEachMistakeIsReported(t *testing.T) {
	compileVerbs(t, "mistakes", "mistakes.c")
	const qp, buffer = `rxe0 qp 0x\w+`, `the 64 bytes at 0x\w+`
	const send, receive = qp + ", wr_id 0x77: ", qp + ", wr_id 0x88: "
	const changed = "error: buffer-changed: P, ibv_post_send, " + send + buffer + " have changed"
	for name, report := range map[string]string{
		"reused_buffer": changed, "reused_unsignalled": changed, "changed_under_read": changed,

		"deregistered_send":    "error: buffer-gone: P, ibv_post_send, " + send + ".*deregistered",
		"deregistered_receive": "error: receive-gone: P, ibv_dereg_mr, " + receive + ".*" + buffer + ".*deregistered",
		"unmapped_receive":     "error: receive-gone: P, exit, " + receive + ".*has unmapped",
		"unmapped_then_filled": "error: unmapped-memory: P, ibv_post_recv, " + receive + ".*" + buffer,
		"unmapped_source":      "error: unmapped-memory: P, ibv_post_send, " + send + ".*" + buffer,
		"unmapped_target":      "error: unmapped-memory: P, a request of the peer, " + qp + ": .*" + buffer,
		"unmapped_unreliable":  "error: unmapped-memory: P, a request of the peer, rxe0: .*" + buffer,
		"never_signalled":      "error: send-overrun: P, ibv_post_send, " + send + ".*the last 3 requests",
		"never_polled":         "error: send-overrun: P, ibv_post_send, " + send + ".*the last 3 requests",
		"destroyed_address":    "error: buffer-gone: P, ibv_post_send, " + send + ".*address handle is destroyed",
		"small_cq":             "error: cq-overrun: P, ibv_post_recv, " + receive + ".*made for 2",
		"busy_cq":              "error: busy: P, ibv_destroy_cq, rxe0: 4 queues",
		"leak":                 "error: leak: P, ibv_close_device, rxe0: .* 1 MR, 1 PD",
		"much_memory":          "warning: memlock: P, ibv_reg_mr, rxe0: 1048576 bytes .* is 786432",
	} {
		t.Run(name, func(t *testing.T) {
			line, status := "ulimit -l 768; roce exec --check -- mistakes "+name, 123
			if strings.HasPrefix(report, "warning") {
				status = 0
			}
			once := regexp.MustCompile("^roce exec: check: " + strings.Replace(report, " P,", ` process \d+ "mistakes",`, 1) + ".*\n(roce exec: --check has found errors: 1\n)?$")
			for range *checkRuns {
				if printed := want(t, line+" faulty", status); !once.MatchString(printed) {
					t.Errorf("the faulty program draws:\n%s", printed)
				}
				if printed := want(t, line+" mended", 0); printed != "" {
					t.Errorf("the mended program draws:\n%s", printed)
				}
			}
		})
	}
	t.Run("ignored", func(t *testing.T) {
		want(t, "roce exec --check --check-ignore 'busy, leak' -- mistakes leak faulty", 0)
		want(t, "roce exec --check --check-ignore busy -- mistakes leak faulty", 123)
		want(t, "roce exec --check --check-ignore leaks -- true", 125, "kinds among")
	})
	t.Run("in another host", func(t *testing.T) {
		needAddresses(t)
		want(t, "roce exec --check -- sh -c 'roce exec -- mistakes leak faulty; exit 9'", 9, "ibv_close_device, rxe1")
	})
}
