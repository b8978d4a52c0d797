package packet

import (
	"hash/crc32"
	"math/rand/v2"
	"testing"
)

func TestFoldAgreesWithTheTables(t *testing.T) {
	random, p := rand.NewChaCha8([32]byte{}), make([]byte, 4200)
	_, _ = random.Read(p)
	for n := range len(p) {
		crc := uint32(random.Uint64())
		if got, want := fold(crc, p[:n]), crc32.Update(crc, crc32.IEEETable, p[:n]); got != want {
			t.Fatalf("%d bytes: got %#x, want %#x", n, got, want)
		}
	}
}

// With GODEBUG=cpu.pclmulqdq=off this shows what fold gains where it is used.
func BenchmarkFold(b *testing.B) {
	payload := make([]byte, 4096)
	for name, sum := range map[string]func() uint32{
		"fold":       func() uint32 { return fold(0, payload) },
		"hash-crc32": func() uint32 { return crc32.ChecksumIEEE(payload) },
	} {
		b.Run(name, func(b *testing.B) {
			b.SetBytes(int64(len(payload)))
			for b.Loop() {
				sum()
			}
		})
	}
}
