//go:build linux && (amd64 || arm64)

package supervisor

import (
	"bufio"
	"errors"
	"io"
	"os"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A mapping is a line of /proc/PID/maps.
type mapping struct {
	extent
	rights, name string // of the name, only the first word
	offset       uint64
}

func (m mapping) isShared() bool  { return strings.HasSuffix(m.rights, "s") }
func (m mapping) isHeap() bool    { return m.name == "[heap]" }
func (m mapping) isSegment() bool { return strings.HasPrefix(m.name, "/SYSV") }

func (c *call) mappings(e extent) ([]mapping, error) { return mappingsOf(int(c.thread), e) }

// mappingsOf returns a thread's mappings that overlap e, in order.
func mappingsOf(thread int, e extent) ([]mapping, error) {
	maps, err := os.Open(proc(thread, "maps"))
	if err != nil {
		return nil, err
	}
	defer maps.Close()
	if found, err := queryMappings(maps, e); err == nil {
		return found, nil
	}
	return scanMappings(maps, e) // before Linux 6.11, or for a file with a very long name
}

// scanMappings takes the longer the more mappings lie before e.
func scanMappings(maps io.Reader, e extent) (found []mapping, _ error) {
	hex := func(text string) uint64 { n, _ := strconv.ParseUint(text, 16, 64); return n }
	lines := bufio.NewScanner(maps)
	for e.start < e.end && lines.Scan() {
		addresses, rest, _ := strings.Cut(lines.Text(), " ")
		low, high, _ := strings.Cut(addresses, "-")
		m := mapping{extent: extent{hex(low), hex(high)}}
		if m.overlaps(e) {
			fields := append(strings.Fields(rest), "") // rights, offset, device, inode, and perhaps a name
			m.rights, m.offset, m.name = fields[0], hex(fields[1]), fields[4]
			found = append(found, m)
		}
		e.start = max(e.start, m.end)
	}
	return found, lines.Err()
}

// A mappingQuery is the argument of the ioctl PROCMAP_QUERY.
type mappingQuery struct {
	size, flags, address uint64

	start, end, rights uint64
	_                  uint64
	offset             uint64
	_                  [2]uint64
	nameSize, _        uint32
	name               *[unix.PathMax]byte
	_                  uint64
}

func queryMappings(maps *os.File, e extent) (found []mapping, _ error) {
	const procmapQuery, coveringOrNext = 0xc0686611, 0x10
	for name := new([unix.PathMax]byte); e.start < e.end; {
		q := mappingQuery{size: uint64(unsafe.Sizeof(mappingQuery{})), flags: coveringOrNext, address: e.start, nameSize: unix.PathMax, name: name}
		switch _, _, errno := unix.Syscall(unix.SYS_IOCTL, maps.Fd(), procmapQuery, uintptr(unsafe.Pointer(&q))); {
		case errors.Is(errno, unix.ENOENT) || errno == 0 && q.start >= e.end:
			return found, nil
		case errno != 0:
			return nil, errno
		}
		rights := []byte("---p")
		for bit := range rights {
			if q.rights>>bit&1 != 0 {
				rights[bit] = "rwxs"[bit]
			}
		}
		word, _, _ := strings.Cut(unix.ByteSliceToString(name[:q.nameSize]), " ")
		found, e.start = append(found, mapping{extent{q.start, q.end}, string(rights), word, q.offset}), q.end
	}
	return found, nil
}
