//go:build linux && (amd64 || arm64)

package supervisor

import (
	"errors"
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

// debuggers records which threads the program's tracers have asked for. We leave such a thread alone until its
// debugger detaches or ends, and trace it from its next trapped call on.
type debuggers struct {
	mu      sync.Mutex
	of      map[int]int // the debugger's thread, or 0 once it has detached, by the thread that it asked for
	sweepAt int
}

func exists(thread int) bool { return thread > 0 && !errors.Is(unix.Kill(thread, 0), unix.ESRCH) }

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

// hasLeft reports, once, that a thread's debugger has detached or ended.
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

// interrupt makes a thread stop, if we trace it, and reports whether we do. The thread then goes on as how says.
func (t *tracer) interrupt(thread int, how resumption) (traced bool) {
	t.do(func() {
		if traced = ptrace(unix.PTRACE_INTERRUPT, thread, 0) == nil; traced && how.then != nil {
			t.atStep[thread] = how
		}
	})
	return traced
}

// debug handles a call of ptrace.
func (c *call) debug(request uint64, target int, sig unix.Signal) error {
	switch c.stepAside(); request {
	case unix.PTRACE_TRACEME:
		return c.traceMe()
	case unix.PTRACE_ATTACH, unix.PTRACE_SEIZE:
		return c.attach(target)
	case unix.PTRACE_DETACH:
		c.debuggers.add(c.findThread(target), 0)
		return errUnrelated
	}
	return c.deliver(target, sig)
}

// traceMe handles PTRACE_TRACEME. We can detach from the caller only once it has left this call.
func (c *call) traceMe() error {
	c.debuggers.add(int(c.thread), int(c.report("status").number("PPid", 10)))
	if c.tracer.interrupt(int(c.thread), resumption{}) {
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
	for c.tracer.interrupt(target, resumption{}) && readReport(proc(target, "status")).state() != zombie {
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
