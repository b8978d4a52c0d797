// Package exec runs unmodified RDMA programs on this library's software device.
//
// Such programs use two C libraries: libibverbs for the RDMA operations ("verbs"), and librdmacm to set up
// connections. The libraries find a device in sysfs, and send commands to the kernel through two device
// files. This package writes a substitute sysfs tree, and runs the program under package supervisor, which
// intercepts its system calls. Packages uverbs and rdmacm implement the two device files. To the program, the
// device looks like rxe, the software RoCE driver of Linux.
package exec

import (
	"github.com/goroce/roce/cmd/internal/exec/faults"
	"github.com/goroce/roce/transport"
)

// A Config says what the program runs on.
type Config struct {
	// Device configures the RDMA device. Its Addr is one IP address without a port, or is empty to choose a
	// free loopback address.
	Device transport.Config
	Faults faults.Config

	// Warn tells the user what they must know even without a log.
	Warn func(text string)
}

// An Exit is how a program has ended.
type Exit struct {
	Status int // as a shell would report it

	// Repeat is set only if a signal ended the program. It ends this process with the same signal.
	Repeat func()
}

// These exit statuses mean that the program has not run. They are the same as those of env(1).
const (
	StatusOwnFailure = 125
	statusCannotRun  = 126
	statusNotFound   = 127
)
