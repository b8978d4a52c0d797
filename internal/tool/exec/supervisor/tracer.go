//go:build linux && (amd64 || arm64)

package supervisor

import (
	"os"
	"runtime"
	"strconv"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/goroce/roce/internal/tool/exec/abi"
)

// This file keeps signals from failing the calls that we trap.
//
// A signal interrupts a trapped call until we have received it. The kernel restarts the call, unless the
// signal's handler lacks SA_RESTART: then even a stat or a munmap fails with EINTR. No seccomp flag prevents
// that. So we trace each process that installs such a handler, and its children until they call exec. A traced
// thread stops before it handles a signal, and restart.go then has the call repeated.

// A tracer owns the thread that traces, since the kernel takes ptrace requests from that thread alone.
type tracer struct {
	jobs chan func()

	// atStep holds what to do for a thread that was resumed for one step. Only jobs use it.
	atStep map[int]func() resumption
}

// A resumption says how a stopped thread goes on. If then is set, the thread is resumed with stepRequest, and
// then is called at the stop that this brings about.
type resumption struct{ then func() resumption }

func newTracer() *tracer {
	// Attaching waits for an exec in the same process, which waits until we have reaped its other threads. The
	// reaper must therefore be able to queue their stops without waiting for the tracer.
	const queued = 1 << 12
	t := &tracer{jobs: make(chan func(), queued), atStep: make(map[int]func() resumption)}
	go func() {
		runtime.LockOSThread()
		for job := range t.jobs {
			job()
		}
	}()
	return t
}

// do runs a job on the tracer's thread, and waits for it.
func (t *tracer) do(job func()) {
	done := make(chan struct{})
	t.jobs <- func() { job(); close(done) }
	<-done
}

// sigaction traces the caller if it is installing a handler that would make trapped calls fail.
func (c *call) sigaction(sig unix.Signal, at pointer) error {
	const ignore, restart = 1, 0x10000000 // SIG_IGN and SA_RESTART
	switch sig {
	case unix.SIGSEGV, unix.SIGBUS, unix.SIGFPE, unix.SIGILL, unix.SIGTRAP, unix.SIGSYS:
		return errUnrelated // an instruction raises these, so they never come during a call
	}
	var action struct{ handler, flags uint64 }
	if c.Read(abi.Bytes(&action), at) == nil && action.handler > ignore && action.flags&restart == 0 {
		c.trace()
	}
	return errUnrelated
}

// trace attaches to the threads of the caller's process, unless the caller has a tracer.
func (c *call) trace() {
	if c.report("status").number("TracerPid", 10) != 0 {
		return
	}
	const options = unix.PTRACE_O_TRACECLONE | unix.PTRACE_O_TRACEFORK | unix.PTRACE_O_TRACEVFORK |
		unix.PTRACE_O_TRACEEXEC | unix.PTRACE_O_TRACESYSGOOD
	c.tracer.do(func() {
		// A thread that is not yet traced may start another, so list them until a listing brings nothing new.
		for more := true; more; {
			more = false
			threads, _ := os.ReadDir(c.proc("task")) // it fails if the caller has been killed
			for _, thread := range threads {
				id, _ := strconv.Atoi(thread.Name())
				more = !c.debuggers.wants(id) && ptrace(unix.PTRACE_SEIZE, id, options) == nil || more
			}
		}
	})
	if c.report("status").number("TracerPid", 10) == 0 {
		c.Log.Warn("cannot trace a process, so its signals may make calls fail with EINTR", zap.Uint32("thread", c.thread))
	}
}

// changed takes the news that a child or a traced thread has stopped or ended.
func (s *supervisor) changed(thread int, status unix.WaitStatus) {
	s.tracer.jobs <- func() {
		then := s.tracer.atStep[thread]
		if delete(s.tracer.atStep, thread); status.Stopped() {
			s.resume(thread, status, then)
		}
	}
}

// resume lets a stopped thread go on as if it were not traced.
func (s *supervisor) resume(thread int, status unix.WaitStatus, then func() resumption) {
	event, sig := int(status>>16), status.StopSignal()
	jobControl := event == unix.PTRACE_EVENT_STOP && sig != unix.SIGTRAP
	stepped := then != nil && event == 0 && sig == stepSignal
	if event != 0 || stepped {
		sig = 0 // the stop is not for a signal that has yet to be delivered
	}
	var how resumption
	if stepped {
		how = then()
	} else if how = s.restart(thread, sig); how.then == nil {
		how.then = then // another signal has come before the step
	}
	request := unix.PTRACE_CONT
	switch {
	case event == unix.PTRACE_EVENT_EXEC, !stepped && s.debuggers.wants(thread): // exec removes all handlers
		request = unix.PTRACE_DETACH
	case jobControl:
		request = unix.PTRACE_LISTEN
	case how.then != nil:
		request, s.tracer.atStep[thread] = stepRequest, how.then
	}
	_ = ptrace(request, thread, uintptr(sig)) // it fails if the thread has been killed
}
