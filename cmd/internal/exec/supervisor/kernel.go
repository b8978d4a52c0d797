//go:build linux && (amd64 || arm64)

package supervisor

import (
	"math"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// This file has the system calls for which package unix has no function.

// A notification describes a trapped system call, whose thread waits for our response.
type notification struct {
	id     uint64
	thread uint32
	_      uint32
	call   int32
	_      uint32
	_      uint64
	args   [6]uint64
}

type response struct {
	id    uint64
	value int64
	errno int32
	flags uint32
}

type addition struct {
	id                          uint64
	flags, source, fd, newFlags uint32
}

// A listener is the descriptor from which a filter's notifications come.
type listener int

// installFilter puts a filter on the calling thread, and so on the processes that it starts.
func installFilter(filter []unix.SockFilter) (listener, error) {
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		return 0, explainRefusal(err)
	}
	// Without WAIT_KILLABLE_RECV, a signal could restart a call that we are already carrying out, and so make
	// a command run twice.
	const flags = unix.SECCOMP_FILTER_FLAG_NEW_LISTENER | unix.SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV | unix.SECCOMP_FILTER_FLAG_SPEC_ALLOW
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	fd, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, flags, uintptr(unsafe.Pointer(&program)))
	if errno != 0 {
		return 0, explainRefusal(errno)
	}
	listener(fd).stayOnProcessor(true)
	return listener(fd), nil
}

// stayOnProcessor makes each side of a call wake the other on its own processor, from Linux 6.6. That is five times
// as fast.
func (l listener) stayOnProcessor(on bool) {
	flags := 0
	if on {
		flags = unix.SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP
	}
	_ = unix.IoctlSetInt(int(l), unix.SECCOMP_IOCTL_NOTIF_SET_FLAGS, flags)
}

func ioctl[T any](l listener, request uintptr, argument *T) error {
	for {
		switch _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(l), request, uintptr(unsafe.Pointer(argument))); errno {
		case 0:
			return nil
		case unix.EINTR:
		default:
			return errno
		}
	}
}

func (l listener) receive(n *notification) error {
	*n = notification{}
	return ioctl(l, unix.SECCOMP_IOCTL_NOTIF_RECV, n)
}

// isUnused reports whether every thread that had the filter has ended.
func (l listener) isUnused() bool {
	fds := []unix.PollFd{{Fd: int32(l)}}
	_, _ = unix.Poll(fds, 0) // a failure leaves no event
	return fds[0].Revents&unix.POLLHUP != 0
}

// respond answers a notification, and has its thread go on here or where the kernel likes. It ignores errors, because
// it can fail only if the thread has been killed.
func (l listener) respond(r response, here bool) {
	if !here {
		l.stayOnProcessor(false)
		defer l.stayOnProcessor(true)
	}
	_ = ioctl(l, unix.SECCOMP_IOCTL_NOTIF_SEND, &r)
}

// isWaiting reports whether a notification's thread still waits. If it does, its thread ID cannot have been
// reused by another process.
func (l listener) isWaiting(id uint64) bool {
	return ioctl(l, unix.SECCOMP_IOCTL_NOTIF_ID_VALID, &id) == nil
}

// settle returns once a signal can no longer make a notification's thread miss our response. A kernel without
// commit cce436aafc2a repeats the call if the response comes just as a signal wakes the thread. Asking the
// thread to add an impossible descriptor waits until it has run, and from then on it ignores signals.
func (l listener) settle(id uint64) {
	a := addition{id: id, flags: unix.SECCOMP_ADDFD_FLAG_SETFD, source: uint32(l), fd: math.MaxInt32}
	_ = ioctl(l, unix.SECCOMP_IOCTL_NOTIF_ADDFD, &a) // fails on purpose
}

// add installs a file in the thread's process as descriptor fd, or as the lowest free descriptor if fd is
// negative.
func (l listener) add(id uint64, file *os.File, fd int, closeOnExec bool) (int, error) {
	a := addition{id: id, source: uint32(file.Fd())}
	if fd >= 0 {
		a.flags, a.fd = unix.SECCOMP_ADDFD_FLAG_SETFD, uint32(fd)
	}
	if closeOnExec {
		a.newFlags = unix.O_CLOEXEC
	}
	for {
		got, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(l), unix.SECCOMP_IOCTL_NOTIF_ADDFD, uintptr(unsafe.Pointer(&a)))
		switch errno {
		case 0:
			return int(got), nil
		case unix.EINTR:
		default:
			return 0, errno
		}
	}
}

const signalSetLen = 8

// restoreDefault restores a signal's default action. The Go runtime's handler would print a stack trace for
// some signals.
func restoreDefault(signal unix.Signal) {
	var action [4]uint64 // all zero is SIG_DFL
	_, _, _ = unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(signal), uintptr(unsafe.Pointer(&action)), 0, signalSetLen, 0, 0)
}

func ptrace(request, thread int, data uintptr) error {
	if _, _, errno := unix.Syscall6(unix.SYS_PTRACE, uintptr(request), uintptr(thread), 0, data, 0, 0); errno != 0 {
		return errno
	}
	return nil
}

// awaitSignal waits for a signal of a set that the thread has blocked. It may return sooner.
func awaitSignal(set *unix.Sigset_t) {
	_, _, _ = unix.Syscall6(unix.SYS_RT_SIGTIMEDWAIT, uintptr(unsafe.Pointer(set)), 0, 0, signalSetLen, 0, 0)
}

func setBlocked(thread int, set signalSet) {
	_, _, _ = unix.Syscall6(unix.SYS_PTRACE, unix.PTRACE_SETSIGMASK, uintptr(thread), signalSetLen, uintptr(unsafe.Pointer(&set)), 0, 0)
}
