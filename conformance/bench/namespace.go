//go:build linux

package main

import (
	"cmp"
	"fmt"
	"os/exec"
	"runtime"
	"strconv"

	"golang.org/x/sys/unix"
)

// A namespace is a thread in a network namespace of its own, which the processes that it
// starts inherit. The nil namespace is the host's.
type namespace struct {
	calls  chan func()
	thread int
	addr   string // the address for its process to bind to; empty for loopback
}

// newNamespace creates a namespace. It returns a skip unless this process is root and the named programs
// exist.
func newNamespace(tools ...string) (*namespace, error) {
	for _, tool := range append(tools, "ip") {
		if _, err := exec.LookPath(tool); err != nil {
			return nil, skip("needs root, and " + tool)
		}
	}
	n := &namespace{calls: make(chan func())}
	go func() {
		runtime.LockOSThread() // never unlocked, so the thread and the namespace end here
		for call := range n.calls {
			call()
		}
	}()
	var err error
	if n.do(func() { n.thread, err = unix.Gettid(), unix.Unshare(unix.CLONE_NEWNET) }); err != nil {
		n.close()
		return nil, skip("needs root")
	}
	return n, nil
}

func (n *namespace) close() { close(n.calls) }

func (n *namespace) do(call func()) {
	if n == nil {
		call()
		return
	}
	done := make(chan struct{})
	n.calls <- func() { call(); close(done) }
	<-done
}

func (n *namespace) output(name string, args ...string) (out string, err error) {
	n.do(func() { out, err = output(exec.Command(name, args...)) })
	return out, err
}

func (n *namespace) ip(args ...string) error {
	_, err := n.output("ip", args...)
	return err
}

// output runs a command and returns what it printed. If the command fails, the error includes that text.
func output(cmd *exec.Cmd) (string, error) {
	out, err := cmd.CombinedOutput()
	if err != nil {
		return "", fmt.Errorf("%s: %w: %q", cmd.Args[0], err, out)
	}
	return string(out), nil
}

// overVeth runs the two processes in two namespaces, joined by a veth pair with some MTU.
func overVeth(mtu int) setting {
	return func(t trial) (figures, error) {
		var ends [2]*namespace
		for i := range ends {
			n, err := newNamespace()
			if err != nil {
				return nil, err
			}
			defer n.close()
			ends[i], n.addr = n, fmt.Sprint("192.0.2.", i+1)
		}
		err := ends[0].ip("link", "add", "wire", "type", "veth", "peer", "wire", "netns", strconv.Itoa(ends[1].thread))
		for _, n := range ends {
			err = cmp.Or(err, n.ip("address", "add", n.addr+"/24", "dev", "wire"), n.ip("link", "set", "wire", "mtu", strconv.Itoa(mtu), "up"))
		}
		if err != nil {
			return nil, err
		}
		return t.runPair(ends[0], ends[1])
	}
}
