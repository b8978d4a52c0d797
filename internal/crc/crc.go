// Package crc computes the CRC-32 of the ICRC as fast as the processor allows. Its functions work on the CRC's
// register, which is the complement of the sum that hash/crc32 gives.
package crc

import (
	"encoding/binary"
	"hash/crc32"
)

// Update runs the register over p.
func Update(register uint32, p []byte) uint32 {
	switch {
	case slowTables:
		return ^fold(^register, p)
	case hasWideMultiply:
		if n := len(p) &^ 15; n >= 32 {
			register, p = clmul(register, p[:n], nil), p[n:]
		}
		for ; len(p) >= 4; p = p[4:] {
			register = ShiftWord(register ^ binary.LittleEndian.Uint32(p))
		}
		if len(p) == 0 { // as in any well-formed packet
			return register
		}
	}
	return ^crc32.Update(^register, crc32.IEEETable, p)
}

// Copy fills dst from src, and runs the register over what it has stored. Where it can it does both in one pass,
// so that the sum is made while the next bytes come from memory.
func Copy(register uint32, dst, src []byte) uint32 {
	if src = src[:len(dst)]; hasOnePass && len(dst) > 0 && len(dst)%128 == 0 {
		return onePass(register, dst, &src[0])
	}
	Move(dst, src)
	return Update(register, dst)
}

// Move fills dst from src. Without AVX the runtime copies a long unaligned run a byte at a time, so this
// splits a run into pieces that stay on the fast path.
func Move(dst, src []byte) {
	const longestFast = 2048
	for ; len(dst) > longestFast; dst, src = dst[longestFast:], src[longestFast:] {
		copy(dst[:longestFast], src)
	}
	copy(dst, src)
}
