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
	printed := l.Nobody.Run(t, append([]string{l.Build(t, roceCommand), "exec", "--"}, strings.Fields(mpirun+job)...)...)
	if n := strings.Count(printed, "has the right data"); n != 3 {
		t.Errorf("%d of 3 ranks have the right data:\n%s", n, printed)
	}
}

// This checks what cmd/internal/exec/conformance expects of roce exec in those scenarios.
func TestScenariosOnRxe(t *testing.T) {
	l := lab.Shared(t)
	scenarios := l.BuildC(t, "../../../cmd/internal/exec/conformance/testdata/scenarios.c", "-libverbs", "-lrdmacm")
	l.Guest.Run(t, scenarios, "unknown_handle")
	l.Guest.Run(t, scenarios, "ports")
}

func TestIbstatPrintsWhatItDoesOnRxe(t *testing.T) {
	l := lab.Shared(t)
	particular := regexp.MustCompile(`(GUID|Rate): .*`)
	ours, theirs := l.Nobody.Run(t, l.Build(t, roceCommand), "exec", "--", "/usr/sbin/ibstat"), l.Guest.Run(t, "/usr/sbin/ibstat")
	if particular.ReplaceAllString(ours, "$1") != particular.ReplaceAllString(theirs, "$1") {
		t.Errorf("under roce exec:\n%s\non rxe:\n%s", ours, theirs)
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
