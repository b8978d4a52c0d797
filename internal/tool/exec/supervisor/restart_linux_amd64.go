package supervisor

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// A step ends at the next entry to a system call, or exit from one.
const stepRequest, stepSignal = unix.PTRACE_SYSCALL, unix.SIGTRAP | 0x80

// restart has a stopped thread repeat a call that was interrupted only because of us. The thread's result
// register still holds the kernel's own error, which says whether to repeat it.
func (s *supervisor) restart(thread int, sig unix.Signal) (how resumption) {
	r, n := registers(thread)
	errno := unix.Errno(-r.Rax)
	switch {
	case n.call < 0:
		return how
	case errno == errRestart && s.isSpurious(n, sig):
		errno = errRestartAlways
	case errno == unix.EINTR && n.call != unix.SYS_CLOSE:
		// A traced thread is woken even by signals that it ignores, and then a few calls fail by themselves,
		// such as epoll_wait. A close has taken effect despite its error.
		errno, how.then = errRestartUnhandled, func() resumption { return blockIgnored(thread, n.call) }
	default:
		return how
	}
	r.Rax = -uint64(errno)
	_ = unix.PtraceSetRegs(thread, &r) // it fails if the thread has been killed
	return how
}

// registers also returns the call that a stopped thread is in. Its number is negative if there is none.
func registers(thread int) (r unix.PtraceRegs, n notification) {
	if unix.PtraceGetRegs(thread, &r) != nil {
		return r, notification{call: -1}
	}
	return r, notification{thread: uint32(thread), call: int32(r.Orig_rax), args: [6]uint64{r.Rdi, r.Rsi, r.Rdx, r.R10, r.R8, r.R9}}
}

// setsMask reports whether a call may replace the thread's signal mask while it waits.
func setsMask(n *notification) bool {
	switch n.call {
	case unix.SYS_EPOLL_PWAIT, unix.SYS_EPOLL_PWAIT2, unix.SYS_IO_URING_ENTER:
		return n.args[4] != 0
	}
	return n.call == unix.SYS_IO_PGETEVENTS
}

// blockIgnored blocks the signals that a thread ignores, for the length of the call that it is entering. A
// repeated call starts its timeout afresh, so a steady stream of them would otherwise keep it from ever ending.
func blockIgnored(thread int, repeated int32) resumption {
	if _, n := registers(thread); n.call != repeated || setsMask(&n) {
		return resumption{}
	}
	status := readReport(proc(thread, "status"))
	byDefault := setOf(unix.SIGCHLD) | setOf(unix.SIGCONT) | setOf(unix.SIGURG) | setOf(unix.SIGWINCH)
	blocked := status.signals("SigBlk")
	setBlocked(thread, blocked|status.signals("SigIgn")|byDefault&^status.signals("SigCgt"))
	return resumption{then: func() resumption {
		setBlocked(thread, blocked)
		return resumption{}
	}}
}

func setBlocked(thread int, set signalSet) {
	_, _, _ = unix.Syscall6(unix.SYS_PTRACE, unix.PTRACE_SETSIGMASK, uintptr(thread), signalSetLen, uintptr(unsafe.Pointer(&set)), 0, 0)
}
