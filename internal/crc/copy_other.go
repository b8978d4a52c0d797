//go:build !arm64 || race

package crc

var hasOnePass = hasWideMultiply

func onePass(register uint32, dst []byte, src *byte) uint32 { return clmul(register, dst, src) }
