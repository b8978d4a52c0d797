package supervisor

import (
	"golang.org/x/sys/unix"

	"github.com/goroce/roce/cmd/internal/exec/abi"
)

const instructionLen = 4

// A signalFrame is the start of what the kernel puts on a handler's stack.
type signalFrame struct {
	_      [312]byte // the siginfo, and the ucontext up to its registers
	x      [31]uint64
	sp, pc uint64
}

// restart has a stopped thread repeat a call that was interrupted only because of us. The kernel has already
// set the thread back to the start of the call, and undoes that as it enters a handler without SA_RESTART. So
// we put the registers back in the handler's frame.
func (s *supervisor) restart(thread int, sig unix.Signal) (how resumption) {
	const svc = 0xd4000001
	var r unix.PtraceRegs
	if sig == 0 || unix.PtraceGetRegs(thread, &r) != nil {
		return how
	}
	var next uint32
	_, _ = readProcess(thread, abi.Bytes(&next), pointer(r.Pc)) // what cannot be read stays zero
	n := notification{thread: uint32(thread), call: int32(r.Regs[8]), args: [6]uint64(r.Regs[:6])}
	if next != svc || !s.isSpurious(n, sig) {
		return how
	}
	return resumption{singleStep: true, then: func() resumption {
		var handler unix.PtraceRegs
		var frame signalFrame
		if unix.PtraceGetRegs(thread, &handler) == nil {
			_, _ = readProcess(thread, abi.Bytes(&frame), pointer(handler.Sp))
		}
		if frame.sp == r.Sp && frame.pc == r.Pc+instructionLen && unix.Errno(-frame.x[0]) == unix.EINTR {
			frame.x[0], frame.pc = r.Regs[0], r.Pc
			p := abi.Bytes(&frame)
			_, _ = unix.ProcessVMWritev(thread, local(p), remote(pointer(handler.Sp), len(p)), 0) // as for reading
		}
		return resumption{}
	}}
}

// calling returns the registers with which a thread that was to repeat a call makes another.
func calling(r unix.PtraceRegs, number, argument uint64) unix.PtraceRegs {
	r.Regs[8], r.Regs[0] = number, argument
	return r
}

// returning returns the registers with which it instead ends its call, with the result of another.
func returning(r unix.PtraceRegs, other *unix.PtraceRegs) unix.PtraceRegs {
	r.Regs[0], r.Pc = other.Regs[0], r.Pc+instructionLen
	return r
}
