//go:build !amd64

package packet

// Elsewhere hash/crc32 uses the best instructions that there are.
const hasWideMultiply = false

func clmul(uint32, []byte) uint32 { panic("unreachable") }
