// Package exec runs unmodified libibverbs programs on a device of ours. It joins the supervisor,
// which stands between a program and the kernel, to the two device files and to a sysfs tree.
package exec

import (
	"github.com/goroce/roce/internal/tool/exec/faults"
	"github.com/goroce/roce/transport"
)

// A Config says what to run, and on what.
type Config struct {
	Args []string // the program and its arguments

	// Device is for the device. Its Addr is one IP address, or empty for a free one of loopback.
	Device transport.Config
	Faults faults.Config

	// Warn tells the user what they must know even without a log.
	Warn func(text string)
}

// An Exit is how a program has ended.
type Exit struct {
	Status int // as a shell would report it

	// Repeat is set if that was by a signal, and ends this process by the same.
	Repeat func()
}

// The statuses for a program that has not run, as env has them.
const (
	StatusOwnFailure = 125
	statusCannotRun  = 126
	statusNotFound   = 127
)
