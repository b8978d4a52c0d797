//go:build linux && (amd64 || arm64)

package supervisor

import (
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/goroce/roce/cmd/internal/exec/child"
)

// This file keeps track of the descriptors that programs hold.
//
// We learn from the kernel when a file is closed everywhere, and not from the programs' calls. A pipe then has no
// reader left. Each opening of shared memory holds a shared flock, which the kernel drops with the opening's last
// descriptor and mapping, and we wait for an exclusive one.

// maxContexts limits the files that are shared memory, because each takes a thread that waits for its flock.
const maxContexts = 2048

// maxFiles limits all files. Each takes a descriptor of ours, and some must be left to answer calls with.
func maxFiles(limit unix.Rlimit) int {
	const most, mostSpare = 1 << 17, 512
	n := int(min(limit.Max, most))
	return n - min(n/4, mostSpare)
}

type inode struct{ device, number uint64 }

type file struct {
	child.File
	device      *Device        // nil for a channel of events, or a socket
	netlinkPort *atomic.Uint32 // the address of a netlink socket
	inode       inode
	isMemory    bool
	duplicated  atomic.Bool
}

// cost returns how many descriptors we hold for f: its own, and for shared memory one to wait on.
func (f *file) cost() int {
	if f.isMemory {
		return 2
	}
	return 1
}

type files struct {
	// giving keeps two calls from choosing one descriptor number, and guards highest.
	giving  sync.Mutex
	highest int // the number that was last given beyond what select can watch

	mu                   sync.RWMutex
	open                 map[inode]*file
	recent               map[descriptor]child.Context // what each stood for at its last command, which spares a doorbell the look in /proc
	used, most, contexts int
}

type descriptor struct {
	thread uint32
	fd     int
}

func (fs *files) recall(d descriptor) child.Context {
	fs.mu.RLock()
	defer fs.mu.RUnlock()
	return fs.recent[d]
}

func (fs *files) remember(d descriptor, context child.Context) {
	const most = 1 << 12
	fs.mu.Lock()
	defer fs.mu.Unlock()
	if len(fs.recent) >= most {
		clear(fs.recent)
	}
	fs.recent[d] = context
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

func (c *call) openDevice(device *Device, closeOnExec bool) (fd int, err error) {
	c.stepAside()
	f, backing, err := device.Open(c)
	if err == nil {
		if fd, err = c.give(backing, &file{File: f, device: device}, closeOnExec); err != nil {
			f.Release()
		}
	}
	if err != nil {
		c.Log.Warn("cannot open "+device.Path, zap.Error(err))
	}
	return fd, err
}

func (c *call) Give(pipe *os.File, f child.File) (fd int, err error) {
	return c.give(pipe, &file{File: f}, true)
}

// give hands the caller a new opening of backing. It releases f once that opening and all its duplicates have
// been closed.
func (c *call) give(backing *os.File, f *file, closeOnExec bool) (fd int, err error) {
	if err := c.files.add(f, backing); err != nil {
		return 0, err
	}
	awaitClose := func() { awaitNoReader(backing) }
	if f.isMemory {
		watch, openErr := reopen(backing, unix.O_RDONLY)
		if openErr != nil {
			c.files.remove(f)
			return 0, openErr
		}
		awaitClose = func() { awaitNoLock(watch) }
	}
	if fd, err = c.share(backing, f, closeOnExec); err != nil {
		awaitClose() // which returns at once
		c.files.remove(f)
		return 0, err
	}
	open := &c.files // c is reused for other calls, so the goroutine must not use it
	go func() {
		awaitClose()
		f.Release()
		open.remove(f)
	}()
	return fd, nil
}

func awaitNoLock(watch *os.File) {
	defer watch.Close()
	for errors.Is(unix.Flock(int(watch.Fd()), unix.LOCK_EX), unix.EINTR) {
	}
}

// awaitNoReader waits in the runtime's poller, and so takes no thread.
func awaitNoReader(sink *os.File) {
	raw, _ := sink.SyscallConn() // fails only for a nil file
	_ = raw.Write(func(fd uintptr) bool {
		state := []unix.PollFd{{Fd: int32(fd)}}
		for _, err := unix.Poll(state, 0); errors.Is(err, unix.EINTR); _, err = unix.Poll(state, 0) {
		}
		return state[0].Revents&unix.POLLERR != 0
	})
}

// duplicate carries out dup and F_DUPFD for a device's descriptor. The kernel would choose a number below
// the reserved ones, and the filter would then miss the writes to the copy.
func (c *call) duplicate(fd int, least uint32, closeOnExec bool) (int, error) {
	f := c.lookUp(fd)
	if f == nil || f.device == nil || least > c.reserved {
		return 0, errUnrelated
	}
	f.duplicated.Store(true)
	original, err := openRaw(c.fdPath(fd), unix.O_PATH)
	if err != nil {
		return 0, err
	}
	defer original.Close()
	return c.share(original, f, closeOnExec)
}

// close tells a device that its one descriptor in a process is about to be closed.
func (c *call) close(fd int) {
	if f := c.lookUp(fd); f != nil && !f.duplicated.Load() {
		if context, is := f.File.(child.Context); is {
			context.Closing(c)
		}
	}
}

// share gives the caller a new opening of a file.
func (c *call) share(original *os.File, f *file, closeOnExec bool) (int, error) {
	mode := unix.O_RDONLY
	if f.isMemory {
		mode = unix.O_RDWR
	}
	opening, err := reopen(original, mode)
	if err != nil {
		return 0, err
	}
	defer opening.Close()
	if f.isMemory {
		if err := unix.Flock(int(opening.Fd()), unix.LOCK_SH|unix.LOCK_NB); err != nil {
			return 0, err
		}
		// A write that the filter misses must fail, and not pass for a command that was carried out. No write fits
		// at the greatest offset. A pipe is open only for reading.
		_, _ = opening.Seek(math.MaxInt64, io.SeekStart)
	}
	if f.device == nil {
		return c.listener.add(c.id, opening, -1, closeOnExec)
	}
	return c.addReserved(opening, closeOnExec)
}

// addReserved gives the caller a file under a number whose calls the filter traps. It searches downwards,
// because the kernel gives the lowest free numbers to the program's other threads.
func (c *call) addReserved(opening *os.File, closeOnExec bool) (int, error) {
	const farthest = 1 << 17 // the kernel's table of descriptors grows with the highest number
	var limit unix.Rlimit
	if err := unix.Prlimit(int(c.thread), unix.RLIMIT_NOFILE, nil, &limit); err != nil {
		limit.Cur = selectable // the process is another user's
	}
	end := int(min(limit.Cur, farthest))
	c.files.giving.Lock()
	defer c.files.giving.Unlock()
	isOpen := func(fd int) bool { return unix.Lstat(c.fdPath(fd), new(unix.Stat_t)) == nil }
	ranges := [][2]int{{min(end, selectable), int(c.reserved)}, {end, selectable}}
	if last := c.files.highest; last > 0 && isOpen(last) { // or a process with thousands would look at each again
		ranges = slices.Insert(ranges, 0, [2]int{min(end, last), selectable})
	}
	for _, r := range ranges {
		for fd := r[0] - 1; fd >= r[1]; fd-- {
			if isOpen(fd) {
				continue
			}
			if fd >= selectable {
				c.files.highest = fd
			}
			return c.listener.add(c.id, opening, fd, closeOnExec)
		}
	}
	return 0, child.Refuse(unix.EMFILE, "the process has no free descriptor from %d up to its limit of %d", c.reserved, end)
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

// add records f, for which the program will get an opening of backing.
func (fs *files) add(f *file, backing *os.File) error {
	var info unix.Stat_t
	_ = unix.Fstat(int(backing.Fd()), &info) // cannot fail on an open file
	f.inode, f.isMemory = inode{info.Dev, info.Ino}, info.Mode&unix.S_IFMT == unix.S_IFREG
	fs.mu.Lock()
	defer fs.mu.Unlock()
	switch {
	case fs.used+f.cost() > fs.most:
		return child.Refuse(unix.ENFILE, "the programs have %d contexts and channels open; raise ulimit -Hn for more", len(fs.open))
	case !f.isMemory:
	case fs.contexts >= maxContexts:
		return child.Refuse(unix.ENFILE, "the programs have %d contexts open", maxContexts)
	default:
		fs.contexts++
	}
	fs.open[f.inode], fs.used = f, fs.used+f.cost()
	return nil
}

func (fs *files) remove(f *file) {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	if fs.open[f.inode] == f { // a new file may have the number of one that has just been released
		delete(fs.open, f.inode)
	}
	if fs.used -= f.cost(); f.isMemory {
		fs.contexts--
	}
}

// awaitRelease returns once every file is released, which takes a moment after the last process has ended. It gives
// up on those that were passed to a process outside the job.
func (fs *files) awaitRelease() {
	const interval, patience = 200 * time.Microsecond, time.Second
	used := func() int {
		fs.mu.RLock()
		defer fs.mu.RUnlock()
		return fs.used
	}
	for start := time.Now(); used() > 0 && time.Since(start) < patience; {
		time.Sleep(interval)
	}
}
