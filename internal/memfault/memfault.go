// Package memfault turns a fault on the application's memory into an error. A slice may be a
// mapping that is read-only, unmapped, or longer than its file, and a peer's request can make the
// device touch it. Without this package the runtime would end the process.
package memfault

import (
	"fmt"
	"runtime"
	"runtime/debug"
)

// Arm makes a fault on this goroutine a panic. A function that touches the
// application's memory, or calls its code, begins with
//
//	defer memfault.Catch(&err, memfault.Arm())
func Arm() (wasArmed bool) { return debug.SetPanicOnFault(true) }

// Catch undoes Arm. If the function that deferred it is panicking, that function
// returns instead, with the cause in *err.
func Catch(err *error, wasArmed bool) {
	debug.SetPanicOnFault(wasArmed)
	if cause := recover(); cause != nil {
		*err = describe(cause)
	}
}

func describe(cause any) error {
	if fault, ok := cause.(interface{ Addr() uintptr }); ok {
		return fmt.Errorf("memory fault at %#x: the page is unmapped, protected, or beyond the end of its file", fault.Addr())
	}
	return fmt.Errorf("panic: %v", cause)
}

// Touch reads from each page of p, so that a fault comes now and not halfway through.
func Touch(p []byte) {
	const smallestPage = 4096
	var sum byte
	for i := 0; i < len(p); i += smallestPage {
		sum += p[i] + p[min(i+smallestPage, len(p))-1]
	}
	runtime.KeepAlive(sum)
}
