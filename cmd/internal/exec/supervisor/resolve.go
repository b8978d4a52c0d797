//go:build linux && (amd64 || arm64)

package supervisor

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/goroce/roce/cmd/internal/exec/sysfs"
)

// This file follows a path as the kernel would, if the host's tree were mounted over the paths that it covers.

// errUnreadable is errUnrelated for a process that does not let us see its memory.
var errUnreadable = fmt.Errorf("%w, as far as can be told", errUnrelated)

// readPath reads the path that a call names.
func (c *call) readPath(at pointer) (string, error) {
	for buffer := c.buffer[:256]; ; buffer = make([]byte, unix.PathMax) {
		n, err := readProcess(int(c.thread), buffer, at)
		text, _, ended := bytes.Cut(buffer[:max(n, 0)], []byte{0})
		switch {
		case ended:
			return string(text), nil
		case errors.Is(err, unix.EPERM):
			return "", errUnreadable
		case n < len(buffer) || n == unix.PathMax:
			return "", errUnrelated
		}
	}
}

// folderLink returns the link in /proc to where a relative path starts.
func (c *call) folderLink(fd int) string {
	if fd == unix.AT_FDCWD {
		return c.proc("cwd")
	}
	return c.fdPath(fd)
}

// folder returns where a relative path starts, as the program should see it, and whether that is in a tree.
func (c *call) folder(fd int) (name string, inTree bool) {
	name, _ = os.Readlink(c.folderLink(fd)) // the kernel will refuse a bad descriptor
	rest, inTree := strings.CutPrefix(name, c.Trees+"/")
	if inTree {
		_, rest, _ = strings.Cut(rest, "/")
		name = "/" + rest
	}
	return name, inTree
}

// A place is where a path has led that is in the tree, or has passed through it.
type place struct {
	host   Host
	name   string // as the program sees it, without links but for the last part
	real   string // as we reach it
	info   unix.Stat_t
	device *Device
}

func (p *place) is(format uint32) bool { return p.info.Mode&unix.S_IFMT == format }

// moveTo makes p a path whose folder has no links.
func (p *place) moveTo(c *call, name string) error {
	if p.name, p.real = name, c.proc("root")+name; sysfs.Covers(name) {
		p.real = p.host.Tree().Folder() + name
	}
	return unix.Lstat(p.real, &p.info)
}

// resolve follows a path. It fails with errUnrelated unless the tree has a part in that. Outside the tree it sees
// only the links under /sys and /dev, which spares all other paths a look at each of their parts.
//
// We act in the program's place, but may have more rights. So a path that leaves the tree again must keep to what
// anybody may read under /sys.
func (c *call) resolve(folder int, text string, followsLast bool) (*place, error) {
	name, ours := "/", false
	if !path.IsAbs(text) {
		name, ours = c.folder(folder)
	}
	if !path.IsAbs(name) || !ours && !sysfs.Mentions(name+"/"+text) {
		return nil, errUnrelated
	}
	const mostLinks = 40
	p := &place{host: c.host()}
	for parts, links := strings.Split(text, "/"), 0; len(parts) > 0; {
		next := path.Join(name, parts[0])
		parts, ours = parts[1:], ours || sysfs.Covers(next)
		switch inSys := strings.HasPrefix(next+"/", "/sys/"); {
		case ours && !inSys && next != "/" && next != "/dev" && !sysfs.Covers(next):
			return nil, unix.EACCES
		case !ours && !inSys && !strings.HasPrefix(next, "/dev/"):
			name = next
			continue
		}
		switch err := p.moveTo(c, next); {
		case err != nil && ours && (sysfs.Covers(next) || len(parts) == 0):
			c.noteMissing(path.Join(next, path.Join(parts...)))
			return nil, err
		case err != nil: // a container may lack /sys, and still has the tree
		case p.is(unix.S_IFLNK) && (followsLast || len(parts) > 0):
			target, err := os.Readlink(p.real)
			if links++; err != nil || links > mostLinks {
				return nil, errUnrelated
			}
			if parts, next = append(strings.Split(target, "/"), parts...), name; path.IsAbs(target) {
				next = "/"
			}
		case ours && !p.is(unix.S_IFDIR) && len(parts) > 0:
			return nil, unix.ENOTDIR
		case ours && !sysfs.Covers(next) && p.info.Mode&unix.S_IROTH == 0:
			return nil, unix.EACCES
		}
		name = next
	}
	if !ours {
		return nil, errUnrelated
	}
	p.finish()
	return p, nil
}

// finish shows a place as Linux would have it.
func (p *place) finish() {
	switch p.device = p.host.Device(p.name); {
	case p.device != nil:
		p.device.describe(&p.info)
	case !sysfs.Covers(p.name):
	case p.is(unix.S_IFREG):
		p.info.Mode, p.info.Uid, p.info.Gid = unix.S_IFREG|0o444, 0, 0
	case p.is(unix.S_IFDIR):
		p.info.Mode, p.info.Uid, p.info.Gid = unix.S_IFDIR|0o755, 0, 0
	}
}

func (d *Device) describe(info *unix.Stat_t) {
	info.Mode, info.Rdev, info.Size, info.Uid, info.Gid = unix.S_IFCHR|0o666, unix.Mkdev(d.Major, d.Minor), 0, 0, 0
}
