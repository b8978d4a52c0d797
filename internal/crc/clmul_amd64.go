// The race detector cannot see what assembly copies.

//go:build !race

package crc

import "golang.org/x/sys/cpu"

// hasWideMultiply is true if the processor has VPCLMULQDQ. Package cpu tells of that, and hash/crc32 uses it,
// only beside AVX-512, which many such processors lack.
var hasWideMultiply = cpu.X86.HasAVX2 && extendedFeatures()&(1<<10) != 0

// extendedFeatures returns ECX of CPUID's leaf 7.
func extendedFeatures() uint32

// clmul runs the CRC's register over p, whose length is a multiple of 16 and at least 32. The method is that of
// Gopal et al., "Fast CRC Computation for Generic Polynomials Using PCLMULQDQ Instruction" (Intel, 2009).
// Unless from is nil it fills p from there as it goes, and the length must then be a multiple of 128.
//
//go:noescape
func clmul(register uint32, p []byte, from *byte) uint32

// folds has a pair of factors for each distance by which clmul moves 16 bytes forward, one for each half of them.
//
//nolint:unused // the assembly reads it
var folds = func() (factors [5][2]uint64) {
	for i, bytes := range [...]int{128, 96, 64, 32, 16} {
		factors[i] = [2]uint64{factor(8*bytes + 32), factor(8*bytes - 32)}
	}
	return factors
}()

// reduction has what takes the last 16 bytes to 4: a factor, and then the polynomial and its reciprocal
// for Barrett's division.
//
//nolint:unused // the assembly reads it
var reduction = [4]uint64{factor(64), 0, 0x1DB710641, 0x1F7011641}

// factor returns x^n. The product of two reflected numbers lies one bit low, which the shift makes up for.
//
//nolint:unused // but for those two
func factor(n int) uint64 { return uint64(repeat(timesX, n)) << 1 }
