//go:build linux && (amd64 || arm64)

package supervisor

import (
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/goroce/roce/cmd/internal/exec/child"
	"github.com/goroce/roce/cmd/internal/exec/sysfs"
)

// Check returns why this process could not supervise a program, and what to do about it.
func Check() error {
	if err := checkHost(); err != nil {
		return err
	}
	result := make(chan error)
	go onDoomedThread(func() {
		l, err := installFilter(compile(nil))
		if err == nil {
			err = unix.Close(int(l))
		}
		result <- err
	})
	return <-result
}

// onDoomedThread runs f on a thread that ends with the goroutine, so that no other goroutine inherits a
// filter, which cannot be removed. It avoids the main thread, because the Go runtime never ends that one.
func onDoomedThread(f func()) {
	runtime.LockOSThread()
	if unix.Gettid() != os.Getpid() {
		f()
		return
	}
	defer runtime.UnlockOSThread()
	done := make(chan struct{})
	go onDoomedThread(func() { close(done); f() })
	<-done
}

func checkHost() error {
	scope, _ := os.ReadFile("/proc/sys/kernel/yama/ptrace_scope") // a kernel without Yama lacks this file
	if err := checkYama(strings.TrimSpace(string(scope)), mayTraceAnybody()); err != nil {
		return err
	}
	if self, err := os.Readlink("/proc/self"); err != nil || self != strconv.Itoa(os.Getpid()) {
		return errors.New("/proc is missing or shows another PID namespace; mount one for this namespace")
	}
	if _, err := readProcess(os.Getpid(), []byte{0}, 0); !errors.Is(err, unix.EFAULT) {
		return fmt.Errorf("process_vm_readv is not available: %w; in a container, allow it and process_vm_writev", err)
	}
	_, err := firstReserved(inheritedLimit())
	return err
}

func checkYama(scope string, privileged bool) error {
	if scope == "3" || scope == "2" && !privileged {
		return fmt.Errorf("kernel.yama.ptrace_scope is %s, so no process may reach its child's memory; "+
			"set it to 1 with sysctl (from 3, that takes a reboot)", scope)
	}
	return nil
}

func mayTraceAnybody() bool {
	var sets [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
	return err == nil && sets[0].Effective&(1<<unix.CAP_SYS_PTRACE) != 0
}

// inheritedLimit restores the limit on open files that this process was started with, and returns it. The Go
// runtime raises the limit at start-up and does not expose the old value. It does restore that value before
// an exec, even an exec that fails.
func inheritedLimit() (limit unix.Rlimit) {
	_ = syscall.Exec("", nil, nil) // fails on purpose
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit)
	return limit
}

// Run runs this executable again with the same arguments and standard streams, so that it calls [Launch]. It
// waits until the program and all its descendants have ended, and returns the program's status. It forwards
// signals, and reaps every child of this process. It may be called only once.
func Run(cfg Config, env []string) (unix.WaitStatus, error) {
	if err := checkHost(); err != nil {
		return 0, err
	}
	limit := inheritedLimit()
	s := &supervisor{
		Config:   cfg,
		files:    files{open: make(map[inode]*file), recent: make(map[descriptor]child.Context), most: maxFiles(limit)},
		memories: memories{byPID: make(map[int]*memory)},
		tracer:   tracer{atStep: make(map[int]resumption), atStop: make(map[int]func() resumption)}, debuggers: debuggers{of: make(map[int]int)},
	}
	s.reserved, _ = firstReserved(limit) // checkHost has already checked for an error
	s.rules = rules(s.reserved, cfg.WatchesClose)
	_, err := os.Stat(filepath.Dir(sysfs.CMPath))
	s.hasRealDevices = err == nil
	// As a subreaper, this process adopts the program's orphans. They must stay our descendants, because the
	// Yama security module may let us access only the memory of descendants.
	if err := unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0); err != nil {
		return 0, os.NewSyscallError("prctl", err)
	}
	signals := make(chan os.Signal, len(forwarded))
	for _, sig := range forwarded {
		if !signal.Ignored(sig) { // an ignored signal, as under nohup, stays ignored for the program
			signal.Notify(signals, sig)
		}
	}
	defer signal.Stop(signals)
	if readReport("/proc/self/status").signals("SigIgn")&setOf(unix.SIGTSTP) == 0 { // signal.Ignored does not know
		stops := make(chan os.Signal, 1)
		signal.Notify(stops, unix.SIGTSTP)
		go s.followStops(stops)
	}
	first, err := s.start(env)
	if err != nil {
		return 0, err
	}
	_ = unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: limit.Max, Max: limit.Max}) // best effort
	askForShortSlices()
	defer s.files.awaitRelease()
	return s.await(first, signals), nil
}

// askForShortSlices asks the scheduler for short time slices, so that our threads pre-empt a busy-polling
// program as soon as they wake. This gives them no greater share of the processor, needs no privilege, and
// works from Linux 6.12. New threads and processes inherit the setting, so the program must be started first.
func askForShortSlices() {
	const shortest = 100 * time.Microsecond
	threads, _ := os.ReadDir("/proc/self/task") // a failure only costs speed
	for _, thread := range threads {
		id, _ := strconv.Atoi(thread.Name())
		if attr, err := unix.SchedGetAttr(id, 0); err == nil && attr.Policy == unix.SCHED_NORMAL {
			attr.Runtime = uint64(shortest)
			_ = unix.SchedSetAttr(id, attr, 0)
		}
	}
}

var forwarded = []os.Signal{unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGTERM, unix.SIGUSR1, unix.SIGUSR2, unix.SIGALRM, unix.SIGABRT}

// lingerNotice is how long other processes may outlive the program before the user is told why we still wait.
const lingerNotice = 3 * time.Second

// await reaps children and forwards signals until no child is left.
func (s *supervisor) await(first int, signals <-chan os.Signal) unix.WaitStatus {
	var result unix.WaitStatus
	var mu sync.Mutex // keeps a signal from going to a PID that has been reaped and perhaps reused
	over := make(chan unix.WaitStatus, 1)
	reap := func() {
		mu.Lock()
		defer mu.Unlock()
		for {
			var status unix.WaitStatus
			pid, err := unix.Wait4(-1, &status, unix.WNOHANG|unix.WALL, nil)
			if errors.Is(err, unix.ECHILD) && len(over) == 0 {
				over <- result
			}
			if pid <= 0 {
				return
			}
			if s.changed(pid, status); pid == first && !status.Stopped() {
				result, first = status, -1
				go s.followLeftovers(&mu)
			}
		}
	}
	// We get the signals that come while the tracer is busy. It may then be attaching to a process that is in
	// an exec, which waits until its other threads have been reaped.
	changed := make(chan os.Signal, 1)
	signal.Notify(changed, unix.SIGCHLD)
	defer signal.Stop(changed)
	go s.tracer.run(reap)
	for {
		select {
		case status := <-over:
			return status
		case <-changed:
			reap()
		case sig := <-signals:
			mu.Lock()
			forward(sig.(unix.Signal), first)
			mu.Unlock()
		}
	}
}

// followStops answers SIGTSTP by stopping this process once the program has stopped. Until then the program needs
// us: its handler may restore the terminal and then stop it, and must not do that after the job has been continued.
func (s *supervisor) followStops(stops <-chan os.Signal) {
	const interval, tries = 100 * time.Millisecond, 20
	isStopped := func(pid int) bool { return strings.EqualFold(readReport(proc(pid, "status")).state(), stopped) }
	for range stops {
		for try, done := 0, false; try < tries && !done; try++ {
			time.Sleep(interval)
			s.tracer.do(func() { // which first resumes the threads that have stopped only for the tracer
				if done = slices.ContainsFunc(children(), isStopped); done {
					_ = unix.Kill(os.Getpid(), unix.SIGSTOP) // cannot fail
				}
			})
		}
	}
}

// followLeftovers comes when the program has ended. The lock keeps children from being reaped.
func (s *supervisor) followLeftovers(reaping *sync.Mutex) {
	if !s.KillLeftovers {
		time.Sleep(lingerNotice)
		if left := children(); len(left) > 0 {
			s.Warn(fmt.Sprintf("the command has ended, but left processes that still need their supervisor: %v; --kill-leftovers ends them", left))
		}
		return
	}
	// The children of a process that ends become ours.
	const interval, grace = 20 * time.Millisecond, 2 * time.Second
	asked := make(map[int]bool)
	for start := time.Now(); ; time.Sleep(interval) {
		reaping.Lock()
		for _, pid := range children() {
			if time.Since(start) > grace {
				_ = unix.Kill(pid, unix.SIGKILL) // it may be ending
			} else if !asked[pid] {
				asked[pid] = true
				s.Log.Info("ending a process that the command has left", zap.Int("pid", pid))
				_ = errors.Join(unix.Kill(pid, unix.SIGTERM), unix.Kill(pid, unix.SIGCONT))
			}
		}
		reaping.Unlock()
	}
}

// forward sends a signal to the program, whose PID is first. Once the program has ended, first is negative,
// and the signal goes to the children that remain.
func forward(sig unix.Signal, first int) {
	targets := []int{first}
	if first < 0 {
		targets = children()
	}
	for _, pid := range targets {
		// The terminal sends SIGINT and SIGQUIT to the whole foreground group, so a program in that group has
		// already received them.
		if group, _ := unix.Getpgid(pid); first < 0 || sig != unix.SIGINT && sig != unix.SIGQUIT || group != foregroundGroup() {
			_ = unix.Kill(pid, sig) // it may be ending
		}
	}
}

// foregroundGroup returns the process group that has the terminal, or 0 without one.
func foregroundGroup() int {
	terminal, err := os.Open("/dev/tty")
	if err != nil {
		return 0
	}
	defer terminal.Close()
	group, _ := unix.IoctlGetUint32(int(terminal.Fd()), unix.TIOCGPGRP)
	return int(group)
}

func children() (pids []int) {
	names, _ := filepath.Glob("/proc/[0-9]*/status") // the pattern is valid
	for _, name := range names {
		if status := readReport(name); status.number("PPid", 10) == uint64(os.Getpid()) {
			pids = append(pids, int(status.number("Pid", 10)))
		}
	}
	return pids
}

// DieOf ends this process with sig, without a core file. It returns if the signal does not end the process.
func DieOf(sig unix.Signal) {
	_ = unix.Setrlimit(unix.RLIMIT_CORE, &unix.Rlimit{})
	restoreDefault(sig)
	runtime.LockOSThread()
	_ = unix.Tgkill(os.Getpid(), unix.Gettid(), sig)
}
