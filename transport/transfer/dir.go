package transfer

import (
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
// A file's version is its time of modification. So replicas are read together only if their copies have kept that.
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
		version := info.ModTime().UTC().Format(time.RFC3339Nano)
		return Offer{Store: file, Size: info.Size(), Access: access, Version: version, Release: func() { _ = file.Close() }}, nil
	}
}
