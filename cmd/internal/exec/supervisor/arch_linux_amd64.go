package supervisor

import "golang.org/x/sys/unix"

const (
	auditArch = unix.AUDIT_ARCH_X86_64
	largeFile = 0x8000 // the kernel's O_LARGEFILE, which musl adds to each open

	sysOpen, sysCreat, sysStat, sysLstat = unix.SYS_OPEN, unix.SYS_CREAT, unix.SYS_STAT, unix.SYS_LSTAT
	sysAccess, sysReadlink               = unix.SYS_ACCESS, unix.SYS_READLINK
)
