package exec

import (
	"flag"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/goroce/roce/conformance/rxe/lab"
)

// Debian compresses the longer files of the suite, so it runs from a copy.
func TestPythonSuite(t *testing.T) {
	l := lab.Shared(t)
	dir := filepath.Join(l.Dir, "tests")
	check(t, os.CopyFS(dir, os.DirFS("/usr/share/doc/rdma-core/tests")))
	l.Host.Run(t, "gunzip", "-r", dir)
	printed := l.Nobody.Run(t, l.Build(t, roceCommand), "exec", "--",
		"/usr/bin/python3", filepath.Join(dir, "run_tests.py"), "--dev", "rxe0", "--gid", "1", "-v")
	for tests, least := range map[string]int{`(.* \.\.\. )?`: 104, `test_rdmacm_.* \.\.\. `: 10} {
		if n := len(regexp.MustCompile(`(?m)^`+tests+`ok$`).FindAllString(printed, -1)); n < least {
			t.Errorf("%d tests like %s pass, want %d:\n%s", n, tests, least, printed)
		}
	}
}

func TestOpenMPI(t *testing.T) {
	l := lab.Shared(t)
	job := l.BuildC(t, "testdata/mpi.c", strings.Fields(l.Host.Run(t, "pkg-config", "--cflags", "--libs", "ompi-c"))...)
	const mpirun = "env HOME=/tmp UCX_TLS=rc_verbs,ud_verbs,self mpirun -np 3 --oversubscribe --bind-to none " +
		"--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any --mca btl self --mca osc ^ucx -wdir / "
	roce := l.Build(t, roceCommand) + " exec --require-traffic "
	for name, line := range map[string]string{
		"on one host":          roce + mpirun + job,
		"with a host per rank": roce + mpirun + roce + job,
		"checked":              roce + strings.Join(checked, " ") + " " + mpirun + job,
	} {
		if printed := l.Nobody.Run(t, strings.Fields(line)...); strings.Count(printed, "has the right data") != 3 {
			t.Errorf("%s, not all 3 ranks have the right data:\n%s", name, printed)
		}
	}
}

// UCX frees the buffers of its UD receives before it destroys their queue pair.
var checked = []string{"--check", "--check-ignore", "receive-gone"}

func TestCorrectToolsDrawNoReport(t *testing.T) {
	for _, tl := range otherTools() {
		server, client := loopback(1), loopback(2)
		if server.flags = checked[:1]; strings.Contains(tl.server, "ucx") {
			server.flags = checked
		}
		client.flags = server.flags
		t.Run(tl.server, func(t *testing.T) { check(t, tl.run(t, server, client)) })
	}
}

// This checks what cmd/internal/exec/conformance expects of roce exec in those scenarios.
func TestScenariosOnRxe(t *testing.T) {
	l := lab.Shared(t)
	scenarios := l.BuildC(t, "../../../cmd/internal/exec/conformance/testdata/scenarios.c", "-libverbs", "-lrdmacm")
	l.Guest.Run(t, scenarios, "unknown_handle")
	l.Guest.Run(t, scenarios, "ports")
	devices := l.BuildC(t, "../../../cmd/internal/exec/conformance/testdata/devices.c", "-libverbs", "-lrdmacm")
	l.Guest.Run(t, devices, "paths")
	l.Guest.Run(t, devices, "netlink")
}

func TestToolsPrintWhatTheyDoOnRxe(t *testing.T) {
	l := lab.Shared(t)
	const files = `cd /sys/class/infiniband/rxe0 && find . -path ./power -prune -o -path ./device -prune -o -name 'cm_*' -prune -o ` +
		`! -name '[0-9]*[0-9]' -printf '%p %y\n' | sort`
	for line, particular := range map[string]string{
		"/usr/sbin/ibstat": `(GUID|Rate): .*`, "/usr/sbin/ibstatus": `(gid|rate):.*`, "rdma link": `(netdev) \w+`, "rdma dev": `(guid) \S+`,
		"rdma resource": ` \d+`, "rdma statistic": ` \d+`, "rdma system": `^$`, files: `^$`,
	} {
		ours, theirs := l.Nobody.Run(t, l.Build(t, roceCommand), "exec", "--", "sh", "-c", line), l.Guest.Run(t, "sh", "-c", line)
		if own := regexp.MustCompile(particular); own.ReplaceAllString(ours, "$1") != own.ReplaceAllString(theirs, "$1") {
			t.Errorf("%s under roce exec:\n%s\non rxe:\n%s", line, ours, theirs)
		}
	}
}

var modelSeeds = flag.Int("model.seeds", 20, "how many seeds TestModelOnRxe plays")

// This checks the model by which cmd/internal/exec/conformance judges roce exec.
func TestModelOnRxe(t *testing.T) {
	l := lab.Shared(t)
	model := l.BuildC(t, "../../../cmd/internal/exec/conformance/testdata/model.c", "-libverbs")
	const batch = 50 // as many as surely end within the lab's time-out
	for first := 1; first <= *modelSeeds; first += batch {
		l.Guest.Run(t, model, strconv.Itoa(first), strconv.Itoa(min(batch, *modelSeeds+1-first)), "rxe")
	}
}
