//go:build linux && (amd64 || arm64)

package supervisor

import (
	"errors"
	"os"
	"slices"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
)

func TestBothWaysFindTheSameMappings(t *testing.T) {
	const pages = 6
	page := int(pageSize)
	memory, err := unix.Mmap(-1, 0, pages*page, unix.PROT_READ, unix.MAP_SHARED|unix.MAP_ANON)
	if err != nil {
		t.Fatal(err)
	}
	defer unix.Munmap(memory) //nolint:errcheck // nothing uses it afterwards
	start := uint64(uintptr(unsafe.Pointer(&memory[0])))
	_, private := unix.MmapPtr(-1, 0, unsafe.Pointer(&memory[4*page]), uintptr(page), unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANON|unix.MAP_FIXED)
	_, writable := unix.MmapPtr(-1, 0, unsafe.Pointer(&memory[2*page]), uintptr(page), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON|unix.MAP_FIXED)
	maps, err := os.Open("/proc/self/maps")
	if err = errors.Join(err, private, writable); err != nil {
		t.Fatal(err)
	}
	defer maps.Close()
	e := extent{start + pageSize + 1, start + 5*pageSize}
	scanned, err := scanMappings(maps, e)
	if err != nil || len(scanned) != 4 {
		t.Fatalf("the scan finds %v and %v, want four mappings", scanned, err)
	}
	queried, err := queryMappings(maps, e)
	if errors.Is(err, errors.ErrUnsupported) || errors.Is(err, unix.ENOTTY) {
		t.Skip("the kernel has no PROCMAP_QUERY")
	}
	if err != nil || !slices.Equal(queried, scanned) {
		t.Errorf("the query finds %v and %v, and the scan %v", queried, err, scanned)
	}
}
