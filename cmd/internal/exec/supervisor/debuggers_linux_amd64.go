package supervisor

import (
	"fmt"
	"os"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/goroce/roce/cmd/internal/exec/abi"
)

// mended holds each debugger whose next request to deliver a signal may go ahead.
var mended sync.Map

// deliver handles a debugger's request to resume a thread with a signal. If that signal has interrupted a
// trapped call, the thread's result must change as in restart. Only the debugger can change it, so we trace the
// debugger, and have it make two more requests before this one.
func (c *call) deliver(target int, sig unix.Signal) error {
	request := c.notification
	if _, done := mended.LoadAndDelete(request.thread); done || !c.isSpurious(latestCall(c.findThread(target)), sig) {
		return errUnrelated
	}
	var mend func(result uint64) resumption
	mend = func(result uint64) resumption {
		if errno := errRestartAlways; unix.Errno(-result) == errRestart {
			return substitute(request, unix.PTRACE_POKEUSR, -uint64(errno), mend)
		}
		mended.Store(request.thread, nil)
		return resumption{}
	}
	c.trace()
	if c.tracer.interrupt(int(c.thread), substitute(request, unix.PTRACE_PEEKUSR, 0, mend)) {
		return errRestartAlways
	}
	return errUnrelated
}

// latestCall returns the call that a stopped thread is in, or is about to leave.
func latestCall(thread int) notification {
	text, _ := os.ReadFile(proc(thread, "syscall")) // if the read fails, so does the scan
	n := notification{thread: uint32(thread)}
	if _, err := fmt.Sscan(string(text), &n.call, &n.args[0], &n.args[1], &n.args[2], &n.args[3], &n.args[4], &n.args[5]); err != nil {
		n.call = -1
	}
	return n
}

// substitute waits until a debugger enters the ptrace call n again. It has the debugger read or write the result
// register of that call's target instead, sets it back to the start of n, and passes on the value.
func substitute(n notification, request, value uint64, then func(value uint64) resumption) resumption {
	const redZone = 128
	thread := int(n.thread)
	return resumption{then: func() resumption {
		r, entered := registers(thread)
		if entered.call != n.call || entered.args != n.args {
			return resumption{} // a handler has come first, and we begin again when n is repeated
		}
		changed, scratch := r, r.Rsp-redZone-8
		if changed.Rdi, changed.Rdx, changed.R10 = request, uint64(unsafe.Offsetof(r.Rax)), value; request == unix.PTRACE_PEEKUSR {
			changed.R10 = scratch
		}
		_ = unix.PtraceSetRegs(thread, &changed) // these fail only if the debugger has been killed
		return resumption{then: func() resumption {
			if request == unix.PTRACE_PEEKUSR {
				_, _ = readProcess(thread, abi.Bytes(&value), pointer(scratch))
			}
			r = rewound(r)
			_ = unix.PtraceSetRegs(thread, &r)
			return then(value)
		}}
	}}
}
