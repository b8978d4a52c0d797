package transfer

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"time"
)

// Dir returns a [ServerConfig.Find] that offers the regular files under root, by their paths with slashes. Each opening
// has the file that is there at that moment, with the size that it then has. No name leads out of root.
//
// A file's version is its time of modification. So replicas are read together only if their copies have kept that. With
// ReadOnly, reads fail with qp.RemoteOperationError once that time has changed, so replace a file by renaming.
func Dir(root *os.Root, access Access) func(Peer, string) (Offer, error) {
	return func(_ Peer, name string) (Offer, error) {
		name, flags := filepath.FromSlash(name), os.O_RDONLY
		if access == ReadWrite {
			flags = os.O_RDWR
		}
		// Opening a device can have effects, and a pipe would make it wait.
		if info, err := root.Stat(name); errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) || err == nil && !info.Mode().IsRegular() {
			return Offer{}, ErrNotFound
		}
		file, err := root.OpenFile(name, flags|syscall.O_NONBLOCK, 0)
		if err != nil {
			return Offer{}, err
		}
		info, err := file.Stat()
		if err != nil || !info.Mode().IsRegular() {
			return Offer{}, errors.Join(ErrNotFound, file.Close())
		}
		offer := Offer{Store: file, Size: info.Size(), Access: access, Version: info.ModTime().UTC().Format(time.RFC3339Nano)}
		if offer.Release = func() { _ = file.Close() }; access == ReadOnly {
			offer.Store = unchangedFile{file, info.ModTime()}
		}
		return offer, nil
	}
}

// An unchangedFile can be read until it is modified, since a client would then get a mixture of two versions.
type unchangedFile struct {
	*os.File
	modified time.Time
}

func (f unchangedFile) ReadAt(p []byte, offset int64) (int, error) {
	n, err := f.File.ReadAt(p, offset)
	if now, statErr := f.Stat(); statErr != nil || !now.ModTime().Equal(f.modified) {
		return 0, cmp.Or(statErr, errors.New("the file has changed since it was opened"))
	}
	return n, err
}
