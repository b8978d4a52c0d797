package udp

import (
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// A turnstile takes a goroutine through the runtime's network poller, which on
// the way wakes everyone else whose socket is ready. Waiting on our own socket
// would not do: under steady traffic it is never empty, and otherwise the wait
// has no end. It belongs to one goroutine.
type turnstile struct {
	file *os.File // an eventfd
	raw  syscall.RawConn
	step func(fd uintptr) bool // ring, bound once
	rung bool
}

func newTurnstile() (*turnstile, error) {
	fd, err := unix.Eventfd(0, unix.EFD_NONBLOCK|unix.EFD_CLOEXEC)
	if err != nil {
		return nil, err
	}
	t := &turnstile{file: os.NewFile(uintptr(fd), "eventfd")}
	if t.raw, err = t.file.SyscallConn(); err != nil {
		t.close()
		return nil, err
	}
	t.step = t.ring
	return t, nil
}

func (t *turnstile) pass()  { _ = t.raw.Read(t.step) }
func (t *turnstile) close() { _ = t.file.Close() }

// ring makes the eventfd readable and asks to wait until it is. Called again
// after that wait, it resets the eventfd.
func (t *turnstile) ring(fd uintptr) (done bool) {
	count := [8]byte{3: 1} // anything but zero, in either byte order
	if t.rung {
		_, _ = unix.Read(int(fd), count[:])
		t.rung = false
	} else {
		_, err := unix.Write(int(fd), count[:])
		t.rung = err == nil
	}
	return !t.rung
}
