package nvme

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/goroce/roce/conformance/rxe/lab"
)

const (
	nqn      = "nqn.2026-12.test:disk"
	port     = 4420
	diskSize = 128 << 20
)

// buildTarget builds the example, which is in a module of its own.
func buildTarget(t testing.TB, l *lab.Lab) string {
	t.Helper()
	t.Chdir("../../../examples")
	return l.Build(t, "./nvmeof")
}

// newImage returns an empty backing file that belongs to nobody.
func newImage(t testing.TB, l *lab.Lab) string {
	t.Helper()
	image := filepath.Join(l.Dir, "disk.img")
	l.Host.Run(t, "truncate", "-s", fmt.Sprint(diskSize), image)
	l.Host.Run(t, "chown", "nobody", image)
	t.Cleanup(func() { os.Remove(image) })
	return image
}

func startTarget(t testing.TB, on *lab.Node, program string, addr netip.Addr, image string) *lab.Process {
	t.Helper()
	p := on.Start(t, program, "--listen", netip.AddrPortFrom(addr, port).String(), "--nqn", nqn, image)
	p.WaitOutput("serving")
	return p
}

func shell(t testing.TB, on *lab.Node, script string) string {
	t.Helper()
	return on.Run(t, "bash", "-euo", "pipefail", "-c", script)
}

// attach connects the guest to a target, and returns the block device.
func attach(t testing.TB, l *lab.Lab, addr netip.Addr) string {
	t.Helper()
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("the guest's kernel log:\n%s", shell(t, l.Guest, "dmesg | grep -v requeuing | tail -n 60"))
		}
	})
	// Emulated guests stall for longer than the default keep-alive of 5 s allows.
	return strings.TrimSpace(shell(t, l.Guest, fmt.Sprintf(`
		modprobe nvme-rdma
		dmesg --clear
		echo transport=rdma,traddr=%v,trsvcid=%d,nqn=%s,reconnect_delay=1,keep_alive_tmo=15 >/dev/nvme-fabrics
		until [[ -b $(echo /dev/nvme*n1) ]]; do sleep 0.1; done
		echo /dev/nvme*n1`, addr, port, nqn)))
}

// detach disconnects the guest, and returns what its kernel said since attach.
func detach(t testing.TB, l *lab.Lab) string {
	t.Helper()
	return shell(t, l.Guest, `echo 1 >"$(echo /sys/class/nvme/nvme*)/delete_controller"; dmesg`)
}

// shortenTimeout gives the commands of later attachments 10 s instead of 30.
func shortenTimeout(t testing.TB, l *lab.Lab) {
	t.Helper()
	shell(t, l.Guest, "echo 10 >/sys/module/nvme_core/parameters/io_timeout")
}
