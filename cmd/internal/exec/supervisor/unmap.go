//go:build linux && (amd64 || arm64)

package supervisor

import (
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

// This file follows the calls by which a program gives up memory that it may have registered.
//
// A NIC pins the pages of a region and keeps to them, whatever the program maps in their place. We reach memory
// by its address, and would find the new contents. So a registration loses each such range before the kernel
// carries the call out.

// unmap takes from the caller's registrations what a call is about to unmap.
func (c *call) unmap() {
	m := c.memories.of(int(c.thread))
	if m == nil {
		return
	}
	switch a := &c.args; c.call {
	case unix.SYS_MUNMAP, unix.SYS_MMAP, unix.SYS_REMAP_FILE_PAGES:
		m.lose(pages(a[0], a[1]))
	case unix.SYS_MREMAP:
		c.remap(m, pages(a[0], a[1]), roundUp(a[2]), a[3], a[4])
	case unix.SYS_MADVISE:
		// MADV_REMOVE frees only shared pages, and MADV_DONTNEED only private ones.
		e, frees := pages(a[0], a[1]), func(in mapping) bool { return in.isShared() == (int32(a[2]) == unix.MADV_REMOVE) }
		c.loseMappings(m, e, frees)
	case unix.SYS_BRK:
		m.lose(m.shrinkHeap(roundUp(a[0])))
	case unix.SYS_SHMAT:
		var segment unix.SysvShmDesc
		if _, err := unix.SysvShmCtl(int(int32(a[0])), unix.IPC_STAT, &segment); err == nil {
			m.lose(pages(a[1]&^(pageSize-1), segment.Segsz))
		}
	case unix.SYS_SHMDT:
		c.loseMappings(m, extent{a[0], ^uint64(0)}, func(in mapping) bool { return in.isSegment() && in.start-in.offset == a[0] })
	}
}

var pageSize = uint64(os.Getpagesize())

func roundUp(n uint64) uint64 { return (n + pageSize - 1) &^ (pageSize - 1) }

// pages returns the extent that the kernel takes a call's arguments for. It is empty if the kernel refuses them.
func pages(start, length uint64) extent {
	if start%pageSize != 0 || int64(start+roundUp(length)) < 0 {
		return extent{}
	}
	return extent{start, start + roundUp(length)}
}

// loseMappings takes away the parts of e that lie in some of the mappings.
func (c *call) loseMappings(m *memory, e extent, affected func(mapping) bool) {
	if !m.isRegistered(e) {
		return
	}
	mappings, _ := c.mappings(e) // it fails if the caller has been killed
	for _, in := range mappings {
		if affected(in) {
			m.lose(extent{max(in.start, e.start), min(in.end, e.end)})
		}
	}
}

// remap foresees what mremap will do. A mapping that grows where it is keeps its pages, so that a program
// need not register a buffer again if realloc has not moved it.
func (c *call) remap(m *memory, old extent, length, flags, to uint64) {
	resized := extent{old.start, old.start + length}
	switch {
	case length == 0:
	case flags&unix.MREMAP_FIXED != 0:
		m.lose(pages(to, length))
		m.lose(old)
	case flags&unix.MREMAP_DONTUNMAP != 0:
		m.lose(old)
	case resized.end <= old.end:
		m.lose(extent{resized.end, old.end})
	case flags&unix.MREMAP_MAYMOVE != 0 && m.isRegistered(old):
		mappings, _ := c.mappings(resized) // it fails if the caller has been killed
		if slices.ContainsFunc(mappings, func(in mapping) bool { return in.end > old.end }) {
			m.lose(old)
		}
	}
}
