//go:build linux && (amd64 || arm64)

package supervisor

import (
	"path"

	"golang.org/x/sys/unix"
)

// This file decides which interrupted calls are repeated. The files for each architecture do the repeating.

// These errors are the kernel's own. On the way back from a call, a thread with a signal to handle turns them
// into EINTR or repeats the call. Any other thread would show the raw number to the program.
const (
	errRestart          unix.Errno = 512 // ERESTARTSYS: unless the handler lacks SA_RESTART
	errRestartAlways    unix.Errno = 513 // ERESTARTNOINTR
	errRestartUnhandled unix.Errno = 514 // ERESTARTNOHAND: unless a handler runs
)

// isSpurious reports whether only the filter has let a signal's handler interrupt a call. If the call would block
// even without us, the program may rely on the interruption.
func (s *supervisor) isSpurious(n notification, sig unix.Signal) bool {
	if sig == 0 || !isTrapped(s.rules, &n) || readReport(proc(int(n.thread), "status")).signals("SigCgt")&setOf(sig) == 0 {
		return false
	}
	_, waited := s.interrupted.LoadAndDelete(n.thread)
	switch c := (&call{supervisor: s, notification: n}); {
	case c.isOpen():
		return !c.opensFIFO(c.lookup())
	case n.call == unix.SYS_WRITE:
		if f := c.lookUp(c.fd()); f == nil || f.device == nil {
			return !c.writeBlocks()
		}
		return !waited
	}
	return true
}

// opensFIFO reports whether an open has to wait for the other end of a named pipe.
func (c *call) opensFIFO(l lookup) bool {
	if l.how&(unix.O_RDWR|unix.O_NONBLOCK|unix.O_PATH) != 0 {
		return false
	}
	text, _ := c.readPath(l.path) // what cannot be read stays empty
	name := c.folderLink(l.folder) + "/" + text
	if path.IsAbs(text) {
		name = c.proc("root") + text
	}
	var info unix.Stat_t
	var system unix.Statfs_t
	return unix.Stat(name, &info) == nil && info.Mode&unix.S_IFMT == unix.S_IFIFO &&
		unix.Statfs(name, &system) == nil && system.Type != unix.PIPEFS_MAGIC
}

// writeBlocks reports whether a write to one of the program's own files may have to wait for room.
func (c *call) writeBlocks() bool {
	var info unix.Stat_t
	if c.isNonblocking() || unix.Stat(c.fdPath(c.fd()), &info) == nil && info.Mode&unix.S_IFMT == unix.S_IFREG {
		return false
	}
	process, err := unix.PidfdOpen(int(c.report("status").number("Tgid", 10)), 0)
	if err != nil {
		return true
	}
	defer unix.Close(process)
	fd, err := unix.PidfdGetfd(process, c.fd(), 0) // which a container may forbid
	if err != nil {
		return true
	}
	defer unix.Close(fd)
	ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLOUT}}, 0)
	return ready <= 0
}

// A signalSet has a bit for each signal, as the kernel's sets do.
type signalSet uint64

func setOf(sig unix.Signal) signalSet { return 1 << (sig - 1) }

func (r report) signals(name string) signalSet { return signalSet(r.number(name, 16)) }
