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
	"time"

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

// A Context is a [File] of the verbs device.
type Context interface {
	// Ring carries out a command if it is a doorbell for one of the context's queues, and reports whether it was. That
	// is quick, and does no harm if it is repeated. No other context of the job has that queue's handle, so the
	// supervisor need not make sure which file the command was written to.
	Ring(c Caller, command []byte) (rung bool, _ error)

	// Closing says that a process is about to close its descriptor, if the supervisor watches for that. It does not
	// come for a process that just ends.
	Closing(c Caller)
}

// A Process describes one of the job's processes.
type Process struct {
	PID       int
	Name      string // as it names itself, so any bytes
	LockLimit uint64 // how many bytes a NIC would let it register
}

// A Thread is one of a process's. It is comparable, and safe for concurrent use.
type Thread interface{ Progress() Progress }

// Progress says how a thread is getting on.
type Progress struct {
	Ran    time.Duration
	Turns  uint64 // that it has had on a processor
	Asleep bool
	Ended  bool // or the kernel does not tell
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

	// Process looks the caller's process up, which takes a while.
	Process() Process
	Thread() Thread

	// Wait returns nil once ready is closed. It returns an error instead if the caller asked
	// not to block, has a signal to handle, or has died.
	Wait(ready <-chan struct{}) error
}

// Memory is a range of one process's memory. An access fails if the process has since unmapped any of those
// bytes, has ended, or has run another program. It is safe for concurrent use.
type Memory interface {
	Read(p []byte, from abi.Address) error
	Write(p []byte, to abi.Address) error
	Check(at abi.Address, n int) error // returns the [UnmappedError] that an access would
	Close()
}

// An UnmappedError says that a process has given up memory that it had registered.
type UnmappedError struct {
	PID    int
	Addr   abi.Address
	Length int
}

func (e *UnmappedError) Error() string {
	return fmt.Sprintf("process %d has unmapped or freed memory in the %d bytes at %#x since it registered them", e.PID, e.Length, e.Addr)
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
