//go:build linux && (amd64 || arm64)

package supervisor

import (
	"errors"
	"os"
	"sync"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/goroce/roce/cmd/internal/exec/child"
)

// A Device is a character device.
type Device struct {
	Path         string
	Major, Minor uint32

	// Open opens the device. It also returns the real file behind the program's descriptor: memory that the
	// program can map, or a pipe that it can poll. The child.File owns that real file, and closes it.
	Open func() (child.File, *os.File, error)
}

// A Config describes the devices and files to emulate.
type Config struct {
	Devices []Device

	// Paths that begin with one of the Prefixes are looked up under Tree, and are read-only. Tree has an
	// empty file in the place of each device.
	Prefixes []string
	Tree     *os.Root

	Log  *zap.Logger
	Warn func(text string) // for what the user must hear of even without a log
}

// servers is how many calls are handled at once, apart from those that wait for an event. Having several
// keeps one program's long command from holding up the other programs. More would hardly get a processor.
const servers = 4

type supervisor struct {
	Config
	listener listener
	reserved uint32 // see firstReserved
	files    files
	memories memories

	rules     []rule
	tracer    tracer
	debuggers debuggers

	// interrupted holds each traced thread whose latest call was waiting for an event when a signal ended it.
	interrupted sync.Map

	hasRealDevices bool
	warnOnce       sync.Once
}

// serve answers calls. If a call has to wait for an event, Wait starts another goroutine to serve in this
// one's place, and serve returns after answering that call.
func (s *supervisor) serve() {
	for c := (&call{supervisor: s}); !c.replaced; {
		switch err := s.listener.receive(&c.notification); {
		case err == nil:
			s.listener.respond(c.answer())
		case !errors.Is(err, unix.ENOENT): // ENOENT means that the thread was interrupted meanwhile
			s.Warn("cannot receive the program's system calls: " + err.Error())
			return
		case s.listener.isUnused(): // from now on, receive fails at once
			return
		}
	}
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
	case unix.SYS_OPENAT:
		return c.open(pointer(a[1]), int(int32(a[2])))
	case sysOpen:
		return c.open(pointer(a[0]), int(int32(a[1])))
	case unix.SYS_NEWFSTATAT:
		if c.fd() != unix.AT_FDCWD {
			return 0, c.statAt(c.fd(), pointer(a[1]), pointer(a[2]))
		}
		return 0, c.stat(pointer(a[1]), pointer(a[2]))
	case sysStat:
		return 0, c.stat(pointer(a[0]), pointer(a[1]))
	case unix.SYS_STATX:
		return 0, c.statx(pointer(a[1]), int(uint32(a[3])), pointer(a[4]))
	case unix.SYS_FSTAT:
		return 0, c.fstat(c.fd(), pointer(a[1]))
	case unix.SYS_FACCESSAT:
		return 0, c.access(pointer(a[1]))
	case sysAccess:
		return 0, c.access(pointer(a[0]))
	case unix.SYS_DUP:
		return c.duplicate(c.fd(), 0, false)
	case unix.SYS_FCNTL:
		return c.duplicate(c.fd(), uint32(a[2]), uint32(a[1]) == unix.F_DUPFD_CLOEXEC)
	case unix.SYS_MUNMAP, unix.SYS_MMAP, unix.SYS_MREMAP, unix.SYS_REMAP_FILE_PAGES, unix.SYS_MADVISE, unix.SYS_BRK, unix.SYS_SHMAT, unix.SYS_SHMDT:
		c.unmap()
	case unix.SYS_RT_SIGACTION:
		return 0, c.sigaction(unix.Signal(int32(a[0])), pointer(a[1]))
	case unix.SYS_PRCTL:
		c.trace() // once the process is not dumpable, we can neither see its handlers nor attach
	case unix.SYS_PTRACE:
		return 0, c.debug(a[0], int(int32(a[1])), unix.Signal(uint8(a[3])))
	}
	return 0, errUnrelated
}

// write hands a command to its device.
func (c *call) write(fd int, from pointer, n int) (int, error) {
	f := c.lookUp(fd)
	if f == nil || f.device == nil {
		return 0, errUnrelated
	}
	if n < 0 || n > longestCommand { // the filter has checked only the low 32 bits
		return 0, unix.EINVAL
	}
	command := c.buffer[:n]
	if err := c.Read(command, from); err != nil {
		return 0, err
	}
	c.mayRepeat = false
	err := f.Write(c, command)
	if !c.mayRepeat {
		c.listener.settle(c.id)
	}
	return n, err
}
