//go:build linux && (amd64 || arm64)

package supervisor

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/goroce/roce/internal/tool/exec/child"
)

// A memory implements [child.Memory] with the file /proc/PID/mem. A PID can be reused, and a process can
// execute another program, but the open file stays tied to the original address space.
type memory struct {
	all   *memories
	pid   int
	file  *os.File
	users int // guarded by all.mu
}

// memories holds the latest memory of each process, so that all the ranges that a process registers with the
// device share one open file.
type memories struct {
	mu    sync.Mutex
	byPID map[int]*memory
}

func (c *call) Memory(start pointer, length uint64, writable bool) (child.Memory, error) {
	if err := c.checkMapped(uint64(start), length, writable); err != nil {
		return nil, err
	}
	m, err := c.memories.open(int(c.report("status").number("Tgid", 10)), c.proc("mem"))
	if err != nil {
		return nil, err
	}
	if !c.listener.isWaiting(c.id) { // the thread's ID may have been reused by another process
		m.Close()
		return nil, unix.ESRCH
	}
	return m, nil
}

func (c *call) checkMapped(start, length uint64, writable bool) error {
	end, rights := start+length, "r"
	if writable {
		rights = "rw"
	}
	if end < start || end > math.MaxInt64 {
		return child.Invalid("%d bytes at %#x wrap the address space", length, start)
	}
	maps, err := os.Open(c.proc("maps"))
	if err != nil {
		return err
	}
	defer maps.Close()
	for lines := bufio.NewScanner(maps); start < end && lines.Scan(); {
		extent, rest, _ := strings.Cut(lines.Text(), " ")
		low, high, _ := strings.Cut(extent, "-")
		from, _ := strconv.ParseUint(low, 16, 64)
		to, _ := strconv.ParseUint(high, 16, 64)
		if to <= start {
			continue
		}
		if from > start || !strings.HasPrefix(rest, rights) {
			break
		}
		start = to
	}
	if start < end {
		return child.Refuse(unix.EFAULT, "the memory at %#x is not mapped with the rights %q", start, rights)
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

func (m *memory) Close() {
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

// worthDirect is the length from which Read uses process_vm_readv. The mem file is slower for long reads,
// because it copies a page at a time, and copies each page twice.
const worthDirect = 8 << 10

// Read reads a long range with process_vm_readv, which names the process by its PID. It then checks that the
// original address space still exists, which shows that the PID had not been reused.
func (m *memory) Read(p []byte, from pointer) error {
	if len(p) >= worthDirect {
		if n, _ := readProcess(m.pid, p, from); n == len(p) && m.isAlive() {
			return nil
		}
	}
	_, err := m.file.ReadAt(p, int64(from))
	return explainAccess(err, len(p), from)
}

// Write always goes through the mem file. A write by PID could damage another process, and a check afterwards
// would be too late.
func (m *memory) Write(p []byte, to pointer) error {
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
	return fmt.Errorf("the %d bytes at %#x are no longer all mapped", n, at)
}
