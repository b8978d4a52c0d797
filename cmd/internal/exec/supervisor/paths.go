//go:build linux && (amd64 || arm64)

package supervisor

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/goroce/roce/cmd/internal/exec/abi"
)

// This file answers the calls that name a path.

// errUnreadable is errUnrelated for a process that does not let us see its memory.
var errUnreadable = fmt.Errorf("%w, as far as can be told", errUnrelated)

// path reads the path that a call names. It fails unless the path begins with one of the Prefixes.
func (c *call) path(at pointer) (string, error) {
	const longest = 256
	n, err := readProcess(int(c.thread), c.buffer[:longest], at)
	if errors.Is(err, unix.EPERM) {
		return "", errUnreadable
	}
	text, _, ended := bytes.Cut(c.buffer[:max(n, 0)], []byte{0})
	if !ended {
		return "", errUnrelated
	}
	name := path.Clean(string(text))
	if !slices.ContainsFunc(c.Prefixes, func(prefix string) bool { return strings.HasPrefix(name, prefix) }) {
		return "", errUnrelated
	}
	return name, nil
}

func (c *call) deviceAt(name string) *Device {
	if i := slices.IndexFunc(c.Devices, func(d Device) bool { return d.Path == name }); i >= 0 {
		return &c.Devices[i]
	}
	return nil
}

func (c *call) open(at pointer, flags int) (fd int, err error) {
	name, err := c.path(at)
	forDevice := flags&unix.O_ACCMODE != unix.O_RDONLY
	switch device := c.deviceAt(name); {
	case errors.Is(err, errUnreadable) && forDevice:
		return 0, c.openUnseen()
	case err != nil:
		return 0, err
	case device != nil && forDevice:
		return c.openDevice(device)
	case forDevice:
		return 0, unix.ENOENT
	}
	file, err := c.Tree.OpenFile(name[1:], flags&unix.O_DIRECTORY, 0)
	if err != nil {
		return 0, err
	}
	defer file.Close()
	return c.listener.add(c.id, file, -1, flags&unix.O_CLOEXEC != 0)
}

// openUnseen answers an open for reading and writing by a process whose memory we cannot read, so that the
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

// find opens an emulated path for stat or access. It also returns the device at that path, if there is one.
func (c *call) find(at pointer) (*os.File, *Device, error) {
	name, err := c.path(at)
	if err != nil {
		return nil, nil, err
	}
	file, err := c.Tree.Open(name[1:])
	return file, c.deviceAt(name), err
}

func (c *call) access(at pointer) error {
	file, device, err := c.find(at)
	if err != nil {
		return err
	}
	if _ = file.Close(); device == nil {
		return unix.EACCES // all the rest is read-only
	}
	return nil
}

const deviceMode = unix.S_IFCHR | 0o666

func (c *call) stat(at, result pointer) error {
	file, device, err := c.find(at)
	if err != nil {
		return err
	}
	defer file.Close()
	var info unix.Stat_t
	if err := unix.Fstat(int(file.Fd()), &info); err != nil {
		return err
	}
	return c.describe(&info, device, result)
}

func (c *call) describe(info *unix.Stat_t, device *Device, result pointer) error {
	if device != nil {
		info.Mode, info.Rdev, info.Size = deviceMode, unix.Mkdev(device.Major, device.Minor), 0
	}
	return c.Write(abi.Bytes(info), result)
}

func (c *call) statx(at pointer, mask int, result pointer) error {
	file, device, err := c.find(at)
	if err != nil {
		return err
	}
	defer file.Close()
	var info unix.Statx_t
	if err := unix.Statx(int(file.Fd()), "", unix.AT_EMPTY_PATH, mask, &info); err != nil {
		return err
	}
	if device != nil {
		info.Mode, info.Rdev_major, info.Rdev_minor = deviceMode, device.Major, device.Minor
	}
	return c.Write(abi.Bytes(&info), result)
}

// statAt handles fstatat on a descriptor. Only an empty path concerns us: glibc implements fstat that way.
func (c *call) statAt(fd int, at, result pointer) error {
	if first := c.buffer[:1]; at != 0 && (c.Read(first, at) != nil || first[0] != 0) {
		return errUnrelated
	}
	return c.fstat(fd, result)
}

func (c *call) fstat(fd int, result pointer) error {
	f := c.lookUp(fd)
	if f == nil || f.device == nil {
		return errUnrelated
	}
	return c.describe(&unix.Stat_t{Dev: f.inode.device, Ino: f.inode.number, Nlink: 1}, f.device, result)
}
