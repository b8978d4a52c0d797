package fifo

import (
	"math/rand/v2"
	"slices"
	"testing"
)

func TestAQueueAgreesWithASlice(t *testing.T) {
	const longest = 20
	var q Queue[int]
	var want []int
	random := rand.New(rand.NewPCG(1, 0))
	for i := range 10_000 {
		if len(want) < longest && random.IntN(3) > 0 {
			q.Push(i, -i)
			want = append(want, i, -i)
		} else {
			n := random.IntN(len(want) + 1)
			q.Drop(n)
			want = want[n:]
		}
		if !slices.Equal(q.All(), want) || q.Len() != len(want) || len(want) > 0 && q.First() != want[0] || cap(q.items) > 8*longest {
			t.Fatalf("step %d: the queue has %v in room for %d, want %v", i, q.All(), cap(q.items), want)
		}
	}
}
