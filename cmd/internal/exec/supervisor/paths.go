//go:build linux && (amd64 || arm64)

package supervisor

import (
	"errors"
	"fmt"
	"os"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/goroce/roce/cmd/internal/exec/abi"
	"github.com/goroce/roce/cmd/internal/exec/control"
)

// This file answers the calls that name a path.

// A lookup is such a call, in the most general of its forms.
type lookup struct {
	answer func(*call, *lookup, *place) (int, error)

	folder int // where a relative path starts
	path   pointer
	at     uint32 // AT_ flags
	how    int    // an open's flags, the rights to check, or statx's mask
	result pointer
	room   int // for the result, if its length varies
}

// pathCalls lists the numbers that [call.lookup] knows. Those that this architecture lacks are negative.
var pathCalls = []int32{
	sysOpen, sysCreat, unix.SYS_OPENAT, unix.SYS_OPENAT2, sysStat, sysLstat, unix.SYS_NEWFSTATAT, unix.SYS_STATX, unix.SYS_STATFS,
	sysAccess, unix.SYS_FACCESSAT, unix.SYS_FACCESSAT2, sysReadlink, unix.SYS_READLINKAT, unix.SYS_CHDIR,
	unix.SYS_GETXATTR, unix.SYS_LGETXATTR, unix.SYS_LISTXATTR, unix.SYS_LLISTXATTR,
}

// lookup takes the call apart. If it names no path, the result has no answer.
func (c *call) lookup() (l lookup) {
	a := c.args[:]
	switch l.folder = unix.AT_FDCWD; c.call {
	case unix.SYS_OPENAT, unix.SYS_OPENAT2, unix.SYS_NEWFSTATAT, unix.SYS_STATX, unix.SYS_FACCESSAT, unix.SYS_FACCESSAT2, unix.SYS_READLINKAT:
		l.folder, a = c.fd(), a[1:]
	case sysLstat, unix.SYS_LGETXATTR, unix.SYS_LLISTXATTR:
		l.at = unix.AT_SYMLINK_NOFOLLOW
	}
	switch l.path = pointer(a[0]); c.call {
	case sysOpen, unix.SYS_OPENAT:
		l.opens(a[1])
	case sysCreat:
		l.opens(unix.O_CREAT | unix.O_WRONLY | unix.O_TRUNC)
	case unix.SYS_OPENAT2:
		var flags uint64
		_, _ = readProcess(int(c.thread), abi.Bytes(&flags), pointer(a[1])) // what cannot be read stays zero
		l.opens(flags)
	case sysStat, sysLstat:
		l.answer, l.result = (*call).stat, pointer(a[1])
	case unix.SYS_NEWFSTATAT:
		l.answer, l.result, l.at = (*call).stat, pointer(a[1]), uint32(a[2])
	case unix.SYS_STATX:
		l.answer, l.at, l.how, l.result = (*call).statx, uint32(a[1]), int(uint32(a[2])), pointer(a[3])
	case unix.SYS_STATFS:
		l.answer, l.result = (*call).statfs, pointer(a[1])
	case sysAccess, unix.SYS_FACCESSAT:
		l.answer, l.how = (*call).access, int(int32(a[1]))
	case unix.SYS_FACCESSAT2:
		l.answer, l.how, l.at = (*call).access, int(int32(a[1])), uint32(a[2])
	case sysReadlink, unix.SYS_READLINKAT:
		l.answer, l.result, l.room, l.at = (*call).readlink, pointer(a[1]), int(int32(a[2])), unix.AT_SYMLINK_NOFOLLOW
	case unix.SYS_CHDIR:
		l.answer = (*call).chdir
	case unix.SYS_GETXATTR, unix.SYS_LGETXATTR:
		l.answer = func(*call, *lookup, *place) (int, error) { return 0, unix.ENODATA }
	case unix.SYS_LISTXATTR, unix.SYS_LLISTXATTR:
		l.answer = func(*call, *lookup, *place) (int, error) { return 0, nil }
	}
	return l
}

func (l *lookup) opens(flags uint64) {
	if l.answer, l.how = (*call).open, int(int32(flags)); l.how&unix.O_NOFOLLOW != 0 {
		l.at = unix.AT_SYMLINK_NOFOLLOW
	}
}

func (c *call) isOpen() bool {
	return c.call == sysOpen || c.call == sysCreat || c.call == unix.SYS_OPENAT || c.call == unix.SYS_OPENAT2
}

// follow answers a lookup, if its path leads through the tree.
func (c *call) follow(l *lookup) (int, error) {
	text, err := c.readPath(l.path)
	switch {
	case c.call == unix.SYS_NEWFSTATAT && l.at&unix.AT_EMPTY_PATH != 0 && text == "" && l.folder != unix.AT_FDCWD:
		return 0, c.fstat(l.folder, l.result) // glibc implements fstat that way
	case errors.Is(err, errUnreadable) && c.isOpen() && l.how&^largeFile == deviceFlags:
		return 0, c.openUnseen()
	case err != nil || text == "":
		return 0, errUnrelated
	case text == control.Path && c.isOpen():
		return c.openControl()
	}
	p, err := c.resolve(l.folder, text, l.at&unix.AT_SYMLINK_NOFOLLOW == 0)
	if err != nil {
		return 0, err
	}
	return l.answer(c, l, p)
}

func (c *call) noteMissing(name string) {
	c.Log.Info("a program looks for a file that the devices lack", zap.String("path", name))
}

func (c *call) open(l *lookup, p *place) (fd int, err error) {
	onlyPath, closeOnExec := l.how&unix.O_PATH != 0, l.how&unix.O_CLOEXEC != 0
	writes := !onlyPath && l.how&(unix.O_ACCMODE|unix.O_TRUNC) != 0
	switch {
	case l.how&(unix.O_CREAT|unix.O_EXCL) == unix.O_CREAT|unix.O_EXCL:
		return 0, unix.EEXIST
	case p.is(unix.S_IFLNK) && !onlyPath:
		return 0, unix.ELOOP
	case l.how&unix.O_DIRECTORY != 0 && !p.is(unix.S_IFDIR):
		return 0, unix.ENOTDIR
	case p.device != nil && !onlyPath:
		return c.openDevice(p.device, closeOnExec)
	case writes && p.is(unix.S_IFDIR):
		return 0, unix.EISDIR
	case writes:
		return 0, unix.EACCES
	}
	p.host.Tree().Opening(p.name)
	file, err := openRaw(p.real, unix.O_RDONLY|unix.O_NONBLOCK) // the kernel hands over no O_PATH file
	if err != nil {
		return 0, err
	}
	defer file.Close()
	return c.listener.add(c.id, file, -1, closeOnExec)
}

// openUnseen answers an open that is like the libraries', by a process whose memory we cannot read, so that the
// path is unknown. If the host has real devices, the path could name one, and the call is refused.
func (c *call) openUnseen() error {
	why := fmt.Sprintf("process %d is not dumpable, or has another user, and so cannot have the device", c.thread)
	if !c.hasRealDevices {
		c.Log.Debug(why)
		return errUnrelated
	}
	c.warnOnce.Do(func() { c.Warn(why + "; it may open nothing for reading and writing, since that could be a real one") })
	return unix.EACCES
}

func (*call) access(l *lookup, p *place) (int, error) {
	const rights = unix.R_OK | unix.W_OK | unix.X_OK
	switch {
	case l.how&^rights != 0:
		return 0, unix.EINVAL
	case l.how&^int(p.info.Mode&rights) != 0: // those of other users
		return 0, unix.EACCES
	}
	return 0, nil
}

func (c *call) stat(l *lookup, p *place) (int, error) {
	return 0, c.Write(abi.Bytes(&p.info), l.result)
}

func (c *call) statx(l *lookup, p *place) (int, error) {
	var info unix.Statx_t
	if err := unix.Statx(unix.AT_FDCWD, p.real, unix.AT_SYMLINK_NOFOLLOW, l.how, &info); err != nil {
		return 0, err
	}
	info.Mode, info.Uid, info.Gid, info.Size = uint16(p.info.Mode), p.info.Uid, p.info.Gid, uint64(p.info.Size)
	info.Rdev_major, info.Rdev_minor = unix.Major(p.info.Rdev), unix.Minor(p.info.Rdev)
	return 0, c.Write(abi.Bytes(&info), l.result)
}

func (c *call) statfs(l *lookup, p *place) (int, error) {
	var info unix.Statfs_t
	if err := unix.Statfs(p.real, &info); err != nil {
		return 0, err
	}
	return 0, c.Write(abi.Bytes(&info), l.result)
}

func (c *call) readlink(l *lookup, p *place) (int, error) {
	if !p.is(unix.S_IFLNK) || l.room <= 0 {
		return 0, unix.EINVAL
	}
	target, err := os.Readlink(p.real)
	if err != nil {
		return 0, err
	}
	n := min(len(target), l.room)
	return n, c.Write([]byte(target[:n]), l.result)
}

func (c *call) getcwd(result pointer, room uint64) (int, error) {
	name, inTree := c.folder(unix.AT_FDCWD)
	switch {
	case !inTree:
		return 0, errUnrelated
	case uint64(len(name)) >= room:
		return 0, unix.ERANGE
	}
	return len(name) + 1, c.Write([]byte(name+"\x00"), result)
}

func (c *call) fstat(fd int, result pointer) error {
	f := c.lookUp(fd)
	if f == nil || f.device == nil {
		return errUnrelated
	}
	info := unix.Stat_t{Dev: f.inode.device, Ino: f.inode.number, Nlink: 1}
	f.device.describe(&info)
	return c.Write(abi.Bytes(&info), result)
}
