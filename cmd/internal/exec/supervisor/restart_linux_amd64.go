package supervisor

import (
	"slices"
	"strconv"

	"golang.org/x/sys/unix"
)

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
	case sig != 0 && isCutShort(&n, r.Rax) && ignored(readReport(proc(thread, "status")))&setOf(sig) != 0 && !s.debuggers.wants(thread):
		return finish(thread, r)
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
	blocked := status.signals("SigBlk")
	setBlocked(thread, blocked|ignored(status))
	return resumption{then: func() resumption {
		setBlocked(thread, blocked)
		return resumption{}
	}}
}

// isCutShort reports whether a call that waits for all of its buffer has returned a lower count.
func isCutShort(n *notification, count uint64) bool {
	if int64(count) <= 0 || count >= n.args[2] {
		return false
	}
	if n.call == unix.SYS_RECVFROM && n.args[3]&(unix.MSG_WAITALL|unix.MSG_PEEK) == unix.MSG_WAITALL {
		// Only a stream is waited for. On any other socket, the count is that of a whole message.
		name := make([]byte, 32)
		_, _ = unix.Getxattr(proc(int(n.thread), "fd/"+strconv.Itoa(int(int32(n.args[0])))), "system.sockprotoname", name) // or it stays empty
		return slices.Contains([]string{"TCP", "TCPv6", "UNIX-STREAM"}, unix.ByteSliceToString(name))
	}
	return n.call == unix.SYS_WRITE || n.call == unix.SYS_SENDTO
}

// finish has a thread repeat a call for the rest of its buffer, and then shows it the sum of the two counts.
// No handler may run before the thread is back in the call, since we would lose track of it.
func finish(thread int, r unix.PtraceRegs) resumption {
	status := readReport(proc(thread, "status"))
	blocked := status.signals("SigBlk")
	setBlocked(thread, ^signalSet(0))
	again := rewound(r)
	_ = unix.PtraceSetRegs(thread, &again) // these fail only if the thread has been killed
	return resumption{then: func() resumption {
		setBlocked(thread, blocked|ignored(status))
		rest, _ := registers(thread)
		rest.Rsi, rest.Rdx = r.Rsi+r.Rax, r.Rdx-r.Rax
		_ = unix.PtraceSetRegs(thread, &rest)
		return resumption{then: func() resumption {
			setBlocked(thread, blocked)
			if after, _ := registers(thread); int64(after.Rax) > 0 {
				r.Rax += after.Rax
			}
			r.Orig_rax = noCall // or the signals that were blocked meanwhile would have it repeated again
			_ = unix.PtraceSetRegs(thread, &r)
			return resumption{}
		}}
	}}
}

const noCall = ^uint64(0)

// rewound returns the registers with which a thread makes its present call again.
func rewound(r unix.PtraceRegs) unix.PtraceRegs {
	const instructionLen = 2
	r.Rip, r.Rax, r.Orig_rax = r.Rip-instructionLen, r.Orig_rax, noCall
	return r
}

func ignored(status report) signalSet {
	byDefault := setOf(unix.SIGCHLD) | setOf(unix.SIGCONT) | setOf(unix.SIGURG) | setOf(unix.SIGWINCH)
	return status.signals("SigIgn") | byDefault&^status.signals("SigCgt")
}

// calling returns the registers with which a thread that was to repeat a call makes another.
func calling(r unix.PtraceRegs, number, argument uint64) unix.PtraceRegs {
	r = rewound(r)
	r.Rax, r.Rdi = number, argument
	return r
}

// returning returns the registers with which it instead ends its call, with the result of another.
func returning(r unix.PtraceRegs, other *unix.PtraceRegs) unix.PtraceRegs {
	r.Rax, r.Orig_rax = other.Rax, noCall
	return r
}
