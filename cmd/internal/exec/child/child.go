// Package child is the boundary between the supervisor, which intercepts a program's system calls, and the
// emulated devices that it offers to the program. A device sees the program as a [Caller] and a [Memory], and
// the supervisor sees an open device as a [File].
//
// Nothing that comes from a program is trusted.
package child

import (
	"errors"
	"fmt"
	"os"
	"syscall"

	"github.com/goroce/roce/cmd/internal/exec/abi"
)

// A File is one opening of a device, which any number of processes may share. It is safe for
// concurrent use.
type File interface {
	// Write carries out the command that a program has written. It must not keep the bytes.
	Write(c Caller, command []byte) error

	// Release is called once, when no process has the file open or mapped any more.
	Release()
}

// A Caller is a thread of the program that is blocked in a write to a device. It is valid only until
// [File.Write] returns. Its Read and Write methods copy from and to the program's memory.
type Caller interface {
	Read(p []byte, from abi.Address) error
	Write(p []byte, to abi.Address) error

	// Memory returns a range of the caller's memory for use after the call. It fails unless the range is mapped
	// and, if writable is set, can be written. The result must be closed.
	Memory(start abi.Address, length uint64, writable bool) (Memory, error)

	// MemoryOnDemand is like Memory, but each access finds whatever is mapped in the range by then.
	MemoryOnDemand(start abi.Address, length uint64) (Memory, error)

	// Give opens a [Pipe] for reading in the caller's process, and returns the descriptor. If Give succeeds, f
	// is released once every copy of the descriptor has been closed.
	Give(pipe *os.File, f File) (fd int, err error)

	// File returns what one of the caller's descriptors stands for, or nil.
	File(fd int) File

	// MayRepeat says that the command can be carried out twice without harm, which makes the answer quicker.
	MayRepeat()

	// Wait returns nil once ready is closed. It returns an error instead if the caller asked
	// not to block, has a signal to handle, or has died.
	Wait(ready <-chan struct{}) error
}

// Memory is a range of one process's memory. An access fails if the process has since unmapped any of those
// bytes, has ended, or has run another program. It is safe for concurrent use.
type Memory interface {
	Read(p []byte, from abi.Address) error
	Write(p []byte, to abi.Address) error
	Close()
}

// Refuse returns an error with two parts: errno goes to the program, and the text is for the log.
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

// Errno returns the error number to give the program for err. It is EINVAL unless err wraps another number.
func Errno(err error) syscall.Errno {
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		return errno
	}
	return syscall.EINVAL
}
