package child

import "golang.org/x/sys/unix"

// ErrnoName returns the name of what a program is told of an error, such as "EINVAL".
func ErrnoName(err error) string { return unix.ErrnoName(Errno(err)) }
