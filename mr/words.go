package mr

import (
	"encoding/binary"
	"fmt"
	"sync/atomic"
	"unsafe"
)

const wordSize = 8

// misalignment returns the address of buf modulo the word size.
func misalignment(buf []byte) int {
	return int(uintptr(unsafe.Pointer(unsafe.SliceData(buf))) % wordSize)
}

// wordAt returns the word at offset, which is aligned and inside buf.
func wordAt(buf []byte, offset int) *atomic.Uint64 {
	return (*atomic.Uint64)(unsafe.Pointer((*[wordSize]byte)(buf[offset:])))
}

// Word returns the 8 bytes at offset, in host byte order, so that the program can use them while
// peers apply atomic operations to them. In a Shared region its operations are atomic with respect
// to READs and WRITEs as well. The word must be aligned in memory.
func (r *Region) Word(offset int) (*atomic.Uint64, error) {
	if offset < 0 || !within(uint64(offset), wordSize, len(r.buf)) || (misalignment(r.buf)+offset)%wordSize != 0 {
		return nil, fmt.Errorf("mr: offset %d is no aligned word of a slice of %d bytes", offset, len(r.buf))
	}
	return wordAt(r.buf, offset), nil
}

// loadWords copies from buf at offset into p, a whole word at a time, ascending.
func loadWords(p, buf []byte, offset int) {
	for len(p) > 0 {
		skip, n := offset%wordSize, wordSize
		value := wordAt(buf, offset-skip).Load()
		if skip == 0 && len(p) >= wordSize {
			binary.NativeEndian.PutUint64(p, value)
		} else {
			var word [wordSize]byte
			binary.NativeEndian.PutUint64(word[:], value)
			n = copy(p, word[skip:])
		}
		p, offset = p[n:], offset+n
	}
}

// storeWords copies p into buf at offset, a whole word at a time, ascending.
func storeWords(buf []byte, offset int, p []byte) {
	for len(p) > 0 {
		skip, n := offset%wordSize, wordSize
		word := wordAt(buf, offset-skip)
		if skip == 0 && len(p) >= wordSize {
			word.Store(binary.NativeEndian.Uint64(p))
		} else {
			n = merge(word, skip, p)
		}
		p, offset = p[n:], offset+n
	}
}

// merge replaces a word's bytes from skip onwards with those of p, and returns how many it
// replaced. It does not undo concurrent writes to the word's other bytes.
func merge(word *atomic.Uint64, skip int, p []byte) (n int) {
	for {
		var b [wordSize]byte
		old := word.Load()
		binary.NativeEndian.PutUint64(b[:], old)
		n = copy(b[skip:], p)
		if word.CompareAndSwap(old, binary.NativeEndian.Uint64(b[:])) {
			return n
		}
	}
}
