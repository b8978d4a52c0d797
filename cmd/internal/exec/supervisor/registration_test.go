//go:build linux && (amd64 || arm64)

package supervisor

import (
	"math/rand/v2"
	"slices"
	"testing"
)

// Registrations come and go, and overlap each other and what is unmapped. The model has a flag for each byte.
func TestRegistrationsLoseWhatIsUnmapped(t *testing.T) {
	const space = 300
	random, m := rand.New(rand.NewPCG(1, 2)), &memory{all: new(memories), users: 1 << 30}
	draw := func(longest uint64) extent {
		start := random.Uint64N(space - longest)
		return extent{start, start + 1 + random.Uint64N(longest)}
	}
	var live []*registration
	lost := make(map[*registration]*[space]bool)
	for range 20000 {
		switch i := random.IntN(60); {
		case i >= len(live):
			r := m.register(draw(100), false)
			live, lost[r] = append(live, r), new([space]bool)
		case i%3 == 0:
			live[i].Close()
			live = slices.Delete(live, i, i+1)
		default:
			e := draw(20)
			m.lose(e)
			for _, r := range live {
				copy(lost[r][e.start:e.end], slices.Repeat([]bool{true}, space))
			}
		}
		for _, r := range live {
			e := draw(10)
			want := e.start >= r.node.start && e.end <= r.node.end && !slices.Contains(lost[r][e.start:e.end], true)
			if err := r.access(func([]byte, pointer) error { return nil }, make([]byte, e.end-e.start), pointer(e.start)); (err == nil) != want {
				t.Fatalf("an access to %v of %v, which keeps %v, gives %v", e, r.node.extent, r.mapped, err)
			}
		}
	}
	for _, r := range live {
		r.Close()
	}
	if m.registered != nil {
		t.Error("closed registrations are still in the tree")
	}
}
