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

// A memory is a [child.Memory]. A process's number may come to mean another process, or another
// program. Its mem file stays tied to the address space for which it was opened.
type memory struct {
	all   *memories
	pid   int
	file  *os.File
	users int // guarded by all.mu
}

// memories has the latest memory of each process, so that its regions share one file.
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
	if !c.listener.isWaiting(c.id) { // then the file may be another's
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

// isAlive reads at an address that nobody maps. That is an I/O error for as long as the address
// space exists, and the end of the file afterwards.
func (m *memory) isAlive() bool {
	var b [1]byte
	n, err := unix.Pread(int(m.file.Fd()), b[:], 0)
	return n > 0 || errors.Is(err, unix.EIO)
}

// The mem file copies a page at a time, and twice.
const worthDirect = 8 << 10

// Read takes a long run straight from whoever has the number, and then makes sure that it was ours.
func (m *memory) Read(p []byte, from pointer) error {
	if len(p) >= worthDirect {
		if n, _ := readProcess(m.pid, p, from); n == len(p) && m.isAlive() {
			return nil
		}
	}
	_, err := m.file.ReadAt(p, int64(from))
	return explainAccess(err, len(p), from)
}

// Write always goes through the file, since a check afterwards would be too late.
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
