//go:build linux && (amd64 || arm64)

package supervisor

import (
	"encoding/binary"
	"fmt"
	"os"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"
)

// This file starts the program, by way of a second run of this executable: the launcher.
//
// No thread of the supervisor may have the filter. The Go runtime maps memory and resets signal handlers
// while it holds up other goroutines, so such a thread could wait for an answer that nobody can give.

// launcherVar tells the launcher the descriptor of its socket to the supervisor, whether to install the filter, and
// whether that traps close.
const launcherVar = "ROCE_EXEC_LAUNCHER"

// A StartError means that all was ready, but the program could not be executed.
type StartError struct{ Err error }

func (e StartError) Error() string { return e.Err.Error() }
func (e StartError) Unwrap() error { return e.Err }

// IsLauncher reports whether [Run] has started this process, which must then call [Launch].
func IsLauncher() bool { return os.Getenv(launcherVar) != "" }

// Launch turns this process into a supervised program. It returns only if that fails.
func Launch(path string, args []string) error {
	var socket int
	var filters, watchesClose bool
	if _, err := fmt.Sscan(os.Getenv(launcherVar), &socket, &filters, &watchesClose); err != nil {
		return fmt.Errorf("%s is for roce's own use; unset it", launcherVar)
	}
	_ = os.Unsetenv(launcherVar) // cannot fail
	unix.CloseOnExec(socket)
	reserved, err := firstReserved(inheritedLimit())
	if err != nil {
		return err
	}
	runtime.LockOSThread()
	// Only the main thread has this setting so far, and exec keeps that of the thread that calls it.
	_ = unix.Prctl(unix.PR_SET_PDEATHSIG, uintptr(unix.SIGKILL), 0, 0, 0)
	if !filters {
		return StartError{syscall.Exec(path, args, os.Environ())}
	}
	// Nothing may be allocated while the filter is on and the supervisor lacks the listener.
	rights, word := unix.UnixRights(0), []byte{0}
	l, err := installFilter(compile(rules(reserved, watchesClose)))
	if err != nil {
		return err
	}
	binary.NativeEndian.PutUint32(rights[unix.CmsgLen(0):], uint32(l))
	err = unix.Sendmsg(socket, word, rights, nil, 0)
	if _ = unix.Close(int(l)); err != nil {
		return os.NewSyscallError("sendmsg", err)
	}
	return StartError{syscall.Exec(path, args, os.Environ())}
}

// start starts the launcher and answers its calls. It returns once the launcher has become the program, or has
// failed and said why. The program is killed if this process ends, since all its trapped calls would fail.
func (s *supervisor) start(env []string) (pid int, err error) {
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0)
	if err != nil {
		return 0, os.NewSyscallError("socketpair", err)
	}
	ours, theirs := ends[0], ends[1]
	defer unix.Close(ours)
	unix.CloseOnExec(ours)
	pid, err = syscall.ForkExec("/proc/self/exe", os.Args, &syscall.ProcAttr{
		Env: append(env, fmt.Sprint(launcherVar, "=", theirs, s.HostOf != nil, s.WatchesClose)), Files: []uintptr{0, 1, 2},
		Sys: &syscall.SysProcAttr{Pdeathsig: unix.SIGKILL},
	})
	if _ = unix.Close(theirs); err != nil {
		return 0, fmt.Errorf("cannot run a second roce to start the program: %w", err)
	}
	word, rights := []byte{0}, unix.UnixRights(0)
	switch n, rightsLen, _, _, err := unix.Recvmsg(ours, word, rights, unix.MSG_CMSG_CLOEXEC); {
	case err != nil:
		return 0, os.NewSyscallError("recvmsg", err)
	case n == 0:
		return pid, nil
	case rightsLen == 0:
		return 0, os.NewSyscallError("recvmsg", unix.EMFILE)
	}
	s.listener = listener(binary.NativeEndian.Uint32(rights[unix.CmsgLen(0):]))
	go s.serve()
	go s.watchServer()
	_, _ = unix.Read(ours, word) // ends when exec closes the other end
	return pid, nil
}
