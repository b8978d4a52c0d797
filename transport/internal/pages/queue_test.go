package pages

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"

	"pgregory.net/rapid"
)

func TestQueueActsLikeABuffer(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var (
			q     Queue
			model bytes.Buffer
		)
		random := rand.NewChaCha8([32]byte{})
		size := rapid.OneOf(rapid.IntRange(0, 2*Size), rapid.Just(Size))
		t.Repeat(map[string]func(*rapid.T){
			"append": func(t *rapid.T) {
				p := make([]byte, size.Draw(t, "size"))
				_, _ = random.Read(p)
				if err := q.Append(p); err != nil {
					t.Fatal(err)
				}
				model.Write(p)
			},
			"take": func(t *rapid.T) {
				p := make([]byte, size.Draw(t, "size"))
				if n, err := q.Take(p); err != nil || !bytes.Equal(p[:n], model.Next(len(p))) {
					t.Fatalf("took the wrong %d bytes: %v", n, err)
				}
			},
			"look": func(t *rapid.T) {
				offset := rapid.IntRange(0, q.Len()).Draw(t, "offset")
				n := rapid.IntRange(0, q.Len()-offset).Draw(t, "n")
				if got := bytes.Join(slices.Collect(q.Slices(offset, n)), nil); !bytes.Equal(got, model.Bytes()[offset:][:n]) {
					t.Fatal("saw the wrong bytes")
				}
			},
			"": func(t *rapid.T) {
				if q.Len() != model.Len() || q.Pages() > min(q.Len(), q.Len()/Size+2) {
					t.Fatalf("%d bytes in %d pages, want %d bytes", q.Len(), q.Pages(), model.Len())
				}
			},
		})
	})
}
