package crc

import (
	"bytes"
	"hash/crc32"
	"math/rand/v2"
	"testing"
)

var sums = map[string]func(uint32, []byte) uint32{
	"fold":   fold,
	"Update": func(crc uint32, p []byte) uint32 { return ^Update(^crc, p) },
	"Copy": func(crc uint32, p []byte) uint32 {
		const guard = 0xa5
		start := int(crc % 32)
		buf := bytes.Repeat([]byte{guard}, start+len(p)+32)
		want := bytes.Clone(buf)
		copy(want[start:], p)
		if crc = ^Copy(^crc, buf[start:][:len(p)], p); !bytes.Equal(buf, want) {
			return ^crc
		}
		return crc
	},
}

func checkSums(t *testing.T, crc uint32, p []byte) {
	want := crc32.Update(crc, crc32.IEEETable, p)
	for name, sum := range sums {
		if got := sum(crc, p); got != want {
			t.Fatalf("%s of %d bytes: got %#x, want %#x", name, len(p), got, want)
		}
	}
}

func TestSumsAtEveryLengthAndAlignment(t *testing.T) {
	const longest, alignments = 4200, 32
	random, p := rand.NewChaCha8([32]byte{}), make([]byte, longest+alignments)
	_, _ = random.Read(p)
	for n := range longest {
		for start := range alignments {
			if !testing.Short() || start == n%alignments {
				checkSums(t, uint32(random.Uint64()), p[start:][:n])
			}
		}
	}
}

func FuzzSums(f *testing.F) {
	f.Add(uint32(1), uint8(3), make([]byte, 300))
	f.Fuzz(func(t *testing.T, crc uint32, start uint8, p []byte) { checkSums(t, crc, p[min(int(start), len(p)):]) })
}

// With GODEBUG=cpu.pclmulqdq=off this shows what fold gains where it is used.
func BenchmarkFold(b *testing.B) {
	payload := make([]byte, 1024)
	for name, sum := range map[string]func() uint32{
		"fold":       func() uint32 { return fold(0, payload) },
		"Update":     func() uint32 { return Update(0, payload) },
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
