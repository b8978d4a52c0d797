package faults

import (
	"encoding/binary"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/internal/link"
)

// carry sends numbered packets through a queue, one each gap. It returns the numbers in the order of
// their arrival, and the shortest time that one took.
func carry(t *testing.T, cfg Impairment, seed uint64, packets int, gap time.Duration) (arrived []int, quickest time.Duration) {
	synctest.Test(t, func(*testing.T) {
		start := time.Now()
		quickest = time.Hour
		q := newQueue(rand.NewPCG(seed, 0), new(atomic.Uint64), func(b *link.Batch) bool {
			n := int(binary.BigEndian.Uint32(b.Buf))
			arrived, quickest = append(arrived, n), min(quickest, time.Since(start)-time.Duration(n)*gap)
			return true
		})
		for n := range packets {
			q.take(&link.Batch{Buf: binary.BigEndian.AppendUint32(nil, uint32(n))}, fate{{Rule: Rule{Impairment: cfg}}})
			time.Sleep(gap)
		}
		time.Sleep(time.Minute)
		synctest.Wait()
	})
	return arrived, quickest
}

func TestEachFaultHasItsShare(t *testing.T) {
	const packets, gap = 5000, 100 * time.Microsecond
	type tally struct{ lost, twice, late int }
	for cfg, want := range map[Impairment]tally{
		{Loss: 0.1}: {lost: 500}, {Duplicate: 0.1}: {twice: 500}, {Reorder: 0.1}: {late: 500}, {Delay: 3 * time.Millisecond}: {},
	} {
		arrived, quickest := carry(t, cfg, 0, packets, gap)
		distinct := len(slices.Compact(slices.Sorted(slices.Values(arrived))))
		got, highest := tally{lost: packets - distinct, twice: len(arrived) - distinct}, 0
		for _, n := range arrived {
			if highest = max(highest, n); n < highest {
				got.late++
			}
		}
		near := func(got, want int) bool { return got >= want*85/100 && got <= want*115/100 }
		if !near(got.lost, want.lost) || !near(got.twice, want.twice) || !near(got.late, want.late) || quickest != cfg.Delay {
			t.Errorf("%+v gives %+v, the quickest in %v; want about %+v", cfg, got, quickest, want)
		}
	}
}

func TestASeedChoosesThePackets(t *testing.T) {
	run := func(seed uint64) []int {
		arrived, _ := carry(t, Impairment{Loss: 0.1, Duplicate: 0.1}, seed, 200, time.Millisecond)
		return arrived
	}
	if first := run(7); !slices.Equal(first, run(7)) || slices.Equal(first, run(8)) {
		t.Error("want the same packets for one seed, and others for another")
	}
}

func TestAQueueHoldsOnlySoMuch(t *testing.T) {
	if arrived, _ := carry(t, Impairment{Delay: time.Second}, 0, maxHeld+100, 0); len(arrived) != maxHeld {
		t.Errorf("%d packets arrive, want %d", len(arrived), maxHeld)
	}
}

func TestARateDelaysAndThenDrops(t *testing.T) {
	// Each packet of four bytes takes a millisecond, and ten are offered in that time.
	arrived, quickest := carry(t, Impairment{Rate: 32_000}, 0, 10_000, 100*time.Microsecond)
	if want := 1000 + int(maxWait/time.Millisecond); len(arrived) < want-1 || len(arrived) > want+1 || !slices.IsSorted(arrived) || quickest != time.Millisecond {
		t.Errorf("%d packets arrive, the quickest in %v; want %d in order", len(arrived), quickest, want)
	}
}
