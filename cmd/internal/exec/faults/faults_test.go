package faults

import (
	"errors"
	"net/netip"
	"testing"
	"time"
)

var a, b, c, stranger = netip.MustParseAddr("10.0.0.1"), netip.MustParseAddr("10.0.0.2"), netip.MustParseAddr("10.0.0.3"), netip.MustParseAddr("10.0.0.9")

func newJob() *Fabric {
	f := NewFabric(0)
	for _, member := range []netip.Addr{a, b, c} {
		f.setMember(member, true)
	}
	return f
}

// way returns all that a packet meets.
func (f *Fabric) way(from, to netip.Addr) (all fate) {
	if f.Has(from) {
		all = f.fateAt(from, to, true)
	}
	if f.Has(to) {
		all = append(all, f.fateAt(to, from, false)...)
	}
	return all
}

func TestEachRuleMeetsAPacketOnce(t *testing.T) {
	f := newJob()
	const job, ofA, ofB, ab, aStranger time.Duration = 1, 10, 100, 1000, 10000
	for scope, delay := range map[Scope]time.Duration{{}: job, ScopeOf(a): ofA, ScopeOf(b): ofB, ScopeOf(b, a): ab, ScopeOf(a, stranger): aStranger} {
		f.Change(scope, func(r *Rule) { r.Delay = delay })
	}
	for ends, want := range map[[2]netip.Addr]time.Duration{
		{a, a}: job + ofA, {a, b}: job + ofA + ofB + ab, {a, c}: job + ofA, {c, c}: job, {a, stranger}: job + ofA + aStranger, {c, stranger}: job,
	} {
		if there, back := f.way(ends[0], ends[1]).sum().Delay, f.way(ends[1], ends[0]).sum().Delay; there != want || back != want {
			t.Errorf("between %v the delays are %d and %d, want %d", ends, there, back, want)
		}
	}
}

func TestPartitionsAndHealing(t *testing.T) {
	f := newJob()
	want := func(when string, blocked [4]bool) {
		t.Helper()
		if got := [4]bool{f.way(a, b).blocks(), f.way(c, a).blocks(), f.way(b, c).blocks(), f.way(a, a).blocks()}; got != blocked {
			t.Errorf("%s: a-b, c-a, b-c and a-a are blocked: %v, want %v", when, got, blocked)
		}
	}
	cut, heal := func(r *Rule) { r.Cut = true }, func(r *Rule) { r.Cut = false }
	f.Change(ScopeOf(a), cut)
	want("a is cut off", [4]bool{true, true, false, false})
	f.Change(ScopeOf(a, b), cut)
	f.Change(ScopeOf(c, b), cut)
	f.Undo(ScopeOf(a), heal)
	want("a is healed", [4]bool{false, false, true, false})
	f.Undo(Scope{}, heal)
	if f.rules.Load() != nil {
		t.Error("a healed fabric still has rules to look at")
	}
	f.Change(ScopeOf(a), func(r *Rule) { r.Down = true })
	want("a is down", [4]bool{true, true, false, true})
}

func TestTheNthCallFails(t *testing.T) {
	var calls Calls
	planned := errors.New("planned")
	if err := calls.Fail("ibv_create_qp", "rxe1", 2, planned); err != nil {
		t.Fatal(err)
	}
	for i, call := range [][2]string{{"ibv_create_qp", "rxe0"}, {"ibv_create_cq", "rxe1"}, {"ibv_create_qp", "rxe1"}, {"ibv_create_qp_ex", "rxe1"}, {"ibv_create_qp", "rxe1"}} {
		if err := calls.Count(call[0], call[1]); (err != nil) != (i == 3) {
			t.Errorf("call %d gives %v", i, err)
		}
	}
}
