package child

import "golang.org/x/sys/unix"

// ErrnoName returns the name of [Errno] for err, such as "EINVAL".
func ErrnoName(err error) string { return unix.ErrnoName(Errno(err)) }
