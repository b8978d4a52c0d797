//go:build linux && (amd64 || arm64)

package supervisor

import (
	"cmp"
	"math/rand/v2"
)

// An extent is a range of addresses, without its end.
type extent struct{ start, end uint64 }

func (e extent) overlaps(other extent) bool { return max(e.start, other.start) < min(e.end, other.end) }

// An intervals is an interval tree, which finds the registrations that overlap an extent. It is a treap, and
// nil is the empty one.
type intervals struct {
	extent
	of          *registration
	priority    uint64 // also orders the extents that have the same start
	furthest    uint64 // the greatest end in the tree
	left, right *intervals
}

func newInterval(e extent, of *registration) *intervals {
	return &intervals{extent: e, of: of, priority: rand.Uint64(), furthest: e.end}
}

func (t *intervals) precedes(other *intervals) bool {
	return cmp.Or(cmp.Compare(t.start, other.start), cmp.Compare(t.priority, other.priority)) < 0
}

func (t *intervals) withChildren(left, right *intervals) *intervals {
	t.left, t.right, t.furthest = left, right, t.end
	if left != nil {
		t.furthest = max(t.furthest, left.furthest)
	}
	if right != nil {
		t.furthest = max(t.furthest, right.furthest)
	}
	return t
}

// split returns the nodes that precede at, and those that follow it. If at is in t, it is left out.
func (t *intervals) split(at *intervals) (before, after *intervals) {
	switch {
	case t == nil:
		return nil, nil
	case t == at:
		return t.left, t.right
	case t.precedes(at):
		before, after = t.right.split(at)
		return t.withChildren(t.left, before), after
	}
	before, after = t.left.split(at)
	return before, t.withChildren(after, t.right)
}

func join(before, after *intervals) *intervals {
	switch {
	case before == nil || after == nil:
		return cmp.Or(before, after)
	case before.priority > after.priority:
		return before.withChildren(before.left, join(before.right, after))
	}
	return after.withChildren(join(before, after.left), after.right)
}

func (t *intervals) with(node *intervals) *intervals {
	before, after := t.split(node)
	return join(join(before, node), after)
}

func (t *intervals) without(node *intervals) *intervals { return join(t.split(node)) }

// overlapping appends the registrations that overlap e to found.
func (t *intervals) overlapping(e extent, found []*registration) []*registration {
	if t == nil || t.furthest <= e.start {
		return found
	}
	if found = t.left.overlapping(e, found); t.start >= e.end {
		return found
	}
	if t.overlaps(e) {
		found = append(found, t.of)
	}
	return t.right.overlapping(e, found)
}
