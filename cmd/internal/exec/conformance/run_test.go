//go:build linux && (amd64 || arm64)

package conformance

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	tool "github.com/goroce/roce/cmd/internal/exec"
)

// timeout only ends a test that hangs.
const timeout = time.Minute

// folder holds what the tests build, where any user can reach it. It is made at the first need.
var folder string

func TestMain(m *testing.M) {
	m.Run()
	if folder != "" {
		_ = os.RemoveAll(folder)
	}
}

var buildCommand = sync.OnceValue(func() (err error) {
	if folder, err = os.MkdirTemp("", "roce-exec-test"); err != nil {
		return err
	}
	if err := os.Chmod(folder, 0o777); err != nil {
		return err
	}
	return build("env", "CGO_ENABLED=0", "go", "build", "-o", folder, "github.com/goroce/roce/cmd/roce")
})

func build(argv ...string) error {
	if out, err := exec.Command(argv[0], argv[1:]...).CombinedOutput(); err != nil {
		return fmt.Errorf("%v: %w\n%s", argv, err, out)
	}
	return nil
}

// needCommand builds roce, or skips t where that could not supervise.
func needCommand(t *testing.T) {
	t.Helper()
	if err := tool.Check(); err != nil {
		t.Skipf("roce exec does not work here: %v", err)
	}
	check(t, buildCommand())
}

// shell prepares a command line, with roce on its path, for a user other than root.
func shell(t *testing.T, line string) *exec.Cmd {
	t.Helper()
	needCommand(t)
	ctx, cancel := context.WithTimeout(t.Context(), timeout)
	t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, "/bin/sh", "-c", line)
	cmd.Dir, cmd.Env, cmd.WaitDelay = folder, []string{"PATH=" + folder + ":/usr/bin:/bin"}, time.Second
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	if os.Geteuid() == 0 {
		const nobody = 65534
		cmd.SysProcAttr.Credential = &syscall.Credential{Uid: nobody, Gid: nobody}
	}
	return cmd
}

// want runs a command line, which must end with a status and print some texts. It returns all that it prints.
func want(t *testing.T, line string, status int, texts ...string) string {
	t.Helper()
	cmd := shell(t, line)
	out, _ := cmd.CombinedOutput()
	if got := cmd.ProcessState.ExitCode(); got != status {
		t.Errorf("%s: status %d, want %d:\n%s", line, got, status, out)
	}
	for _, text := range texts {
		if !strings.Contains(string(out), text) {
			t.Errorf("%s: no %q in:\n%s", line, text, out)
		}
	}
	return string(out)
}

// compile builds a file of testdata under a name.
func compile(t *testing.T, name, source string, flags ...string) {
	t.Helper()
	needCommand(t)
	source = filepath.Join("testdata", source)
	for _, name := range []string{source, "testdata/rig.h"} {
		_, err := os.Stat(name) // so that a cached result does not outlive a change
		check(t, err)
	}
	check(t, build(append([]string{"gcc", "-Wall", "-Wextra", "-Werror", "-pthread", "-o", filepath.Join(folder, name), source}, flags...)...))
}

// compileVerbs is compile for a program that uses rdma-core, and skips t without that.
func compileVerbs(t *testing.T, name, source string, flags ...string) {
	t.Helper()
	if err := build("gcc", "-E", "-include", "rdma/rdma_cma.h", "-x", "c", os.DevNull, "-o", os.DevNull); err != nil {
		t.Skip("needs gcc, libibverbs-dev and librdmacm-dev")
	}
	compile(t, name, source, append([]string{"-libverbs", "-lrdmacm"}, flags...)...)
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
