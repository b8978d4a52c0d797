//go:build linux && (amd64 || arm64)

package conformance

import (
	"bufio"
	"io"
	"os/exec"
	"os/signal"
	"strings"
	"syscall"
	"testing"
)

func TestParent(t *testing.T) {
	for _, c := range []struct {
		line   string
		status int
		prints string
	}{
		{`roce exec -- sh -c 'exit 42'`, 42, ""},
		{`roce exec printf '<%s>' --loss '' 'a b'`, 0, "<--loss><><a b>"},
		{`echo in | X=y roce exec -- sh -c 'cat; echo $X $ROCE_DEVICE; echo third >&3' 3>&1`, 0, "in\ny rxe0\nthird\n"},
		{`SYSFS_PATH=/elsewhere roce exec -- sh -c 'echo "<$SYSFS_PATH>"'`, 0, "<>"},
		{`ulimit -Sn 200; roce exec -- sh -c 'ulimit -n'`, 0, "200\n"},
		{`roce exec -- sh -c '(sleep 0.1; ls /sys/class/infiniband) & exit 3'`, 3, "rxe0"},
		{`roce exec -- env -i /bin/cat /sys/class/infiniband/rxe0/ports/1/state`, 0, "ACTIVE"},
		{`roce exec -- test -c /dev/infiniband/uverbs0`, 0, ""},
		{`GOMAXPROCS=1 roce exec -- sh -c 'echo "<$(env | grep -c ^ROCE_)>"'`, 0, "<4>"},
		{`[ "$(roce exec -- ls /proc/self/fd)" = "$(ls /proc/self/fd)" ]`, 0, ""},
		{`roce exec -- roce demo`, 0, "All operations passed"}, // a static Go program
		{`roce devinfo`, 0, "exec"},

		{`roce exec -- no-such-program`, 127, "not found"},
		{`roce exec -- /etc/passwd`, 126, "permission denied"},
		{`roce exec`, 125, "name the program"},
		{`roce exec --loss 5 -- true`, 125, "write 5%"},
		{`roce exec --loss 101% -- true`, 125, "0% to 100%"},
		{`roce exec --loss NaN -- true`, 125, "0% to 100%"},
		{`roce exec --delay -1s -- true`, 125, "outside 0 to"},
		{`roce exec --loss '0.5 %' -- true`, 0, "the faults follow --seed"},
		{`roce exec --bind 127.0.0.1:5000 -- true`, 125, "the UDP port is always 4791"},
		{`TMPDIR=/no/such roce exec -- true`, 125, "set TMPDIR"},
		{`ulimit -n 40; roce exec -- true`, 125, "ulimit -n"},
	} {
		want(t, c.line, c.status, c.prints)
	}
}

// start starts a command line, and returns once that has printed a line. Its input stays open and empty.
func start(t *testing.T, line string) (_ *exec.Cmd, first string, rest io.Reader) {
	cmd := shell(t, line)
	_, err := cmd.StdinPipe()
	check(t, err)
	pipe, err := cmd.StdoutPipe()
	check(t, err)
	cmd.Stderr = cmd.Stdout
	check(t, cmd.Start())
	printed := bufio.NewReader(pipe)
	first, err = printed.ReadString('\n')
	check(t, err)
	return cmd, first, printed
}

func TestSignalsPassBothWays(t *testing.T) {
	// Under nohup, or in a script's background, this process ignores these two, and so would its children.
	// Catching them gives the children the default action back.
	_, stop := signal.NotifyContext(t.Context(), syscall.SIGHUP, syscall.SIGINT)
	defer stop()
	for _, sent := range []syscall.Signal{syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM, syscall.SIGUSR1, syscall.SIGKILL} {
		cmd, _, rest := start(t, `ulimit -c 0; TMPDIR=$PWD exec roce exec -- sh -c 'echo ready; read -r never'`)
		check(t, cmd.Process.Signal(sent))
		printed, _ := io.ReadAll(rest) // which ends only when the program has
		_ = cmd.Wait()
		if got := cmd.ProcessState.Sys().(syscall.WaitStatus).Signal(); got != sent || len(printed) > 0 {
			t.Errorf("after %v, roce ended by %v and printed %q", sent, got, printed)
		}
	}
	cmd, _, _ := start(t, `exec roce exec -- sh -c 'trap "exit 7" TERM; echo ready; while :; do sleep 0.01; done'`)
	check(t, cmd.Process.Signal(syscall.SIGTERM))
	if _ = cmd.Wait(); cmd.ProcessState.ExitCode() != 7 {
		t.Errorf("a program that handles its signal ended as %v", cmd.ProcessState)
	}
}

// Editors and pagers restore the terminal on SIGTSTP, and then stop themselves. One that could do so only after
// the job had been continued would stay stopped.
func TestAJobStopsAfterItsHandlers(t *testing.T) {
	const job = `roce exec -- sh -c 'trap "echo tidied; kill -STOP $$" TSTP; kill -TSTP 0; echo went on'`
	want(t, `bash -c 'set -m; "$@"; echo stopped; fg >/dev/null' - `+job+` 2>/dev/null`, 0, "tidied\nstopped\nwent on\n")
}

func TestParallelJobsGetTheirOwnAddresses(t *testing.T) {
	cmd, first, _ := start(t, `exec roce exec -- sh -c 'echo $ROCE_ADDR; exec sleep 100'`)
	defer func() { _ = cmd.Process.Signal(syscall.SIGTERM); _ = cmd.Wait() }()
	want(t, "roce exec --bind "+strings.TrimSpace(first)+" -- true", 125, "is taken")
	second, err := shell(t, `roce exec -- sh -c 'echo $ROCE_ADDR'`).CombinedOutput()
	if strings.Contains(string(second), "taken at every loopback address") {
		t.Skip("this host has one loopback address")
	}
	if err != nil || string(second) == first || !strings.HasPrefix(string(second), "127.") {
		t.Errorf("the jobs have %q and %q: %v", first, second, err)
	}
}
