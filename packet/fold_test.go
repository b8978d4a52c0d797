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
