package main

import (
	"encoding/json"
	"runtime"
	"strings"
	"testing"

	"github.com/goroce/roce/transport"
)

func TestDevinfo(t *testing.T) {
	roce(t, "devinfo", "--bind", "127.0.0.1:0").succeeds(t, "PORT_ACTIVE", "::ffff:127.0.0.1", "65536 QPs", "GSO")

	o := roce(t, "devinfo", "--json", "--bind", "127.0.0.1:0", "--socket-buffer", "65536")
	o.succeeds(t, `"gid": "::ffff:127.0.0.1"`, `"receive": 65536`, `"qps": 65536`, `"advice": [`)
	if !json.Valid([]byte(o.stdout)) {
		t.Errorf("not JSON:\n%s", o.stdout)
	}
}

func TestAdvice(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("the advice is Linux's")
	}
	if got := advise(transport.Info{ReceiveBuffer: 4 << 20, SendBuffer: 4 << 20, GSO: true, GRO: true}, 0); len(got) != 0 {
		t.Errorf("with nothing short: %q", got)
	}
	got := advise(transport.Info{ReceiveBuffer: 212992, SendBuffer: 8 << 20}, 8<<20)
	if len(got) != 2 || !strings.Contains(got[0], "net.core.rmem_max=8388608") || !strings.Contains(got[1], "GSO") {
		t.Errorf("got %q", got)
	}
}
