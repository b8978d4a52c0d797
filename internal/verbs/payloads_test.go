package verbs_test

import (
	"bytes"
	"slices"
	"testing"

	"github.com/goroce/roce/internal/verbs"
	"github.com/goroce/roce/packet"
)

func TestCutsOfARun(t *testing.T) {
	const size, packets = 8, 4
	var run, message []byte
	for i := range packets * size {
		message = append(message, byte(i+1))
	}
	for payload := range slices.Chunk(message, size) {
		run = (&packet.Packet{BTH: packet.BTH{Opcode: packet.RCWriteMiddle}, Payload: payload}).Append(run)
	}
	for from := range len(message) + 1 {
		for to := from; to <= len(message)+1; to++ {
			_, rest := verbs.Middles(run, size).Cut(from)
			p, _ := rest.Cut(to - from)
			parts, want := slices.Collect(p.All()), message[from:min(to, len(message))]
			if got := slices.Concat(parts...); !bytes.Equal(got, want) || p.Len() != len(want) || p.Parts() != max(1, len(parts)) {
				t.Fatalf("from %d to %d: %d bytes in %d parts: %v", from, to, p.Len(), p.Parts(), parts)
			}
		}
	}
}
