// Package emulator tells tests whether they run under qemu-user, which gets a few system calls wrong.
package emulator

import (
	"os"
	"testing"
)

// Running reports whether ROCE_EMULATED is set, as CI does for a run under qemu-user.
var Running = os.Getenv("ROCE_EMULATED") != ""

// Skip skips a test under qemu-user. The shortcoming completes a sentence that begins with "qemu-user".
func Skip(t testing.TB, shortcoming string) {
	t.Helper()
	if Running {
		t.Skip("qemu-user " + shortcoming)
	}
}
