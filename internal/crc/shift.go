package crc

import "hash/crc32"

// This file does arithmetic on the CRC-32 register, so that a CRC can be adjusted without being
// computed again. The register is a polynomial over GF(2), modulo the CRC's own polynomial, with
// the constant term in the top bit. Running over a zero byte multiplies the register by x^8.

const one = 1 << 31

func timesX(r uint32) uint32 { return r>>1 ^ crc32.IEEE&-(r&1) }

func overX(r uint32) uint32 {
	if r&one != 0 {
		return (r^crc32.IEEE)<<1 | 1
	}
	return r << 1
}

func multiply(a, b uint32) (product uint32) {
	for ; a != 0; a, b = a<<1, timesX(b) {
		product ^= b & -(a >> 31)
	}
	return product
}

func repeat(step func(uint32) uint32, n int) uint32 {
	r := uint32(one)
	for range n {
		r = step(r)
	}
	return r
}

// A Shift runs the register over a fixed number of zero bytes.
type Shift [4][256]uint32

// NewShift returns the Shift for so many bytes.
func NewShift(bytes int) *Shift {
	s := new(Shift)
	factor := repeat(timesX, 8*bytes)
	for i := range s {
		for b := range s[i] {
			s[i][b] = multiply(uint32(b)<<(8*i), factor)
		}
	}
	return s
}

// Apply returns what becomes of a register.
func (s *Shift) Apply(r uint32) uint32 {
	return s[0][byte(r)] ^ s[1][byte(r>>8)] ^ s[2][byte(r>>16)] ^ s[3][r>>24]
}

var (
	wordShift = *NewShift(4)

	// These tables hold the factors that undo a count of zero bytes: one is indexed by the low 8
	// bits of the count, and the other by the rest. That is enough, since an IP packet is at most
	// 64 KiB long.
	backBytes  = powers(repeat(overX, 8))
	backBlocks = powers(repeat(overX, 8*256))
)

// ShiftWord runs the register over four zero bytes.
func ShiftWord(r uint32) uint32 { return wordShift.Apply(r) }

func powers(factor uint32) (p [256]uint32) {
	p[0] = one
	for i := 1; i < len(p); i++ {
		p[i] = multiply(p[i-1], factor)
	}
	return p
}

// Unshift runs the register backwards over n zero bytes.
func Unshift(r uint32, n int) uint32 {
	return multiply(multiply(r, backBytes[byte(n)]), backBlocks[byte(n>>8)])
}
