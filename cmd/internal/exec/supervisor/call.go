//go:build linux && (amd64 || arm64)

package supervisor

import (
	"fmt"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goroce/roce/cmd/internal/exec/abi"
	"github.com/goroce/roce/cmd/internal/exec/child"
)

type pointer = abi.Address

// A call is the trapped system call that one server goroutine is answering. The goroutine reuses it for each
// notification. It implements [child.Caller].
type call struct {
	*supervisor
	notification
	buffer [longestCommand]byte
}

// fd returns the first argument as a descriptor.
func (c *call) fd() int { return int(int32(c.args[0])) }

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

func (c *call) Process() child.Process {
	status := c.report("status")
	pid := int(status.number("Tgid", 10))
	name, _ := os.ReadFile(proc(pid, "comm")) // it fails if the caller has been killed
	limit := unix.Rlimit{Cur: unix.RLIM_INFINITY}
	if status.number("CapEff", 16)&(1<<unix.CAP_IPC_LOCK) == 0 {
		_ = unix.Prlimit(pid, unix.RLIMIT_MEMLOCK, nil, &limit) // as above
	}
	return child.Process{PID: pid, Name: strings.TrimSuffix(string(name), "\n"), LockLimit: limit.Cur}
}

func (c *call) Thread() child.Thread { return threadID(c.thread) }

func (c *call) isNonblocking() bool {
	return c.report(fmt.Sprint("fdinfo/", c.fd())).number("flags", 8)&unix.O_NONBLOCK != 0
}

// signalInterval is how often Wait looks for a signal, which does not end the wait for our answer by itself.
const signalInterval = 20 * time.Millisecond

func (c *call) Wait(ready <-chan struct{}) error {
	if c.isNonblocking() {
		return unix.EAGAIN
	}
	for {
		if isReady, err := c.sleep(ready, signalInterval); isReady || err != nil {
			return err
		}
	}
}

// sleep waits for ready, but no longer than a while. It then fails if the caller has died, or has a signal to
// handle.
func (c *call) sleep(ready <-chan struct{}, while time.Duration) (isReady bool, _ error) {
	c.stepAside()
	select {
	case <-ready:
		return true, nil
	case <-time.After(while):
	}
	// The caller sleeps interruptibly until the kernel chooses it for a signal, and from then on killably.
	// Nothing else shows which thread was chosen for a signal to the whole process.
	switch status := c.report("status"); {
	case !c.listener.isWaiting(c.id):
		return false, unix.ESRCH
	case status.state() == uninterruptible:
		if status.number("TracerPid", 10) != 0 {
			c.interrupted.Store(c.thread, nil)
		}
		return false, errRestart
	}
	return false, nil
}
