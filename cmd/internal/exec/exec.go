// Package exec runs unmodified RDMA programs on this library's software devices.
//
// Such programs use two C libraries: libibverbs for the RDMA operations ("verbs"), and librdmacm to set up
// connections. The libraries find devices by netlink and in sysfs, and send commands to the kernel through device
// files. This package runs the program under package supervisor, which intercepts its system calls, and has the
// packages beside that answer them. To the program, a device looks like rxe, the software RoCE driver of Linux.
//
// A job is a program and all its descendants. It has one supervisor, which is the outermost roce exec. Each roce
// exec in it is a host, whose processes see only that host's devices.
package exec

import (
	"github.com/goroce/roce/cmd/internal/exec/checker"
	"github.com/goroce/roce/cmd/internal/exec/control"
	"github.com/goroce/roce/cmd/internal/exec/status"
	"github.com/goroce/roce/transport"
)

// A Config says what the program runs on.
type Config struct {
	Host          control.Host
	KillLeftovers bool

	// Warn tells the user what they must know even without a log.
	Warn func(text string)

	// These are for the whole job, and so mean nothing within one.
	Device transport.Config // for each device, but for its Addr
	Seed   uint64           // of the faults
	Check  bool
	Ignore []checker.Kind

	// OnChance, if set, is called whenever a fault is set that the seed has a part in.
	OnChance func()
}

// An Exit is how a program has ended.
type Exit struct {
	Status int // as a shell would report it

	// Repeat is set only if a signal ended the program. It ends this process with the same signal.
	Repeat func()

	Devices  []status.Device // with their last counters: those of the host, or of the whole job
	Mistakes int             // that the checker has reported as errors
}

// These exit statuses are not the program's. The last three mean that it has not run, as those of env(1) do.
const (
	StatusFailedCheck = 123 // it has succeeded, but not as it was required to
	StatusOwnFailure  = 125
	statusCannotRun   = 126
	statusNotFound    = 127
)
