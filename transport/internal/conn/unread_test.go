package conn

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/goroce/roce/internal/verbs"
)

// The reader takes, lends and gives up at random.
func TestUnreadActsLikeABuffer(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var (
			u     Unread
			lent  []byte
			model bytes.Buffer
		)
		random := rand.NewChaCha8([32]byte{})
		size := rapid.OneOf(rapid.IntRange(0, 2*pageSize), rapid.Just(pageSize))
		t.Repeat(map[string]func(*rapid.T){
			"put": func(t *rapid.T) {
				p := make([]byte, size.Draw(t, "size"))
				_, _ = random.Read(p)
				u.Put(verbs.Payload(p))
				model.Write(p)
			},
			"lend": func(t *rapid.T) {
				if lent == nil {
					lent = make([]byte, size.Draw(t, "size"))
					u.Lend(lent)
				}
			},
			"recall": func(t *rapid.T) {
				if err := u.Recall(); err != nil {
					t.Fatal(err)
				}
				clear(lent)
				lent = nil
			},
			"take": func(t *rapid.T) {
				p := make([]byte, len(lent)+size.Draw(t, "size"))
				if lent != nil && rapid.Bool().Draw(t, "in place") {
					p = lent
				}
				if n, err := u.Take(p); err != nil || !bytes.Equal(p[:n], model.Next(len(p))) {
					t.Fatalf("took the wrong %d bytes: %v", n, err)
				}
				lent = nil
			},
			"look": func(t *rapid.T) {
				if lent != nil {
					t.Skip("some bytes are not in the pages")
				}
				offset := rapid.IntRange(0, u.Len()).Draw(t, "offset")
				n := rapid.IntRange(0, u.Len()-offset).Draw(t, "n")
				if got := bytes.Join(slices.Collect(u.pages.Slices(offset, n)), nil); !bytes.Equal(got, model.Bytes()[offset:][:n]) {
					t.Fatal("saw the wrong bytes")
				}
			},
			"": func(t *rapid.T) {
				if held := len(u.pages.pages); u.Len() != model.Len() || held > min(u.pages.Len(), u.pages.Len()/pageSize+2) {
					t.Fatalf("%d bytes with %d pages, want %d bytes", u.Len(), held, model.Len())
				}
			},
		})
	})
}
