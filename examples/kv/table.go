package main

import (
	"fmt"
	"hash/crc32"
	"iter"

	"github.com/goroce/roce/mr"
)

// The table is an array of records, hashed with linear probing. Keys are never
// removed, so a search can stop at the first empty slot.
const (
	slots     = 1024
	entrySize = 248
	slotSize  = mr.RecordHeaderLen + entrySize
)

// An entry holds, in this order, the length of a key, the length of its value, the key and the value. The
// zero entry is an empty slot.
type entry [entrySize]byte

func newEntry(key, value string) (e entry, err error) {
	if room := entrySize - 2; key == "" || len(key)+len(value) > room {
		return e, fmt.Errorf("a key must not be empty, and must fit in %d bytes with its value", room)
	}
	e[0], e[1] = byte(len(key)), byte(len(value))
	copy(e[2:], key+value)
	return e, nil
}

// split returns an empty key if e is empty or malformed.
func (e *entry) split() (key, value string) {
	keyLen, valueLen, text := int(e[0]), int(e[1]), e[2:]
	if keyLen+valueLen > len(text) {
		return "", ""
	}
	return string(text[:keyLen]), string(text[keyLen:][:valueLen])
}

// probe yields the slots in which key may be, in the order to try them.
func probe(key string) iter.Seq[int] {
	home := int(crc32.ChecksumIEEE([]byte(key)) % slots)
	return func(yield func(int) bool) {
		for i := 0; i < slots && yield((home+i)%slots); i++ {
		}
	}
}
