// Package child is the boundary between the supervisor and the devices that it offers: a program
// as a device sees it, and a device's file as the supervisor sees it.
//
// Nothing that comes from a program is trusted.
package child

import (
	"errors"
	"fmt"
	"os"
	"syscall"

	"github.com/goroce/roce/internal/tool/exec/abi"
)

// A File is one opening of a device, which any number of processes may share. It is safe for
// concurrent use.
type File interface {
	// Write carries out the command that a program has written. It must not keep the bytes.
	Write(c Caller, command []byte) error

	// Release is called once, when no process has the file open or mapped any more.
	Release()
}

// A Caller is a thread that waits in a write. It is valid until that returns.
type Caller interface {
	Read(p []byte, from abi.Address) error
	Write(p []byte, to abi.Address) error

	// Memory returns the caller's address space for later use, if the range is mapped, and is
	// writable if that is asked for. The result must be closed.
	Memory(start abi.Address, length uint64, writable bool) (Memory, error)

	// Give opens a pipe for reading in the caller's process, and returns the descriptor. If it
	// succeeds, f is released once that has been closed everywhere.
	Give(pipe *os.File, f File) (fd int, err error)

	// File returns what one of the caller's descriptors stands for, or nil.
	File(fd int) File

	// Wait returns nil once ready is closed. It returns an error instead if the caller asked
	// not to block, has a signal to handle, or has died.
	Wait(ready <-chan struct{}) error
}

// Memory is the address space of one process. Once that process has ended or run another program,
// every access fails. It is safe for concurrent use.
type Memory interface {
	Read(p []byte, from abi.Address) error
	Write(p []byte, to abi.Address) error
	Close()
}

// Refuse returns an error that the program sees as errno, and its user as the text.
func Refuse(errno syscall.Errno, format string, args ...any) error {
	return &refusal{errno, fmt.Errorf(format, args...)}
}

// Invalid is Refuse with EINVAL.
func Invalid(format string, args ...any) error { return Refuse(syscall.EINVAL, format, args...) }

type refusal struct {
	errno syscall.Errno
	why   error
}

func (r *refusal) Error() string { return r.why.Error() }
func (r *refusal) Unwrap() error { return r.errno }

// Errno returns what a program is told of an error. Without another number in it, that is EINVAL.
func Errno(err error) syscall.Errno {
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		return errno
	}
	return syscall.EINVAL
}
