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
	all   *memories
	pid   int
	file  *os.File
	users int // guarded by all.mu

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
	_ = m.file.Close()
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

// worthDirect is the length from which read uses process_vm_readv. The mem file is slower for long reads,
// because it copies a page at a time, and copies each page twice.
const worthDirect = 8 << 10

// read reads a long range with process_vm_readv, which names the process by its PID. It then checks that the
// original address space still exists, which shows that the PID had not been reused.
func (m *memory) read(p []byte, from pointer) error {
	if len(p) >= worthDirect {
		if n, _ := readProcess(m.pid, p, from); n == len(p) && m.isAlive() {
			return nil
		}
	}
	_, err := m.file.ReadAt(p, int64(from))
	return explainAccess(err, len(p), from)
}

// write always goes through the mem file. A write by PID could damage another process, and a check afterwards
// would be too late.
func (m *memory) write(p []byte, to pointer) error {
	_, err := m.file.WriteAt(p, int64(to))
	return explainAccess(err, len(p), to)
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
