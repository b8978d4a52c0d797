//go:build linux && (amd64 || arm64)

package uverbs

import (
	"math/bits"
	"os"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/goroce/roce/cmd/internal/exec/abi"
	"github.com/goroce/roce/cmd/internal/exec/child"
)

// An arena is the memory behind one context's file. Its context's lock guards it.
type arena struct {
	file  *os.File
	quota *quota
	end   int64
	free  map[int][]int64 // the offsets of former rings, by their length
}

func newArena(bytes *quota) (*arena, error) {
	fd, err := unix.MemfdCreate("uverbs", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	a := &arena{file: os.NewFile(uintptr(fd), "uverbs"), quota: bytes, free: make(map[int][]int64)}

	// Forbid shrinking. If the program could shorten the file, our next access to a ring would raise SIGBUS.
	if _, err := unix.FcntlInt(a.file.Fd(), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_SEAL); err != nil {
		a.close()
		return nil, os.NewSyscallError("fcntl", err)
	}
	return a, nil
}

func (a *arena) close() { _ = a.file.Close() }

// A ring is a circular queue in memory that we share with the program. The program can overwrite the header,
// so we keep private copies of the sizes and of our own index. We read only the program's index from the
// header, and mask it before use.
type ring struct {
	arena   *arena
	memory  []byte
	offset  int64
	header  *abi.RingHeader
	slotLen int
	mask    uint32
	own     uint32 // the index that this side moves
}

func roundUp(n int) int { return 1 << bits.Len(uint(max(n, 1)-1)) }

// newRing returns an empty ring with room for at least the given number of entries, of entryLen bytes each.
func (a *arena) newRing(entries, entryLen int) (*ring, error) {
	slots, page := roundUp(entries+1), os.Getpagesize()
	r := &ring{arena: a, slotLen: roundUp(entryLen), mask: uint32(slots - 1)}
	length := (abi.Len[abi.RingHeader]() + slots*r.slotLen + page - 1) / page * page
	err := a.quota.take(length)
	if err != nil {
		return nil, err
	}
	if r.offset, err = a.place(length); err == nil {
		if r.memory, err = unix.Mmap(int(a.file.Fd()), r.offset, length, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED); err != nil {
			a.free[length] = append(a.free[length], r.offset)
		}
	}
	if err != nil {
		a.quota.giveBack(length)
		return nil, child.Refuse(unix.ENOMEM, "no memory for a ring of %d bytes, perhaps because of ulimit -f or -v: %v", length, err)
	}
	r.header = abi.HeaderOf(r.memory)
	*r.header = abi.RingHeader{Log2SlotSize: uint32(bits.TrailingZeros(uint(r.slotLen))), IndexMask: r.mask}
	return r, nil
}

// place finds room for a ring. The file grows only as needed, since a limit on file sizes applies.
func (a *arena) place(length int) (offset int64, err error) {
	if free := a.free[length]; len(free) > 0 {
		offset, a.free[length] = free[len(free)-1], free[:len(free)-1]
		return offset, nil
	}
	offset = a.end
	if err = a.file.Truncate(offset + int64(length)); err == nil {
		a.end += int64(length)
	}
	return offset, err
}

// close frees a ring, which may be nil.
func (r *ring) close() {
	if r == nil {
		return
	}
	a, length := r.arena, len(r.memory)
	_ = unix.Munmap(r.memory) // cannot fail for what Mmap returned
	_ = unix.Fallocate(int(a.file.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, r.offset, int64(length))
	a.free[length] = append(a.free[length], r.offset)
	a.quota.giveBack(length)
}

func (r *ring) mapping() abi.Mapping {
	if r == nil {
		return abi.Mapping{}
	}
	return abi.Mapping{Offset: uint64(r.offset), Size: uint32(len(r.memory))}
}

func (r *ring) capacity() uint32 { return r.mask }

func (r *ring) slot(index uint32) []byte {
	return r.memory[abi.Len[abi.RingHeader]()+int(index&r.mask)*r.slotLen:][:r.slotLen]
}

// postedAfter returns how many entries the program has added from an index on.
func (r *ring) postedAfter(index uint32) uint32 {
	return (atomic.LoadUint32(&r.header.Producer) - index) & r.mask
}

// cutAt takes back what the program has added from an index on.
func (r *ring) cutAt(index uint32) { atomic.StoreUint32(&r.header.Producer, index&r.mask) }

// consume gives the n oldest slots back to the program.
func (r *ring) consume(n uint32) {
	r.own += n
	atomic.StoreUint32(&r.header.Consumer, r.own&r.mask)
}

// unread returns how many of our entries the program has yet to take.
func (r *ring) unread() uint32 { return (r.own - r.consumed()) & r.mask }

func (r *ring) consumed() uint32 { return atomic.LoadUint32(&r.header.Consumer) }

// produce adds an entry for the program, and reports whether there was room.
func (r *ring) produce(entry []byte) bool {
	if r.unread() == r.mask {
		return false
	}
	copy(r.slot(r.own), entry)
	r.own++
	atomic.StoreUint32(&r.header.Producer, r.own&r.mask)
	return true
}

// resized returns a new ring with room for the given number of entries, and frees r. It copies n entries of
// r, starting at index from. The new ring's own index is 0.
func (r *ring) resized(entries int, from, n uint32) (*ring, error) {
	if uint32(roundUp(entries+1)) <= n {
		return nil, child.Invalid("the queue holds %d entries, which is more than %d", n, entries)
	}
	bigger, err := r.arena.newRing(entries, r.slotLen)
	if err != nil {
		return nil, err
	}
	for i := range n {
		copy(bigger.slot(i), r.slot(from+i))
	}
	atomic.StoreUint32(&bigger.header.Producer, n)
	r.close()
	return bigger, nil
}

// checkCount returns an error unless a size is in range.
func checkCount(name string, n uint32, least, most int) error {
	if int64(n) < int64(least) || int64(n) > int64(most) {
		return child.Invalid("%s is %d, outside %d to %d", name, int32(n), least, most)
	}
	return nil
}
