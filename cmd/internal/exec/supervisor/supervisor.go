//go:build linux && (amd64 || arm64)

package supervisor

import (
	"errors"
	"io"
	"iter"
	"os"
	"sync"
	"sync/atomic"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/goroce/roce/cmd/internal/exec/child"
	"github.com/goroce/roce/cmd/internal/exec/sysfs"
)

// A Device is a character device.
type Device struct {
	Path         string
	Major, Minor uint32

	// Open opens the device. It also returns the real file behind the program's descriptor: memory that the
	// program can map, or a pipe that it can poll. The child.File owns that real file, and closes it.
	Open func(child.Caller) (child.File, *os.File, error)
}

// A Host is the devices that some of a job's processes see. It is safe for concurrent use.
type Host interface {
	// Tree returns the files that stand in for those of Linux, with an empty one in the place of each device.
	Tree() *sysfs.Tree

	// Device returns the device at a path, or nil.
	Device(path string) *Device

	// These answer a program's socket until it is closed.
	ServeNetlink(socket io.ReadWriter, port func() uint32)
	ServeControl(socket io.ReadWriter, pid int)
}

// A Config describes a job.
type Config struct {
	// HostOf returns the host of a process, which is the first of the sequence; its ancestors follow. If HostOf is nil,
	// the program gets no filter and so stays with the supervisor that this process has.
	HostOf func(lineage iter.Seq[int]) Host

	Trees string // the folder that has each host's tree in it, without links

	WatchesClose  bool // see [child.Context]
	KillLeftovers bool // end the processes that outlive the program

	Log  *zap.Logger
	Warn func(text string) // for what the user must hear of even without a log
}

type supervisor struct {
	Config
	listener   listener
	serving    atomic.Uint64 // the ID of the call that the server is answering, or 0
	lastCaller atomic.Uint32
	reserved   uint32 // see firstReserved
	files      files
	memories   memories

	rules     []rule
	tracer    tracer
	debuggers debuggers

	// interrupted holds each traced thread whose latest call was waiting for an event when a signal ended it.
	interrupted sync.Map

	hasRealDevices bool
	warnOnce       sync.Once
}

func (c *call) host() Host {
	return c.HostOf(func(yield func(int) bool) {
		for status := c.report("status"); ; status = readReport(proc(int(status.number("PPid", 10)), "status")) {
			if pid := int(status.number("Tgid", 10)); pid == 0 || pid == os.Getpid() || !yield(pid) {
				return
			}
		}
	})
}

// errUnrelated makes the kernel carry out a call as if it had not been trapped.
var errUnrelated = errors.New("the call is not about a device")

func (c *call) answer() response {
	c.interrupted.Delete(c.thread)
	if c.debuggers.hasLeft(int(c.thread)) {
		c.trace()
	}
	value, err := c.dispatch()
	switch {
	case err == nil:
		return response{id: c.id, value: int64(value)}
	case errors.Is(err, errUnrelated):
		return response{id: c.id, flags: unix.SECCOMP_USER_NOTIF_FLAG_CONTINUE}
	}
	return response{id: c.id, errno: -int32(child.Errno(err))}
}

func (c *call) dispatch() (value int, err error) {
	switch a := &c.args; c.call {
	case unix.SYS_WRITE:
		return c.write(c.fd(), pointer(a[1]), int(a[2]))
	case unix.SYS_FSTAT:
		return 0, c.fstat(c.fd(), pointer(a[1]))
	case unix.SYS_GETCWD:
		return c.getcwd(pointer(a[0]), a[1])
	case unix.SYS_SOCKET:
		return c.openNetlink(int(int32(a[1])))
	case unix.SYS_BIND, unix.SYS_GETSOCKNAME, unix.SYS_SETSOCKOPT:
		return 0, c.onNetlink()
	case unix.SYS_CLOSE:
		c.close(c.fd())
	case unix.SYS_DUP:
		return c.duplicate(c.fd(), 0, false)
	case unix.SYS_FCNTL:
		return c.duplicate(c.fd(), uint32(a[2]), uint32(a[1]) == unix.F_DUPFD_CLOEXEC)
	case unix.SYS_MUNMAP, unix.SYS_MMAP, unix.SYS_MREMAP, unix.SYS_REMAP_FILE_PAGES, unix.SYS_MADVISE, unix.SYS_BRK, unix.SYS_SHMAT, unix.SYS_SHMDT:
		c.unmap()
	case unix.SYS_EXECVE, unix.SYS_EXECVEAT:
		c.memories.exec(int(c.thread))
	case unix.SYS_RT_SIGACTION:
		return 0, c.sigaction(unix.Signal(int32(a[0])), pointer(a[1]))
	case unix.SYS_PRCTL:
		c.trace() // once the process is not dumpable, we can neither see its handlers nor attach
	case unix.SYS_PTRACE:
		return 0, c.debug(a[0], int(int32(a[1])), unix.Signal(uint8(a[3])))
	default:
		l := c.lookup()
		return c.follow(&l)
	}
	return 0, errUnrelated
}

// write hands a command to its device.
func (c *call) write(fd int, from pointer, n int) (int, error) {
	if n < 0 || n > longestCommand { // the filter has checked only the low 32 bits
		return 0, errUnrelated
	}
	command, key := c.buffer[:n], descriptor{c.thread, fd}
	read, _ := readProcess(int(c.thread), command, from)
	if context := c.files.recall(key); read == n && context != nil {
		if rung, err := context.Ring(c, command); rung {
			return n, err
		}
	}
	f := c.lookUp(fd)
	switch {
	case f == nil || f.device == nil:
		return 0, errUnrelated
	case read < n || !c.listener.isWaiting(c.id):
		return 0, unix.EFAULT
	}
	if context, is := f.File.(child.Context); is {
		c.files.remember(key, context)
		if rung, err := context.Ring(c, command); rung {
			return n, err
		}
	}
	c.stepAside()
	err := f.Write(c, command)
	c.listener.settle(c.id)
	return n, err
}
