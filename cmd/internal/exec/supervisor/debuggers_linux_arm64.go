package supervisor

import "golang.org/x/sys/unix"

// deliver lets a debugger resume a thread with a signal. On this architecture no register can have an
// interrupted call repeated, and the stop that restart needs would go to the debugger.
func (*call) deliver(int, unix.Signal) error { return errUnrelated }
