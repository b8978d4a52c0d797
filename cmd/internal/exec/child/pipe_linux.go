package child

import (
	"os"

	"golang.org/x/sys/unix"
)

// A Pipe carries events to a program, which reads or polls it without the supervisor. No method
// ever waits, whatever the program does to its end. It is not safe for concurrent use.
type Pipe struct {
	// Source is the reading end, for the supervisor to open anew.
	Source *os.File

	source, sink int
}

// NewPipe returns an empty pipe.
func NewPipe() (*Pipe, error) {
	var fds [2]int
	if err := unix.Pipe2(fds[:], unix.O_CLOEXEC); err != nil {
		return nil, os.NewSyscallError("pipe2", err)
	}
	// The os.File is made before the descriptor becomes nonblocking, so that it stays out of Go's poller.
	p := &Pipe{Source: os.NewFile(uintptr(fds[0]), "pipe"), source: fds[0], sink: fds[1]}
	for _, fd := range fds {
		_ = unix.SetNonblock(fd, true) // cannot fail on a pipe
	}
	return p, nil
}

// Put adds records, and reports whether there was room.
func (p *Pipe) Put(records []byte) bool {
	n, _ := unix.Write(p.sink, records)
	return n == len(records)
}

// Drain takes back all that the program has not read.
func (p *Pipe) Drain() []byte {
	n, _ := unix.IoctlGetInt(p.source, unix.TIOCINQ)
	unread := make([]byte, n)
	n, _ = unix.Read(p.source, unread)
	return unread[:max(n, 0)]
}

// Close closes our ends of the pipe, so that the program reads end of file. No method may be called
// afterwards.
func (p *Pipe) Close() {
	_ = p.Source.Close()
	_ = unix.Close(p.sink)
}
