//go:build !linux || !(amd64 || arm64)

package exec

import (
	"fmt"
	"runtime"
)

// Check returns why Run cannot work here.
func Check() error {
	return fmt.Errorf("it needs Linux on amd64 or arm64, and this is %s on %s; use a Linux container or virtual machine", runtime.GOOS, runtime.GOARCH)
}

// Run fails on this system.
func Run(Config) (Exit, error) { return Exit{Status: StatusOwnFailure}, Check() }

// IsLauncher reports false on this system.
func IsLauncher() bool { return false }

// Launch fails on this system.
func Launch([]string) (Exit, error) { return Run(Config{}) }

// IsInJob reports false on this system.
func IsInJob() bool { return false }
