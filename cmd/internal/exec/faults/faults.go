// Package faults makes things go wrong in a job: on the way between its devices, where packets are lost, delayed,
// reordered and duplicated, and in the calls of its programs.
package faults

import (
	"maps"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"
)

// An Impairment says what a link does to packets. The zero value leaves them alone.
type Impairment struct {
	Loss, Reorder, Duplicate float64 // probabilities, from 0 to 1
	Delay                    time.Duration
	Rate                     float64 // in bits a second, or 0 for no limit
}

// A Rule is what happens to the packets in a scope.
type Rule struct {
	Impairment
	Cut  bool // none passes between two devices
	Down bool // nor does one from a device to itself
}

// A Scope is all packets of a job, which is the zero value, or those of one address, or those between two.
type Scope struct{ a, b netip.Addr }

// ScopeOf returns the scope of up to two addresses, in either order.
func ScopeOf(addrs ...netip.Addr) Scope {
	var pair [2]netip.Addr
	copy(pair[:], addrs)
	a, b := pair[0].WithZone(""), pair[1].WithZone("")
	if a.Less(b) {
		a, b = b, a
	}
	return Scope{a, b}
}

// Covers reports whether s names every address that other does.
func (s Scope) Covers(other Scope) bool {
	return s == other || other == Scope{} || !other.b.IsValid() && (s.a == other.a || s.b == other.a)
}

// A Fabric is the network between a job's devices, and from them to others. It is safe for concurrent use.
type Fabric struct {
	seed uint64

	// The packets' way reads these without a lock, so a change replaces them.
	rules   atomic.Pointer[map[Scope]Rule] // nil if there are none
	members atomic.Pointer[map[netip.Addr]bool]

	mu sync.Mutex // serialises changes
}

// NewFabric returns a fabric without faults. The seed chooses the packets that later ones strike.
func NewFabric(seed uint64) *Fabric {
	f := &Fabric{seed: seed}
	f.members.Store(&map[netip.Addr]bool{})
	return f
}

// Change edits the rule of a scope. The packets that are sent or read after it has returned meet the new one.
func (f *Fabric) Change(s Scope, edit func(*Rule)) {
	f.changeAll(func(rules map[Scope]Rule) {
		r := rules[s]
		edit(&r)
		rules[s] = r
	})
}

// Undo is Change for each scope that has a rule and covers s. It reports false if that has changed nothing, although a
// wider scope has something to undo.
func (f *Fabric) Undo(s Scope, edit func(*Rule)) (ok bool) {
	changed, remains := false, false
	f.changeAll(func(rules map[Scope]Rule) {
		for scope, was := range rules {
			r := was
			if edit(&r); scope.Covers(s) {
				rules[scope], changed = r, changed || r != was
			} else if s.Covers(scope) {
				remains = remains || r != was
			}
		}
	})
	return changed || !remains
}

// Rules returns how many scopes have one.
func (f *Fabric) Rules() int {
	if rules := f.rules.Load(); rules != nil {
		return len(*rules)
	}
	return 0
}

func (f *Fabric) changeAll(edit func(map[Scope]Rule)) {
	f.mu.Lock()
	defer f.mu.Unlock()
	rules := make(map[Scope]Rule)
	if old := f.rules.Load(); old != nil {
		maps.Copy(rules, *old)
	}
	edit(rules)
	if maps.DeleteFunc(rules, func(_ Scope, r Rule) bool { return r == Rule{} }); len(rules) == 0 {
		f.rules.Store(nil)
	} else {
		f.rules.Store(&rules)
	}
}

// Has reports whether an address is that of a device of the job.
func (f *Fabric) Has(addr netip.Addr) bool { return (*f.members.Load())[addr.WithZone("")] }

func (f *Fabric) setMember(addr netip.Addr, is bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	members := maps.Clone(*f.members.Load())
	if members[addr] = true; !is {
		delete(members, addr)
	}
	f.members.Store(&members)
}

// A fate is what the rules of a way do to each packet. It holds those that have something to say.
type fate []scopedRule

type scopedRule struct {
	Rule
	scope Scope
}

// fateAt returns the rules that a device applies to the packets that it sends to a peer, or has received from it.
//
// Each rule meets a packet once. A device's own acts at both its ends, like its cable. The job's acts at the sender,
// and a pair's at the receiver, where multicast has become a pair too. If that end is not ours, the other does it.
func (f *Fabric) fateAt(own, peer netip.Addr, sends bool) (result fate) {
	rules := f.rules.Load()
	if rules == nil {
		return nil
	}
	if peer = peer.WithZone(""); peer == own && !sends {
		return nil
	}
	isOurs := f.Has(peer)
	add := func(s Scope, applies bool) {
		r := (*rules)[s]
		if r.Cut = r.Cut && peer != own; applies && r != (Rule{}) {
			result = append(result, scopedRule{r, s})
		}
	}
	add(Scope{}, sends || !isOurs)
	add(ScopeOf(own), true)
	add(ScopeOf(own, peer), !sends || !isOurs)
	return result
}

// blocks reports whether no packet passes.
func (f fate) blocks() bool {
	for _, r := range f {
		if r.Cut || r.Down {
			return true
		}
	}
	return false
}

// sum returns the impairment of all the rules, but for their rates.
func (f fate) sum() (all Impairment) {
	either := func(p, q float64) float64 { return p + q - p*q }
	for _, r := range f {
		all.Loss, all.Reorder, all.Duplicate = either(all.Loss, r.Loss), either(all.Reorder, r.Reorder), either(all.Duplicate, r.Duplicate)
		all.Delay += r.Delay
	}
	return all
}
