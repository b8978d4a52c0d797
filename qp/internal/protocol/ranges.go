package protocol

import (
	"cmp"
	"slices"
)

// maxRanges bounds the gaps that a responder keeps track of. A window of 64 MiB has
// as many when every fourth packet is lost.
const maxRanges = 4096

// A seqRange is a run of packets, from first up to but not including end.
type seqRange struct {
	first, end Seq
	untold     int // how many more ACKs are to name it
	reads      int // how many READs were answered in it
	lack       int // how many bytes their responses lack of whole packets
}

// A rangeSet is a set of packets, as ranges that ascend and do not touch.
type rangeSet []seqRange

// search returns the index of the first range that reaches s or beyond.
func (set rangeSet) search(s Seq) int {
	i, _ := slices.BinarySearchFunc(set, s, func(old seqRange, s Seq) int { return cmp.Compare(old.end, s) })
	return i
}

func (set rangeSet) has(s Seq) bool {
	i := set.search(s + 1)
	return i < len(set) && set[i].first <= s
}

// canAdd reports whether adding n would keep the set within maxRanges.
func (set rangeSet) canAdd(n seqRange) bool {
	i := set.search(n.first)
	return len(set) < maxRanges || i < len(set) && set[i].first <= n.end
}

// add joins n to the set.
func (set *rangeSet) add(n seqRange) {
	i := set.search(n.first)
	j := i
	for ; j < len(*set) && (*set)[j].first <= n.end; j++ {
		n.first, n.end = min(n.first, (*set)[j].first), max(n.end, (*set)[j].end)
		n.reads, n.lack = n.reads+(*set)[j].reads, n.lack+(*set)[j].lack
	}
	*set = slices.Replace(*set, i, j, n)
}

// takeBefore removes one run of packets before s from the set and returns it, if there is one.
func (set *rangeSet) takeBefore(s Seq) (taken seqRange, ok bool) {
	if len(*set) == 0 || (*set)[0].first >= s {
		return seqRange{}, false
	}
	lowest := &(*set)[0]
	taken = seqRange{first: lowest.first, end: min(lowest.end, s)}
	if lowest.first = taken.end; lowest.first == lowest.end {
		*set = (*set)[1:]
	}
	if len(*set) == 0 {
		*set = nil
	}
	return taken, true
}
