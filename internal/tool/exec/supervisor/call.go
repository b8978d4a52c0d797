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

// A call is the notification that one server is answering. It is a [child.Caller].
type call struct {
	*supervisor
	notification
	buffer   [longestCommand]byte
	replaced bool // another server has taken this one's place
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

// readProcess stops short at the first page that it cannot read.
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
	text, _ := os.ReadFile(c.proc(name)) // without it, every number is 0
	return "\n" + report(text)
}

func (r report) number(name string, base int) uint64 {
	_, rest, _ := strings.Cut(string(r), "\n"+name+":")
	line, _, _ := strings.Cut(rest, "\n")
	n, _ := strconv.ParseUint(strings.TrimSpace(line), base, 64)
	return n
}

const (
	// A thread that waits for our answer is deaf to signals, so we look for them this often.
	signalInterval = 20 * time.Millisecond

	// errRestart is the kernel's ERESTARTSYS. On the way to a signal's handler it becomes EINTR
	// or a repeat of the call, as the program has chosen. Without a signal it would leak out.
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
		// Nothing shows which thread was chosen for a signal to the whole process. If none has
		// taken it after a while, it is one that waits here, and the kernel prefers the first.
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
