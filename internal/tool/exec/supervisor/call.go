//go:build linux && (amd64 || arm64)

package supervisor

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goroce/roce/internal/tool/exec/abi"
	"github.com/goroce/roce/internal/tool/exec/child"
)

type pointer = abi.Address

// A call is the trapped system call that one server goroutine is answering. The goroutine reuses it for each
// notification. It implements [child.Caller].
type call struct {
	*supervisor
	notification
	buffer   [longestCommand]byte
	replaced bool // another goroutine has taken over serving, because this one had to wait
}

// fd returns the first argument as a descriptor.
func (c *call) fd() int { return int(int32(c.args[0])) }

func (c *call) proc(name string) string { return "/proc/" + strconv.Itoa(int(c.thread)) + "/" + name }

func (c *call) Read(p []byte, from pointer) error {
	if n, _ := readProcess(int(c.thread), p, from); n < len(p) || !c.listener.isWaiting(c.id) {
		return child.Refuse(unix.EFAULT, "cannot read %d bytes at %#x", len(p), from)
	}
	return nil
}

func (c *call) Write(p []byte, to pointer) error {
	if len(p) == 0 {
		return nil
	}
	if c.listener.isWaiting(c.id) {
		if n, _ := unix.ProcessVMWritev(int(c.thread), local(p), remote(to, len(p)), 0); n == len(p) {
			return nil
		}
	}
	return child.Refuse(unix.EFAULT, "cannot write %d bytes at %#x", len(p), to)
}

// readProcess copies another process's memory into p. It stops at the first page that it cannot read.
func readProcess(pid int, p []byte, from pointer) (int, error) {
	if len(p) == 0 {
		return 0, nil
	}
	return unix.ProcessVMReadv(pid, local(p), remote(from, len(p)), 0)
}

func local(p []byte) []unix.Iovec { return []unix.Iovec{{Base: &p[0], Len: uint64(len(p))}} }

func remote(at pointer, n int) []unix.RemoteIovec {
	return []unix.RemoteIovec{{Base: uintptr(at), Len: n}}
}

// A report is a file of /proc whose lines are a name, a colon and a number.
type report string

func (c *call) report(name string) report {
	text, _ := os.ReadFile(c.proc(name)) // if the read fails, every number is 0
	return "\n" + report(text)
}

func (r report) number(name string, base int) uint64 {
	_, rest, _ := strings.Cut(string(r), "\n"+name+":")
	line, _, _ := strings.Cut(rest, "\n")
	n, _ := strconv.ParseUint(strings.TrimSpace(line), base, 64)
	return n
}

const (
	// A signal does not interrupt a thread that waits for our answer, so Wait checks for pending signals at
	// this interval.
	signalInterval = 20 * time.Millisecond

	// errRestart is the kernel's ERESTARTSYS. When the kernel delivers a signal, it turns this error into
	// EINTR or repeats the call, as the program has chosen. If the thread has no signal to handle, the
	// program would see the raw number.
	errRestart unix.Errno = 512
)

func (c *call) Wait(ready <-chan struct{}) error {
	if c.report(fmt.Sprint("fdinfo/", c.fd())).number("flags", 8)&unix.O_NONBLOCK != 0 {
		return unix.EAGAIN
	}
	if !c.replaced {
		c.replaced = true
		go c.serve()
	}
	tick := time.NewTicker(signalInterval)
	defer tick.Stop()
	for unclaimed := 0; ; {
		select {
		case <-ready:
			return nil
		case <-tick.C:
		}
		status := c.report("status")
		blocked := status.number("SigBlk", 16)
		if unclaimed++; status.number("ShdPnd", 16)&^blocked == 0 {
			unclaimed = 0
		}
		// /proc does not show which thread the kernel has chosen for a signal to the whole process. If the
		// signal is still pending after a while, the chosen thread must be one that waits here, and the
		// kernel prefers the main thread. Any other thread waits longer and gets EINTR, which is safe even if
		// it was not chosen.
		switch isFirst := status.number("Tgid", 10) == uint64(c.thread); {
		case !c.listener.isWaiting(c.id):
			return unix.ESRCH
		case status.number("SigPnd", 16)&^blocked != 0, unclaimed > 0 && status.number("Threads", 10) == 1, unclaimed > 1 && isFirst:
			return errRestart
		case unclaimed > 3:
			return unix.EINTR
		}
	}
}
