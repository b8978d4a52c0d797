package lab

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"
)

// insideVar tells the second run of a test binary the folder of its lab.
const insideVar = "ROCE_RXE_INSIDE"

var shared *Lab

func wanted() bool {
	on, _ := strconv.ParseBool(os.Getenv("ROCE_RXE"))
	return on
}

func skipUnlessWanted(t testing.TB) {
	t.Helper()
	if !wanted() {
		t.Skip("needs the rxe lab: run as root with ROCE_RXE=1 (see docs/internals/conformance.md)")
	}
}

// Main is the body of a TestMain. If the lab is asked for, it boots one and
// runs the test binary again inside its namespace. It does not return.
func Main(m *testing.M, opts Options) {
	if dir := os.Getenv(insideVar); dir != "" {
		shared = attach(filepath.Base(dir), dir, opts)
	}
	if shared != nil || !wanted() {
		os.Exit(m.Run())
	}
	if err := runInside(opts); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(0)
}

func runInside(opts Options) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	// Download the modules now, because Lab.Build will run inside the namespace, which cannot reach them.
	if out, err := exec.Command("go", "mod", "download").CombinedOutput(); err != nil {
		return fmt.Errorf("lab: go mod download: %w\n%s", err, out)
	}
	l, err := Start(opts)
	if err != nil {
		return err
	}
	cmd := l.Host.Command(context.Background(), append([]string{self}, os.Args[1:]...)...)
	cmd.Env = append(cmd.Env, insideVar+"="+l.Dir)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	return errors.Join(cmd.Run(), l.Stop())
}

// Shared returns the lab that [Main] booted, or skips t if none is asked for.
func Shared(t testing.TB) *Lab {
	t.Helper()
	skipUnlessWanted(t)
	if shared == nil {
		t.Fatal("lab.Shared needs a TestMain that calls lab.Main")
	}
	return shared
}

// New boots a lab that lasts as long as t, or skips t if none is asked for.
func New(t testing.TB, opts Options) *Lab {
	t.Helper()
	skipUnlessWanted(t)
	l, err := Start(opts)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := l.Stop(); err != nil {
			t.Error(err)
		}
	})
	return l
}

// Eventually polls reached until it returns true, and fails t after [Timeout].
func Eventually(t testing.TB, what string, reached func() bool) {
	t.Helper()
	for deadline := time.Now().Add(Timeout); !reached(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("still waiting for %s", what)
		}
	}
}

// Build builds a Go command without cgo, once per lab, and returns a path at
// which every node can run it.
func (l *Lab) Build(t testing.TB, pkg string) string {
	t.Helper()
	return l.build(t, pkg, func(out string) []string {
		return []string{"env", "CGO_ENABLED=0", "go", "build", "-o", out, pkg}
	})
}

// BuildC is like [Lab.Build] for a C file. The flags, such as "-libverbs", follow the file on gcc's command
// line.
func (l *Lab) BuildC(t testing.TB, file string, flags ...string) string {
	t.Helper()
	return l.build(t, file, func(out string) []string {
		return append([]string{"gcc", "-O2", "-Wall", "-Wextra", "-Werror", "-o", out, file}, flags...)
	})
}

func (l *Lab) build(t testing.TB, source string, command func(out string) []string) string {
	t.Helper()
	l.mu.Lock()
	defer l.mu.Unlock()
	if out, ok := l.built[source]; ok {
		return out
	}
	dir := filepath.Join(l.Dir, "bin", strconv.Itoa(len(l.built)))
	if err := os.MkdirAll(dir, 0o755); err != nil {
		t.Fatal(err)
	}
	out := filepath.Join(dir, strings.TrimSuffix(filepath.Base(source), ".c"))
	argv := command(out)
	if log, err := exec.Command(argv[0], argv[1:]...).CombinedOutput(); err != nil {
		t.Fatalf("building %s: %v\n%s", source, err, log)
	}
	l.built[source] = out
	return out
}

// lossRules drops packets in the bridge's hooks, where the sender gets no error, as on a wire. Lose makes br0
// split batched (GSO) sends, so that the hooks see each packet alone.
const lossRules = `table bridge loss {
	chain from_guests { type filter hook prerouting priority 0; %[1]s; }
	chain to_guests { type filter hook output priority 0; %[1]s; }
}`

var counter = regexp.MustCompile(`counter packets (\d+)`)

// Lose drops a random percent of the packets to UDP port 4791, each way, until
// t ends. The function it returns counts the drops so far.
func (l *Lab) Lose(t testing.TB, percent int) (dropped func() (fromGuests, toGuests int)) {
	t.Helper()
	rule := fmt.Sprintf("udp dport 4791 numgen random mod 1000 < %d counter drop", 10*percent)
	l.Host.Run(t, "nft", fmt.Sprintf(lossRules, rule))
	t.Cleanup(func() {
		l.Host.Run(t, "nft", "delete table bridge loss")
		l.Host.Run(t, "ip", "link", "set", "br0", "gso_max_segs", "65535")
	})
	l.Host.Run(t, "ip", "link", "set", "br0", "gso_max_segs", "1")
	count := func(chain string) int {
		listing := l.Host.Run(t, "nft", "list chain bridge loss "+chain)
		match := counter.FindStringSubmatch(listing)
		if match == nil {
			t.Fatalf("no counter in:\n%s", listing)
		}
		n, _ := strconv.Atoi(match[1])
		return n
	}
	return func() (int, int) { return count("from_guests"), count("to_guests") }
}
