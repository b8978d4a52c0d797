// The race detector cannot see what assembly copies.

//go:build !race

package crc

import "golang.org/x/sys/cpu"

var hasOnePass = cpu.ARM64.HasCRC32

// onePass is Copy for a length that is a multiple of 128, and not 0.
//
//go:noescape
func onePass(register uint32, dst []byte, src *byte) uint32
