// Package files copies files with package transfer, for "roce serve", "roce get" and "roce put".
//
// A file is read under its path. To write one, a client opens a name that no path can be: a zero byte, and then a random
// word, the size, the time of modification in nanoseconds and the path, with spaces between. It gets a temporary file, and
// an empty notice renames that to the path. So no copy, however it ends, leaves a part of a file under its name. Any other
// notice gives the upload up. Both are rejected with the cause if a write has failed, which RDMA cannot tell.
package files

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/transfer"
)

const (
	uploadMark = "\x00"
	partPrefix = ".roce-part-"
)

// A part is a temporary file that is to take the place of another.
type part struct {
	*os.File
	root       *os.Root
	name, path string
}

func newPart(root *os.Root, path string) (*part, error) {
	old, err := root.Lstat(path)
	switch {
	case err == nil && old.IsDir():
		return nil, fmt.Errorf("%s is a directory; end the name with a slash to copy into it", path)
	case err == nil && !old.Mode().IsRegular():
		return nil, fmt.Errorf("%s is there, and is not a regular file", path)
	case err == nil && old.Mode()&0o222 == 0:
		return nil, fmt.Errorf("%s is there, and is read-only", path)
	case err != nil && !errors.Is(err, fs.ErrNotExist):
		return nil, err
	}
	p, mode := &part{root: root, path: path, name: filepath.Join(filepath.Dir(path), partPrefix+rand.Text())}, fs.FileMode(0o666)
	if old != nil {
		mode = old.Mode().Perm() // so that a private file is never open to others, even for a while
	}
	if p.File, err = root.OpenFile(p.name, os.O_RDWR|os.O_CREATE|os.O_EXCL, mode); err == nil && old != nil {
		_ = p.Chmod(mode) // against the umask, where the file system has modes
	}
	return p, err
}

// commit gives the file its name, with a time of modification unless that is zero.
func (p *part) commit(modified time.Time) error {
	if err := cmp.Or(p.Sync(), p.Close(), p.root.Chtimes(p.name, time.Time{}, modified)); err != nil {
		return err
	}
	return p.root.Rename(p.name, p.path)
}

// discard does nothing after a commit.
func (p *part) discard() { _, _ = p.Close(), p.root.Remove(p.name) }

type server struct {
	root     *os.Root
	writable bool
	uploads  sync.Map // of *upload, by the names that their clients have opened
}

type upload struct {
	*part
	modified time.Time
	failure  atomic.Pointer[error] // of the first write that has failed
}

func (u *upload) WriteAt(p []byte, offset int64) (int, error) {
	n, err := u.part.WriteAt(p, offset)
	if err != nil {
		u.failure.CompareAndSwap(nil, new(err))
	}
	return n, err
}

// Serve offers the files under root at addr, and with writable lets clients add and replace them.
func Serve(dev *transport.Device, addr string, root *os.Root, writable bool) (*transfer.Server, error) {
	s := &server{root: root, writable: writable}
	return transfer.Listen(dev, addr, transfer.ServerConfig{Find: s.find, OnNotice: s.commit})
}

func (s *server) find(client transfer.Peer, name string) (transfer.Offer, error) {
	switch request, writes := strings.CutPrefix(name, uploadMark); {
	case strings.Contains(name, partPrefix):
		return transfer.Offer{}, fmt.Errorf("names with %q are for unfinished files", partPrefix)
	case !writes:
		return transfer.Dir(s.root, transfer.ReadOnly)(client, filepath.Clean(name))
	case !s.writable:
		return transfer.Offer{}, errors.New("the server is read-only, unless it is started with --writable")
	default:
		return s.begin(name, request)
	}
}

func (s *server) begin(name, request string) (transfer.Offer, error) {
	var word string
	var size, modified int64
	fields := strings.SplitN(request, " ", 4)
	if _, err := fmt.Sscan(request, &word, &size, &modified); err != nil || size < 0 || len(fields) < 4 {
		return transfer.Offer{}, errors.New("the request is malformed")
	}
	path := filepath.Clean(fields[3])
	if !filepath.IsLocal(path) {
		return transfer.Offer{}, errors.New("the name must be a path within the served directory")
	}
	if err := s.root.MkdirAll(filepath.Dir(path), 0o777); err != nil {
		return transfer.Offer{}, err
	}
	p, err := newPart(s.root, path)
	if err != nil {
		return transfer.Offer{}, err
	}
	u := &upload{part: p, modified: time.Unix(0, modified)}
	release := func() {
		s.uploads.CompareAndDelete(name, u)
		p.discard()
	}
	if _, taken := s.uploads.LoadOrStore(name, u); taken {
		err = errors.New("that upload has begun already")
	}
	if err = cmp.Or(err, p.Truncate(size)); err != nil {
		release()
		return transfer.Offer{}, err
	}
	return transfer.Offer{Store: u, Size: size, Access: transfer.ReadWrite, Release: release}, nil
}

func (s *server) commit(n transfer.Notice) error {
	entry, known := s.uploads.LoadAndDelete(n.Name)
	if !known {
		return errors.New("that is no upload, or it is over")
	}
	u := entry.(*upload)
	if failure := u.failure.Load(); failure != nil {
		return *failure
	} else if len(n.Data) > 0 {
		return nil
	}
	return u.commit(u.modified)
}
