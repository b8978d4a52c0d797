// Package netnstest runs a test in a Linux network namespace of its own, where it
// may bind wildcards, send multicast and change addresses without touching the
// host:
//
//	func TestAddresses(t *testing.T) {
//		if !netnstest.Enter(t) {
//			return
//		}
//		netnstest.IP(t, "addr add 10.0.0.1/24 dev lo")
//	}
package netnstest

import (
	"bytes"
	"errors"
	"flag"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
)

// childVariable holds the name of the test that a child process was started for.
const childVariable = "ROCE_NETNSTEST"

// childTimeout ends a child that hangs, with a trace of its goroutines.
const childTimeout = "1m"

// Enter runs the calling test again in a child process, in a new namespace whose only interface is loopback.
// In the child it returns true. In the parent it passes, fails or skips the test as the child did. If it
// returns there, it returns false, and the test must then return. Enter skips the test if namespaces or the
// ip command are unavailable.
func Enter(t *testing.T) (inside bool) {
	t.Helper()
	if inChild() {
		IP(t, "link set lo up")
		return true
	}
	if _, err := findIP(); err != nil {
		t.Skipf("needs the ip command of iproute2: %v", err)
	}
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	var output bytes.Buffer
	child := exec.CommandContext(t.Context(), self, "-test.v", "-test.timeout="+childTimeout, "-test.run="+pattern(t))
	if dir := flag.Lookup("test.gocoverdir"); dir != nil && dir.Value.String() != "" {
		child.Args = append(child.Args, "-test.gocoverdir="+dir.Value.String())
	}
	// The race detector would otherwise linger for a second after each child.
	child.Env = append(os.Environ(), childVariable+"="+t.Name(), "GORACE=atexit_sleep_ms=0 "+os.Getenv("GORACE"))
	child.Stdout, child.Stderr = &output, &output
	if err := startIsolated(child); err != nil {
		t.Skipf("needs a network namespace: %v", err)
	}
	err = child.Wait()

	// The margin keeps "go test -json" from reading the child's lines as ours.
	quoted := "| " + strings.ReplaceAll(strings.TrimSpace(output.String()), "\n", "\n| ")
	switch {
	case err == nil && strings.Contains(quoted, "--- SKIP: "+t.Name()+" ("):
		t.Skipf("in the namespace:\n%s", quoted)
	case err == nil && strings.Contains(quoted, "--- PASS: "+t.Name()+" ("):
		t.Logf("in the namespace:\n%s", quoted)
	default:
		t.Fatalf("did not pass in the namespace (%v):\n%s", err, quoted)
	}
	return false
}

// EnterVeth is [Enter] with a pair of joined interfaces as well. "near" has the MAC
// 02:00:00:00:00:01, hosts 1 and 2 of 10.1.0.0/24 and fd01::/64, and fe80::1.
// "far" has fe80::2.
func EnterVeth(t *testing.T) (inside bool) {
	t.Helper()
	if !Enter(t) {
		return false
	}
	IP(t, "link add name near address 02:00:00:00:00:01 type veth peer name far",
		"link set near addrgenmode none", "link set far addrgenmode none",
		"link set near up", "link set far up",
		"addr add 10.1.0.1/24 dev near", "addr add 10.1.0.2/24 dev near",
		"addr add fd01::1/64 dev near nodad", "addr add fd01::2/64 dev near nodad",
		"addr add fe80::1/64 dev near nodad", "addr add fe80::2/64 dev far nodad")
	return true
}

// IP has the ip command carry out commands, in order.
// It skips the test if the kernel lacks a kind of link or the namespace grants
// no privilege, and fails it on any other error or outside [Enter].
func IP(t *testing.T, commands ...string) {
	t.Helper()
	if !inChild() {
		t.Fatal("netnstest.IP would change the host: call Enter first")
	}
	path, err := findIP()
	if err != nil {
		t.Fatal(err)
	}
	cmd := exec.CommandContext(t.Context(), path, "-batch", "-")
	cmd.Stdin = strings.NewReader(strings.Join(commands, "\n") + "\n")
	switch output, err := cmd.CombinedOutput(); {
	case err == nil:
	case unavailable.Match(output):
		t.Skipf("ip %q: %s", commands, output)
	default:
		t.Fatalf("ip %q: %v: %s", commands, err, output)
	}
}

var unavailable = regexp.MustCompile(`Unknown device type|not supported|not permitted|IPv6 is disabled`)

func inChild() bool { return os.Getenv(childVariable) != "" }

// findIP finds the ip command. It also looks in the sbin folders, which an ordinary user's PATH may lack.
func findIP() (string, error) {
	for _, name := range []string{"ip", "/usr/sbin/ip", "/sbin/ip"} {
		if path, err := exec.LookPath(name); err == nil {
			return path, nil
		}
	}
	return "", errors.New("not found")
}

// pattern returns the -test.run value that selects t alone.
func pattern(t *testing.T) string {
	return "^" + strings.ReplaceAll(regexp.QuoteMeta(t.Name()), "/", "$/^") + "$"
}
