package checker

import (
	"fmt"
	"hash/maphash"
	"sync"

	"github.com/goroce/roce/cmd/internal/exec/abi"
)

// A Buffer is memory that a request names.
type Buffer struct {
	Memory interface {
		Read(p []byte, from abi.Address) error
	}
	Addr   abi.Address
	Length uint32
}

func (b Buffer) String() string { return fmt.Sprintf("the %d bytes at %#x", b.Length, b.Addr) }

func (b Buffer) overlaps(other Buffer) bool {
	return b.Addr < other.Addr+abi.Address(other.Length) && other.Addr < b.Addr+abi.Address(b.Length)
}

var (
	seed   = maphash.MakeSeed()
	chunks = sync.Pool{New: func() any { return new([64 << 10]byte) }}
)

func (b Buffer) sum() (uint64, error) {
	chunk := chunks.Get().(*[64 << 10]byte)
	defer chunks.Put(chunk)
	var h maphash.Hash
	h.SetSeed(seed)
	for done := uint64(0); done < uint64(b.Length); done += uint64(len(chunk)) {
		part := chunk[:min(uint64(len(chunk)), uint64(b.Length)-done)]
		if err := b.Memory.Read(part, b.Addr+abi.Address(done)); err != nil {
			return 0, err
		}
		_, _ = h.Write(part) // never fails
	}
	return h.Sum64(), nil
}

// A writeLog remembers what the devices have lately written. A program is not to blame for those changes: it may
// READ into a buffer, and post a fenced WRITE from it in the same call.
type writeLog struct {
	// writing is held for reading during a write, so that a look at the log can wait for those under way.
	writing sync.RWMutex

	mu     sync.Mutex // guards what follows
	count  uint64
	latest [1 << 14]write
}

type write struct {
	pid int
	Buffer
}

// Write calls do, by which a device writes to a process's memory.
func (c *Checker) Write(pid int, to abi.Address, length int, do func() error) error {
	l := &c.writes
	l.writing.RLock()
	defer l.writing.RUnlock()
	err := do()
	l.mu.Lock()
	defer l.mu.Unlock()
	l.latest[l.count%uint64(len(l.latest))] = write{pid, Buffer{Addr: to, Length: uint32(length)}}
	l.count++
	return err
}

func (l *writeLog) now() uint64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.count
}

// mayHaveWritten reports whether a device can have changed a buffer since the log was at some count.
func (l *writeLog) mayHaveWritten(pid int, b Buffer, since uint64) bool {
	l.writing.Lock()
	defer l.writing.Unlock()
	if l.count-since > uint64(len(l.latest)) {
		return true
	}
	for ; since < l.count; since++ {
		if w := l.latest[since%uint64(len(l.latest))]; w.pid == pid && w.overlaps(b) {
			return true
		}
	}
	return false
}
