package protocol

import (
	"math/rand/v2"
	"slices"
	"testing"
)

// runsOf returns the ranges of a set that has a bool for each packet.
func runsOf(set []bool) (runs rangeSet) {
	for s := range Seq(len(set)) {
		switch {
		case !set[s]:
		case s > 0 && set[s-1]:
			runs[len(runs)-1].end++
		default:
			runs = append(runs, seqRange{first: s, end: s + 1})
		}
	}
	return runs
}

func TestRangesAgreeWithASet(t *testing.T) {
	const packets, longest = 100, 6
	for seed := range uint64(50) {
		random := rand.New(rand.NewPCG(seed, 0))
		var ss rangeSet
		set := make([]bool, packets+longest)
		for step := range 200 {
			s := Seq(random.IntN(packets))
			if ss.has(s) != set[s] {
				t.Fatalf("seed %d, step %d: has(%d) is %t in %v", seed, step, s, !set[s], ss)
			}
			if random.IntN(3) > 0 {
				n := seqRange{first: s, end: s + 1 + Seq(random.IntN(longest))}
				ss.add(n)
				copy(set[n.first:n.end], slices.Repeat([]bool{true}, longest))
			} else {
				var want seqRange
				if runs := runsOf(set[:s]); runs != nil {
					want = runs[0]
				}
				if got, ok := ss.takeBefore(s); got != want || ok != (want != seqRange{}) {
					t.Fatalf("seed %d, step %d: took %v before %d, want %v", seed, step, got, s, want)
				}
				clear(set[want.first:want.end])
			}
			// The responder takes nil for the empty set.
			if want := runsOf(set); !slices.Equal(ss, want) || (ss == nil) != (want == nil) {
				t.Fatalf("seed %d, step %d: the ranges are %v, want %v", seed, step, ss, want)
			}
		}
	}
}

func TestFullRangesTakeOnlyWhatJoinsThem(t *testing.T) {
	var full rangeSet
	for i := range Seq(maxRanges) {
		full.add(seqRange{first: 4*i + 2, end: 4*i + 3})
	}
	for _, from := range []Seq{0, 4*maxRanges - 8} {
		for s := from; s < from+16; s++ {
			n, grown := seqRange{first: s, end: s + 1}, slices.Clone(full)
			grown.add(n)
			if got := full.canAdd(n); got != (len(grown) <= maxRanges) {
				t.Errorf("canAdd(%v) is %t, and adding it gives %d", n, got, len(grown))
			}
		}
	}
}
