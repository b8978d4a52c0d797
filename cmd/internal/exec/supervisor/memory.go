//go:build linux && (amd64 || arm64)

package supervisor

import (
	"errors"
	"fmt"
	"io"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// A memory is an address space, which we reach through the file /proc/PID/mem. A PID can be reused, and a
// process can execute another program, but the open file stays tied to the original address space.
type memory struct {
	all     *memories
	pid     int
	file    *os.File
	process int // a pidfd, or -1 where a container forbids those
	users   int // guarded by all.mu

	direct        sync.RWMutex // is held for reading during an access by PID
	mayBeReplaced bool

	mu         sync.Mutex // guards what follows, and is taken before a registration's
	registered *intervals
	heapEnd    uint64 // no registration in the heap goes beyond this
}

// memories holds the latest memory of each process that has registered any, so that all its registrations share
// one open file.
type memories struct {
	mu    sync.Mutex
	byPID map[int]*memory
}

// of returns the memory of a thread's process, or nil.
func (ms *memories) of(thread int) *memory {
	ms.mu.Lock()
	defer ms.mu.Unlock()
	if m := ms.byPID[thread]; m != nil {
		return m
	}
	for pid, m := range ms.byPID {
		// This sends no signal, and is far quicker than asking /proc for the thread's process.
		if !errors.Is(unix.Tgkill(pid, thread, 0), unix.ESRCH) {
			return m
		}
	}
	return nil
}

func (ms *memories) open(pid int, name string) (*memory, error) {
	ms.mu.Lock()
	defer ms.mu.Unlock()
	m := ms.byPID[pid]
	if m == nil || !m.isAlive() {
		file, err := openRaw(name, unix.O_RDWR)
		if err != nil {
			return nil, err
		}
		m = &memory{all: ms, pid: pid, file: file}
		m.process, _ = unix.PidfdOpen(pid, 0)
		ms.byPID[pid] = m
	}
	m.users++
	return m, nil
}

func (m *memory) close() {
	m.all.mu.Lock()
	defer m.all.mu.Unlock()
	if m.users--; m.users > 0 {
		return
	}
	_, _ = m.file.Close(), unix.Close(m.process)
	if m.all.byPID[m.pid] == m {
		delete(m.all.byPID, m.pid)
	}
}

// isAlive reports whether the address space still exists. It reads at address 0, which is normally unmapped.
// That read gives an I/O error while the address space exists, and end of file afterwards.
func (m *memory) isAlive() bool {
	var b [1]byte
	n, err := unix.Pread(int(m.file.Fd()), b[:], 0)
	return n > 0 || errors.Is(err, unix.EIO)
}

// worthDirect is the length from which we use process_vm_readv and process_vm_writev. The mem file is slower for
// those, because it copies a page at a time, and copies each page twice. But they name the process by its PID.
const worthDirect = 8 << 10

// hasPID reports whether the PID still stands for this address space. The caller holds direct.
func (m *memory) hasPID() bool {
	return !m.mayBeReplaced && unix.PidfdSendSignal(m.process, 0, nil, 0) == nil
}

func (m *memory) read(p []byte, from pointer) error {
	if len(p) >= worthDirect {
		m.direct.RLock()
		defer m.direct.RUnlock()
		if n, _ := readProcess(m.pid, p, from); n == len(p) && m.hasPID() {
			return nil
		}
	}
	_, err := m.file.ReadAt(p, int64(from))
	return explainAccess(err, len(p), from)
}

// write must check the PID beforehand. To mislead it, the process would have to end just then, and the PIDs to go round
// their whole range before our next instruction.
func (m *memory) write(p []byte, to pointer) error {
	if len(p) >= worthDirect {
		m.direct.RLock()
		defer m.direct.RUnlock()
		if m.hasPID() {
			if n, _ := unix.ProcessVMWritev(m.pid, local(p), remote(to, len(p)), 0); n == len(p) {
				return nil
			}
		}
	}
	_, err := m.file.WriteAt(p, int64(to)) // which ignores the pages' protection, as a NIC does
	return explainAccess(err, len(p), to)
}

// exec says that a thread is about to give its PID another address space.
func (ms *memories) exec(thread int) {
	if m := ms.of(thread); m != nil {
		m.direct.Lock()
		defer m.direct.Unlock()
		m.mayBeReplaced = true
	}
}

func explainAccess(err error, n int, at pointer) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
		return errors.New("the process that registered the memory has ended")
	}
	return fmt.Errorf("the %d bytes at %#x cannot be reached; has their file been truncated?", n, at)
}
