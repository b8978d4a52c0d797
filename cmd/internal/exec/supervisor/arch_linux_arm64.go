package supervisor

import "golang.org/x/sys/unix"

const (
	auditArch = unix.AUDIT_ARCH_AARCH64
	largeFile = 0x20000 // the kernel's O_LARGEFILE, which musl adds to each open

	// This architecture has only the forms of these calls that take a directory.
	sysOpen, sysCreat, sysStat, sysLstat, sysAccess, sysReadlink = -1, -2, -3, -4, -5, -6
)
