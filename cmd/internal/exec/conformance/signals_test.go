//go:build linux && (amd64 || arm64)

package conformance

import (
	"fmt"
	"os/exec"
	"runtime"
	"testing"
)

// dash's handler for SIGCHLD lacks SA_RESTART.
const backgroundJobs = `sh -c 'for job in $(seq %d); do
	: & for try in 0 1 2 3 4 5 6 7 8 9 0 1 2 3 4 5 6 7 8 9; do [ -f /etc/passwd ] || exit 1; done
done'`

func TestBackgroundJobsFailNoCall(t *testing.T) {
	want(t, "roce exec -- "+fmt.Sprintf(backgroundJobs, 300), 0)
}

// Tracing keeps debuggers outside the job from attaching, so a program that needs none must have none.
func TestExecEndsTracing(t *testing.T) {
	want(t, `roce exec -- sh -c 'trap : USR1; cat /proc/self/status; :'`, 0, "TracerPid:\t0\n")
}

func TestStockTracersWork(t *testing.T) {
	const traps = `sh -c 'trap "echo caught $((6*7))" USR1; kill -USR1 $$'`
	t.Run("strace", func(t *testing.T) {
		need(t, "strace")
		want(t, "roce exec -- strace -f -e trace=kill "+traps, 0, "--- SIGUSR1", "caught 42")
		if runtime.GOARCH == "amd64" {
			want(t, "roce exec -- strace -f -o /dev/null "+fmt.Sprintf(backgroundJobs, 50), 0)
		}
	})
	t.Run("gdb", func(t *testing.T) {
		need(t, "gdb")
		want(t, "roce exec -- gdb -nx -batch -ex run -ex continue --args "+traps, 0, "received signal SIGUSR1", "caught 42")
	})
	t.Run("LeakSanitizer", func(t *testing.T) {
		need(t, "gcc")
		if exec.Command("gcc", "-fsanitize=leak", "-o", t.TempDir()+"/leak", "testdata/leak.c").Run() != nil {
			t.Skip("needs liblsan")
		}
		compile(t, "leak", "leak.c", "-fsanitize=leak")
		const leaked, report = 23, "detected memory leaks"
		want(t, "roce exec -- leak", leaked, report)
		if shell(t, "unshare -rpf --mount-proc true").Run() != nil {
			t.Skip("the rest needs user namespaces")
		}
		want(t, "roce exec -- unshare -rpf --mount-proc leak", leaked, report)
	})
}
