//go:build !amd64 || race

package crc

// Elsewhere hash/crc32 uses the best instructions that there are.
const hasWideMultiply = false

func clmul(uint32, []byte, *byte) uint32 { panic("unreachable") }
