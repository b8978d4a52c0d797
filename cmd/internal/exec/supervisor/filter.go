//go:build linux && (amd64 || arm64)

package supervisor

import (
	"errors"
	"fmt"
	"slices"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// selectable is where the descriptors end that select(2) can watch.
const selectable = 1024

// firstReserved returns the lowest descriptor number to give to a device. A seccomp filter sees only a call's
// registers, so it can recognise a device's descriptor only by its number. It traps all from this one up,
// which leaves the devices the top quarter of what select can watch, and then whatever the limit allows.
func firstReserved(limit unix.Rlimit) (uint32, error) {
	const least = 64
	if limit.Cur < least {
		return 0, fmt.Errorf("the limit on open files is %d; raise it to at least %d with ulimit -n", limit.Cur, least)
	}
	end := uint32(min(limit.Cur, selectable))
	return end - end/4, nil
}

// Every command to the devices is a whole number of 4-byte words, and its length is within these bounds.
const shortestCommand, longestCommand = 12, 512

// The flags with which the libraries open a device.
const deviceFlags = unix.O_RDWR | unix.O_CLOEXEC

// A test is a condition on one argument of a system call. It masks 32 bits of the argument, and compares the
// result with value.
type test struct {
	word        int // twice the argument's number, and one more for its high half
	mask, value uint32
	is          bpf.JumpTest
}

const allBits = ^uint32(0)

func masked(argument int, mask, value uint32) test {
	return test{2 * argument, mask, value, bpf.JumpEqual}
}
func equals(argument int, value uint32) test { return masked(argument, allBits, value) }
func lacks(argument int, bits uint32) test   { return masked(argument, bits, 0) }

func atLeast(argument int, least uint32) test {
	return test{2 * argument, allBits, least, bpf.JumpGreaterOrEqual}
}
func below(argument int, end uint32) test { return test{2 * argument, allBits, end, bpf.JumpLessThan} }

// isNull returns the tests that a pointer is null.
func isNull(argument int) []test {
	return []test{equals(argument, 0), {2*argument + 1, allBits, 0, bpf.JumpEqual}}
}

// A rule gives its verdict on a system call if all its tests hold, and no earlier rule has done so.
type rule struct {
	call    int32
	tests   []test
	verdict uint32
}

// rules lists what is trapped.
func rules(reserved uint32, watchesClose bool) []rule {
	trap := func(call int32, tests ...test) rule { return rule{call, tests, unix.SECCOMP_RET_USER_NOTIF} }
	ours := atLeast(0, reserved) // as is AT_FDCWD
	const shmRemap = 0o40000
	all := []rule{
		trap(unix.SYS_WRITE, ours, atLeast(2, shortestCommand), below(2, longestCommand+1), lacks(2, 3)),
		trap(unix.SYS_FSTAT, ours),
		trap(unix.SYS_DUP, ours),
		trap(unix.SYS_FCNTL, ours, equals(1, unix.F_DUPFD)),
		trap(unix.SYS_FCNTL, ours, equals(1, unix.F_DUPFD_CLOEXEC)),

		trap(unix.SYS_SOCKET, equals(0, unix.AF_NETLINK), equals(2, unix.NETLINK_RDMA)),
		trap(unix.SYS_BIND, ours),
		trap(unix.SYS_GETSOCKNAME, ours),
		trap(unix.SYS_SETSOCKOPT, ours, equals(1, unix.SOL_NETLINK)),

		// These are the C library's fstat of an ordinary file. All other calls with a path are added below.
		{unix.SYS_NEWFSTATAT, []test{below(0, reserved), masked(3, unix.AT_EMPTY_PATH, unix.AT_EMPTY_PATH)}, unix.SECCOMP_RET_ALLOW},
		{unix.SYS_STATX, []test{below(0, reserved), masked(2, unix.AT_EMPTY_PATH, unix.AT_EMPTY_PATH)}, unix.SECCOMP_RET_ALLOW},
		trap(unix.SYS_GETCWD),

		// These can give up registered memory. Only the dynamic loader asks for MAP_DENYWRITE, and it maps over
		// nothing but what it has just reserved.
		trap(unix.SYS_MUNMAP),
		trap(unix.SYS_MMAP, masked(3, unix.MAP_FIXED|unix.MAP_DENYWRITE, unix.MAP_FIXED)),
		trap(unix.SYS_MREMAP),
		trap(unix.SYS_REMAP_FILE_PAGES),
		trap(unix.SYS_MADVISE, equals(2, unix.MADV_DONTNEED)),
		trap(unix.SYS_MADVISE, equals(2, unix.MADV_DONTNEED_LOCKED)),
		trap(unix.SYS_MADVISE, equals(2, unix.MADV_REMOVE)),
		{unix.SYS_BRK, isNull(0), unix.SECCOMP_RET_ALLOW},
		trap(unix.SYS_BRK),
		trap(unix.SYS_SHMAT, masked(2, shmRemap, shmRemap)),
		trap(unix.SYS_SHMDT),
		trap(unix.SYS_EXECVE),
		trap(unix.SYS_EXECVEAT),

		// These tell the tracer when to attach, and when to make way.
		{unix.SYS_RT_SIGACTION, isNull(1), unix.SECCOMP_RET_ALLOW},
		trap(unix.SYS_RT_SIGACTION),
		trap(unix.SYS_PRCTL, equals(0, unix.PR_SET_DUMPABLE), equals(1, 0)),
		trap(unix.SYS_PTRACE, equals(0, unix.PTRACE_TRACEME)),
		trap(unix.SYS_PTRACE, equals(0, unix.PTRACE_ATTACH)),
		trap(unix.SYS_PTRACE, equals(0, unix.PTRACE_SEIZE)),
		trap(unix.SYS_PTRACE, equals(0, unix.PTRACE_DETACH)),
		{unix.SYS_PTRACE, isNull(3), unix.SECCOMP_RET_ALLOW}, // it delivers no signal
		trap(unix.SYS_PTRACE, equals(0, unix.PTRACE_CONT)),
		trap(unix.SYS_PTRACE, equals(0, unix.PTRACE_SYSCALL)),
		trap(unix.SYS_PTRACE, equals(0, unix.PTRACE_SINGLESTEP)),
	}
	for _, call := range pathCalls {
		all = append(all, trap(call))
	}
	if watchesClose {
		all = append(all, trap(unix.SYS_CLOSE, ours))
	}
	return slices.DeleteFunc(all, func(r rule) bool { return r.call < 0 })
}

// isTrapped reports whether the filter for rules traps a call.
func isTrapped(rules []rule, n *notification) bool {
	fails := func(t test) bool {
		word := uint32(n.args[t.word/2]>>(32*(t.word%2))) & t.mask
		switch t.is {
		case bpf.JumpGreaterOrEqual:
			return word < t.value
		case bpf.JumpLessThan:
			return word >= t.value
		default:
			return word != t.value
		}
	}
	i := slices.IndexFunc(rules, func(r rule) bool { return r.call == n.call && !slices.ContainsFunc(r.tests, fails) })
	return i >= 0 && rules[i].verdict == unix.SECCOMP_RET_USER_NOTIF
}

// These are offsets in struct seccomp_data, the filter's input.
const callOffset, archOffset, argumentsOffset = 0, 4, 16

// compile turns rules into a filter. The filter allows every call that matches no rule, and every call of
// another architecture's ABI.
func compile(rules []rule) []unix.SockFilter {
	allow := bpf.RetConstant{Val: unix.SECCOMP_RET_ALLOW}
	program := []bpf.Instruction{
		bpf.LoadAbsolute{Off: archOffset, Size: 4}, bpf.JumpIf{Cond: bpf.JumpEqual, Val: auditArch, SkipTrue: 1}, allow,
	}
	for _, r := range rules {
		// Each rule is built from its end, so that a test which fails knows how much to skip.
		block := []bpf.Instruction{bpf.RetConstant{Val: r.verdict}}
		for _, t := range slices.Backward(r.tests) {
			block = append([]bpf.Instruction{
				bpf.LoadAbsolute{Off: uint32(argumentsOffset + 4*t.word), Size: 4},
				bpf.ALUOpConstant{Op: bpf.ALUOpAnd, Val: t.mask},
				bpf.JumpIf{Cond: t.is, Val: t.value, SkipFalse: uint8(len(block))},
			}, block...)
		}
		program = append(program, bpf.LoadAbsolute{Off: callOffset, Size: 4},
			bpf.JumpIf{Cond: bpf.JumpEqual, Val: uint32(r.call), SkipFalse: uint8(len(block))})
		program = append(program, block...)
	}
	raw, _ := bpf.Assemble(append(program, allow)) // these instructions are all valid
	filter := make([]unix.SockFilter, len(raw))
	for i, in := range raw {
		filter[i] = unix.SockFilter{Code: in.Op, Jt: in.Jt, Jf: in.Jf, K: in.K}
	}
	return filter
}

// explainRefusal says why the kernel has not taken the filter, and what to do about it.
func explainRefusal(err error) error {
	switch {
	case errors.Is(err, unix.EBUSY):
		return errors.New("another supervisor already watches this process's system calls, and there can be only one; " +
			"run this outside the other sandbox, or an older roce exec (WSL 2 has one with mirrored networking)")
	case errors.Is(err, unix.EINVAL):
		return errors.New("this kernel lacks the seccomp features of Linux 5.19; use that or a later one")
	}
	return fmt.Errorf("seccomp is not available: %w; in a container, allow the seccomp system call", err)
}
