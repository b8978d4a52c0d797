package crc

import (
	"encoding/binary"
	"hash/crc32"
	"runtime"

	"golang.org/x/sys/cpu"
)

// slowTables is true on a processor without a carry-less multiply, such as the default processor of
// many virtual machines. There hash/crc32 looks up each byte in a table, so fold is used instead.
// On a real processor fold is 1.7 times as fast as the tables (see BenchmarkFold). In an emulated
// guest it doubles the goodput, which is otherwise below rxe's.
var slowTables = runtime.GOARCH == "amd64" && !cpu.X86.HasPCLMULQDQ

// fold computes the same as [crc32.Update], but uses only shifts and XORs until the last few words. The
// CRC's polynomial divides x^300 + x^155 + x^117 + x^89 + 1, so the CRC stays the same when a set
// bit is cleared and the bits 145, 183, 211 and 300 places later are flipped.
func fold(crc uint32, p []byte) uint32 {
	const reach = 5 * 8 // how many bytes after a word its flips can reach
	if len(p) < 2*reach {
		return crc32.Update(crc, crc32.IEEETable, p)
	}
	le := binary.LittleEndian
	var a, b, c, d, e uint64 = uint64(^crc), 0, 0, 0, 0 // the flips to apply to the next five words

	// An emulator runs this a third faster than the plain loop below.
	for ; len(p) >= 64+reach; p = p[64:] {
		a, b, c, d, e = clearWord(a^le.Uint64(p), b, c, d, e)
		a, b, c, d, e = clearWord(a^le.Uint64(p[8:]), b, c, d, e)
		a, b, c, d, e = clearWord(a^le.Uint64(p[16:]), b, c, d, e)
		a, b, c, d, e = clearWord(a^le.Uint64(p[24:]), b, c, d, e)
		a, b, c, d, e = clearWord(a^le.Uint64(p[32:]), b, c, d, e)
		a, b, c, d, e = clearWord(a^le.Uint64(p[40:]), b, c, d, e)
		a, b, c, d, e = clearWord(a^le.Uint64(p[48:]), b, c, d, e)
		a, b, c, d, e = clearWord(a^le.Uint64(p[56:]), b, c, d, e)
	}
	for ; len(p) >= 8+reach; p = p[8:] {
		a, b, c, d, e = clearWord(a^le.Uint64(p), b, c, d, e)
	}
	var register uint32
	for _, flips := range [...]uint64{a, b, c, d, e} {
		w := le.Uint64(p) ^ flips
		register, p = ShiftWord(ShiftWord(register^uint32(w))^uint32(w>>32)), p[8:]
	}
	return crc32.Update(^register, crc32.IEEETable, p)
}

// clearWord takes the pending flips of the four words after w, and adds the flips that make up for
// clearing w. It returns the pending flips of the five words after w.
func clearWord(w, b, c, d, e uint64) (_, _, _, _, _ uint64) {
	return b, c ^ w<<17 ^ w<<55, d ^ w>>47 ^ w>>9 ^ w<<19, e ^ w>>45 ^ w<<44, w >> 20
}
