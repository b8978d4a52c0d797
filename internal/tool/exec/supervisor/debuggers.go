//go:build linux && (amd64 || arm64)

package supervisor

import (
	"maps"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// This file makes way for the program's own tracers, such as gdb, strace and LeakSanitizer. A thread can have
// only one.

// debuggers records which threads the program's tracers have asked for. We leave such a thread alone for as
// long as its debugger lives.
type debuggers struct {
	mu      sync.Mutex
	of      map[int]int // the debugger's thread, by the thread that it asked for
	sweepAt int
}

func exists(thread int) bool { return unix.Kill(thread, 0) != unix.ESRCH } //nolint:errorlint // Kill returns a bare Errno

func (d *debuggers) add(thread, debugger int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if len(d.of) >= d.sweepAt {
		maps.DeleteFunc(d.of, func(thread, _ int) bool { return !exists(thread) })
		d.sweepAt = 2*len(d.of) + 1
	}
	d.of[thread] = debugger
}

func (d *debuggers) wants(thread int) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	debugger, asked := d.of[thread]
	return asked && exists(debugger)
}

// hasLeft reports, once, that a thread's debugger has ended.
func (d *debuggers) hasLeft(thread int) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	debugger, asked := d.of[thread]
	if !asked || exists(debugger) {
		return false
	}
	delete(d.of, thread)
	return true
}

// interrupt makes a thread stop, if we trace it, and reports whether we do.
func (t *tracer) interrupt(thread int) (traced bool) {
	t.do(func() { traced = ptrace(unix.PTRACE_INTERRUPT, thread, 0) == nil })
	return traced
}

// traceMe handles PTRACE_TRACEME. We can detach from the caller only once it has left this call.
func (c *call) traceMe() error {
	c.debuggers.add(int(c.thread), int(c.report("status").number("PPid", 10)))
	if c.tracer.interrupt(int(c.thread)) {
		return errRestartAlways
	}
	return errUnrelated
}

// attach holds PTRACE_ATTACH or PTRACE_SEIZE back until we have detached from its target.
func (c *call) attach(target int) error {
	if target = c.findThread(target); target <= 0 {
		return errUnrelated
	}
	c.debuggers.add(target, int(c.thread))
	// A zombie never stops, and the kernel lets nobody attach to it anyway.
	for c.tracer.interrupt(target) && readReport(proc(target, "status")).state() != zombie {
		if _, err := c.sleep(nil, time.Millisecond); err != nil {
			return err
		}
	}
	return errUnrelated
}

// findThread translates a thread's ID from the caller's PID namespace into ours. It returns 0 if there is no
// such thread.
func (c *call) findThread(id int) int {
	depth := len(strings.Fields(c.report("status").text("NSpid")))
	if depth <= 1 {
		return id
	}
	namespace, _ := os.Readlink(c.proc("ns/pid"))
	threads, _ := filepath.Glob("/proc/[0-9]*/task/[0-9]*") // the pattern is valid
	for _, thread := range threads {
		if theirs, _ := os.Readlink(thread + "/ns/pid"); theirs != namespace {
			continue
		}
		status := readReport(thread + "/status")
		if ids := strings.Fields(status.text("NSpid")); len(ids) == depth && ids[depth-1] == strconv.Itoa(id) {
			return int(status.number("Pid", 10))
		}
	}
	return 0
}
