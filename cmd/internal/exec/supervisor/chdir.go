//go:build linux && (amd64 || arm64)

package supervisor

import (
	"go.uber.org/zap"
	"golang.org/x/sys/unix"
)

// This file carries out a chdir into the tree.
//
// Only a process itself can change its working directory. So we give it a descriptor of the folder, stop it as it
// leaves its call, and have it call fchdir and close instead.

func (c *call) chdir(_ *lookup, p *place) (int, error) {
	if !p.is(unix.S_IFDIR) {
		return 0, unix.ENOTDIR
	}
	folder, err := openRaw(p.real, unix.O_RDONLY|unix.O_DIRECTORY)
	if err != nil {
		return 0, err
	}
	defer folder.Close()
	thread, tracer := int(c.thread), &c.tracer
	if c.trace(); !tracer.interrupt(thread, resumption{}) {
		c.Log.Warn("a process that roce cannot trace, as under a debugger, cannot enter a folder of the devices", zap.String("path", p.name))
		return 0, unix.EACCES
	}
	fd, err := c.listener.add(c.id, folder, -1, true)
	if err != nil {
		return 0, err
	}
	tracer.do(func() { tracer.atStop[thread] = func() resumption { return enter(thread, uint64(fd)) } })
	return 0, errRestartAlways
}

// enter takes a thread that is about to repeat its chdir. No handler may run meanwhile, since we would lose track.
func enter(thread int, fd uint64) resumption {
	var saved, after unix.PtraceRegs
	blocked := readReport(proc(thread, "status")).signals("SigBlk")
	_ = unix.PtraceGetRegs(thread, &saved) // these fail only if the thread has been killed
	setBlocked(thread, ^signalSet(0))
	call := func(number uint64, then func() resumption) resumption {
		_ = unix.PtraceSetRegs(thread, new(calling(saved, number, fd)))
		return resumption{then: func() resumption { return resumption{then: then} }}
	}
	return call(unix.SYS_FCHDIR, func() resumption {
		_ = unix.PtraceGetRegs(thread, &after)
		return call(unix.SYS_CLOSE, func() resumption {
			_ = unix.PtraceSetRegs(thread, new(returning(saved, &after)))
			setBlocked(thread, blocked)
			return resumption{}
		})
	})
}
