//go:build linux && (amd64 || arm64)

package supervisor

import (
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"strconv"
	"sync"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/goroce/roce/cmd/internal/exec/child"
)

// This file keeps track of the descriptors that programs hold.
//
// Neither close nor exit is trapped. Instead, each opening of a file that we give to a program holds a shared
// flock, which the kernel drops when the opening's last descriptor and mapping are gone. We wait for an
// exclusive flock on the same file, and getting it tells us that the file is closed everywhere.

// maxFiles limits the open files, because each takes a thread that waits for its flock.
const maxFiles = 2048

type inode struct{ device, number uint64 }

type file struct {
	child.File
	device *Device // nil for a channel of events
	inode  inode
}

type files struct {
	// giving keeps two calls from choosing one descriptor number.
	giving sync.Mutex

	mu   sync.RWMutex
	open map[inode]*file
}

func (c *call) fdPath(fd int) string { return c.proc("fd/" + strconv.Itoa(fd)) }

// lookUp returns what a descriptor of the caller stands for, or nil.
func (c *call) lookUp(fd int) *file {
	var info unix.Stat_t
	if unix.Stat(c.fdPath(fd), &info) != nil {
		return nil
	}
	c.files.mu.RLock()
	defer c.files.mu.RUnlock()
	return c.files.open[inode{info.Dev, info.Ino}]
}

func (c *call) File(fd int) child.File {
	if f := c.lookUp(fd); f != nil {
		return f.File
	}
	return nil
}

func (c *call) openDevice(device *Device) (fd int, err error) {
	f, backing, err := device.Open()
	if err == nil {
		if fd, err = c.give(backing, &file{File: f, device: device}); err != nil {
			f.Release()
		}
	}
	if err != nil {
		c.Log.Warn("cannot open "+device.Path, zap.Error(err))
	}
	return fd, err
}

func (c *call) Give(pipe *os.File, f child.File) (fd int, err error) {
	return c.give(pipe, &file{File: f})
}

// give hands the caller a new opening of backing. It releases f once that opening and all its duplicates have
// been closed.
func (c *call) give(backing *os.File, f *file) (fd int, err error) {
	c.files.giving.Lock()
	defer c.files.giving.Unlock()
	watch, err := reopen(backing, unix.O_RDONLY)
	if err != nil {
		return 0, err
	}
	var info unix.Stat_t
	_ = unix.Fstat(int(watch.Fd()), &info) // cannot fail on an open file
	f.inode = inode{info.Dev, info.Ino}
	if err = c.files.add(f); err == nil {
		fd, err = c.share(watch, f, 0, true)
	}
	if err != nil {
		c.files.remove(f)
		return 0, errors.Join(err, watch.Close())
	}
	open := &c.files // c is reused for other calls, so the goroutine must not use it
	go func() {
		defer watch.Close()
		for errors.Is(unix.Flock(int(watch.Fd()), unix.LOCK_EX), unix.EINTR) {
		}
		open.remove(f)
		f.Release()
	}()
	return fd, nil
}

// duplicate carries out dup and F_DUPFD for a device's descriptor. The kernel would choose a number outside
// the reserved ranges, and the filter would then miss the writes to the copy.
func (c *call) duplicate(fd int, least uint32, closeOnExec bool) (int, error) {
	f := c.lookUp(fd)
	if f == nil || f.device == nil || least > c.reserved[0].first {
		return 0, errUnrelated
	}
	c.files.giving.Lock()
	defer c.files.giving.Unlock()
	original, err := openRaw(c.fdPath(fd), unix.O_PATH)
	if err != nil {
		return 0, err
	}
	defer original.Close()
	return c.share(original, f, least, closeOnExec)
}

// share gives the caller a new opening of a file, which holds its own shared flock.
func (c *call) share(original *os.File, f *file, least uint32, closeOnExec bool) (int, error) {
	mode := unix.O_RDWR
	if info, err := original.Stat(); err == nil && info.Mode()&os.ModeNamedPipe != 0 {
		mode = unix.O_RDONLY
	}
	opening, err := reopen(original, mode)
	if err != nil {
		return 0, err
	}
	defer opening.Close()
	if err := unix.Flock(int(opening.Fd()), unix.LOCK_SH|unix.LOCK_NB); err != nil {
		return 0, err
	}
	// A write that the filter misses must fail, and not pass for a command that was carried out. No write fits
	// at the greatest offset. A pipe has no offset, but is open only for reading.
	_, _ = opening.Seek(math.MaxInt64, io.SeekStart)
	if f.device == nil {
		return c.listener.add(c.id, opening, -1, closeOnExec)
	}
	// Search downwards, because the kernel gives the lowest free numbers to the program's other threads.
	for _, r := range c.reserved {
		for fd := int(r.end) - 1; fd >= int(max(r.first, least)); fd-- {
			if unix.Lstat(c.fdPath(fd), new(unix.Stat_t)) == nil {
				continue
			}
			if got, err := c.listener.add(c.id, opening, fd, closeOnExec); !errors.Is(err, unix.EBADF) {
				return got, err // EBADF means that the number is over the process's limit
			}
		}
	}
	return 0, child.Refuse(unix.EMFILE, "the process has no free descriptor in the ranges %v", c.reserved)
}

func reopen(f *os.File, mode int) (*os.File, error) {
	return openRaw(fmt.Sprint("/proc/self/fd/", f.Fd()), mode|unix.O_NONBLOCK)
}

// openRaw is os.OpenFile, but keeps the file out of the runtime's poller.
func openRaw(name string, flags int) (*os.File, error) {
	fd, err := unix.Open(name, flags|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: name, Err: err}
	}
	_ = unix.SetNonblock(fd, false) // an O_PATH file has no such flag
	return os.NewFile(uintptr(fd), name), nil
}

func (fs *files) add(f *file) error {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	if len(fs.open) >= maxFiles {
		return child.Refuse(unix.ENFILE, "the programs have %d contexts and channels open", maxFiles)
	}
	fs.open[f.inode] = f
	return nil
}

func (fs *files) remove(f *file) {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	delete(fs.open, f.inode)
}
