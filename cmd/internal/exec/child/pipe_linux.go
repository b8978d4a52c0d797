package child

import (
	"errors"
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// A Pipe carries events to a program, which reads or polls it without the supervisor. No method
// ever waits, whatever the program does to its end. It is not safe for concurrent use.
//
// We keep only the writing end. So a pipe costs us no more descriptors than it costs the program, and the
// kernel tells when the program's end is closed.
type Pipe struct {
	// Sink is the writing end, from which the supervisor opens a reading one.
	Sink *os.File

	sink int
}

// NewPipe returns an empty pipe.
func NewPipe() (*Pipe, error) {
	var fds [2]int
	if err := unix.Pipe2(fds[:], unix.O_CLOEXEC|unix.O_NONBLOCK); err != nil {
		return nil, os.NewSyscallError("pipe2", err)
	}
	_ = unix.Close(fds[0])
	return &Pipe{Sink: os.NewFile(uintptr(fds[1]), "pipe"), sink: fds[1]}, nil
}

// Put adds records, and reports whether there was room. They are discarded if nobody is left to read them.
func (p *Pipe) Put(records []byte) bool {
	n, err := unix.Write(p.sink, records)
	return n == len(records) || errors.Is(err, unix.EPIPE)
}

// Drain takes back all that the program has not read.
func (p *Pipe) Drain() []byte {
	n, _ := unix.IoctlGetInt(p.sink, unix.TIOCINQ)
	if n == 0 {
		return nil
	}
	source, err := unix.Open("/proc/self/fd/"+strconv.Itoa(p.sink), unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil // the supervisor keeps some descriptors free for this
	}
	defer unix.Close(source)
	unread := make([]byte, n)
	n, _ = unix.Read(source, unread)
	return unread[:max(n, 0)]
}

// Close makes the program read end of file. No method may be called afterwards.
func (p *Pipe) Close() { _ = p.Sink.Close() }
