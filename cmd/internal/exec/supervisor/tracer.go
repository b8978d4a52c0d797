//go:build linux && (amd64 || arm64)

package supervisor

import (
	"os"
	"runtime"
	"strconv"
	"sync"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/goroce/roce/cmd/internal/exec/abi"
)

// This file keeps signals from failing the calls that we trap.
//
// A signal interrupts a trapped call until we have received it. The kernel restarts the call, unless the
// signal's handler lacks SA_RESTART: then even a stat or a munmap fails with EINTR. No seccomp flag prevents
// that. So we trace each process that installs such a handler, and its children until they call exec. A traced
// thread stops before it handles a signal, and restart.go then has the call repeated.

// A tracer owns the thread that traces, since the kernel takes ptrace requests from that thread alone.
type tracer struct {
	// These hold what to do for a thread that was resumed for one step, and for one that has been asked to stop.
	// Only jobs use them.
	atStep map[int]resumption
	atStop map[int]func() resumption

	mu     sync.Mutex // guards what follows
	thread int
	jobs   []func()
}

// A resumption says how a stopped thread goes on. If then is set, the thread takes one step, and then is called at
// the stop that ends it. That is the next entry to a system call, or exit from one.
type resumption struct {
	then       func() resumption
	singleStep bool // the step ends after one instruction instead, or before the first of a signal's handler
}

// step returns the request that resumes the thread for its step, and the signal that it then stops with.
func (r resumption) step() (request int, sig unix.Signal) {
	if r.singleStep {
		return unix.PTRACE_SINGLESTEP, unix.SIGTRAP
	}
	return unix.PTRACE_SYSCALL, unix.SIGTRAP | 0x80
}

// run calls reap for each SIGCHLD that reaches its thread, and runs the jobs. It never returns.
//
// The kernel sends the SIGCHLD for a stop to this thread, if it is waiting. That is several times as quick as
// the way through os/signal, and a program whose timer is quicker than its stops would never get on.
func (t *tracer) run(reap func()) {
	runtime.LockOSThread()
	set := unix.Sigset_t{Val: [16]uint64{uint64(setOf(unix.SIGCHLD))}}
	_ = unix.PthreadSigmask(unix.SIG_BLOCK, &set, nil) // cannot fail
	for thread := unix.Gettid(); ; awaitSignal(&set) {
		reap()
		t.mu.Lock()
		jobs := t.jobs
		t.thread, t.jobs = thread, nil
		t.mu.Unlock()
		for _, job := range jobs {
			job()
		}
	}
}

// add queues a job for the tracer's thread.
func (t *tracer) add(job func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.jobs = append(t.jobs, job); t.thread != unix.Gettid() {
		_ = unix.Tgkill(os.Getpid(), t.thread, unix.SIGCHLD) // it fails until run has begun
	}
}

// do runs a job on the tracer's thread, and waits for it.
func (t *tracer) do(job func()) {
	done := make(chan struct{})
	t.add(func() { job(); close(done) })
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
	c.stepAside()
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
	s.tracer.add(func() {
		earlier, atStop := s.tracer.atStep[thread], s.tracer.atStop[thread]
		delete(s.tracer.atStop, thread)
		if delete(s.tracer.atStep, thread); status.Stopped() {
			s.resume(thread, status, earlier, atStop)
		} else {
			s.interrupted.Delete(uint32(thread))
		}
	})
}

// resume lets a stopped thread go on as if it were not traced.
func (s *supervisor) resume(thread int, status unix.WaitStatus, earlier resumption, atStop func() resumption) {
	event, sig := int(status>>16), status.StopSignal()
	jobControl := event == unix.PTRACE_EVENT_STOP && sig != unix.SIGTRAP
	_, endOfStep := earlier.step()
	stepped := earlier.then != nil && event == 0 && sig == endOfStep
	if event != 0 || stepped {
		sig = 0 // the stop is not for a signal that has yet to be delivered
	}
	leaves := event == unix.PTRACE_EVENT_EXEC || !stepped && s.debuggers.wants(thread) // exec removes all handlers
	var how resumption
	switch {
	case stepped:
		how = earlier.then()
	case atStop != nil && !leaves:
		how = atStop()
	default:
		if how = s.restart(thread, sig); how.then == nil {
			how = earlier // this stop has come before the step
		}
	}
	request := unix.PTRACE_CONT
	switch {
	case leaves:
		request = unix.PTRACE_DETACH
	case jobControl:
		request, s.tracer.atStep[thread] = unix.PTRACE_LISTEN, how
	case how.then != nil:
		request, _ = how.step()
		s.tracer.atStep[thread] = how
	}
	_ = ptrace(request, thread, uintptr(sig)) // it fails if the thread has been killed
}
