package simnet

import (
	"slices"
	"time"

	"github.com/goroce/roce/internal/packing"
	"github.com/goroce/roce/packet"
)

// An Action is what a rule does to the packets it picks.
type Action int

// A rule has one of these actions.
const (
	Drop Action = iota
	Duplicate
	Hold
)

// A Match picks packets.
type Match struct {
	From, To *Host                     // nil for any
	If       func(*packet.Packet) bool // nil for any; runs under the network's lock
	Opaque   bool                      // also pick datagrams that do not decode, such as encrypted ones
	Skip     int                       // matching packets to let by first
	Count    int                       // how many to pick; negative for no end
}

func (m *Match) fits(p *packet.Packet) bool {
	if p == nil {
		return m.Opaque
	}
	return m.If == nil || m.If(p)
}

// A Rule acts on the packets that its Match picks.
type Rule struct {
	net    *Network
	action Action
	match  Match
	hit    chan struct{}

	seen, hits int
	held       []*flight
}

// AddRule starts a rule. Every rule counts every packet that matches it; if
// several pick the same one, the oldest acts.
func (n *Network) AddRule(action Action, m Match) *Rule {
	n.mu.Lock()
	defer n.mu.Unlock()
	r := &Rule{net: n, action: action, match: m, hit: make(chan struct{})}
	n.rules = append(n.rules, r)
	return r
}

// Hit returns a channel that is closed when the rule picks its first packet.
func (r *Rule) Hit() <-chan struct{} { return r.hit }

// Hits returns the number of packets picked so far.
func (r *Rule) Hits() int {
	r.net.mu.Lock()
	defer r.net.mu.Unlock()
	return r.hits
}

// Release ends the rule, and sends on what it holds.
func (r *Rule) Release() {
	n := r.net
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.closed {
		return
	}
	n.rules = slices.DeleteFunc(n.rules, func(other *Rule) bool { return other == r })
	now := n.now()
	for _, f := range r.held {
		n.note(f.serial, 1, released)
		n.depart(f, now)
	}
	r.held = nil
	n.advance(now)
}

// applyRules lets the rules act on f, and reports whether f travels on.
func (n *Network) applyRules(f *flight, now time.Duration) bool {
	if len(n.rules) == 0 {
		return true
	}
	first := len(n.rules)
	for d := range packing.Unpack(packet.Datagram{Src: f.batch.Src, Dst: f.batch.Dst, Payload: f.batch.Buf}) {
		p := new(packet.Packet)
		if p.DecodeFromBytes(d.Payload, nil) != nil {
			p = nil
		}
		for i, r := range n.rules {
			if r.picks(f.hop, p) {
				first = min(first, i)
			}
		}
	}
	if first == len(n.rules) {
		return true
	}
	oldest := n.rules[first]
	n.rules = slices.DeleteFunc(n.rules, (*Rule).spent)
	return oldest.act(f, now)
}

func (r *Rule) spent() bool { return r.hits == r.match.Count }

func (r *Rule) picks(h hop, p *packet.Packet) bool {
	m := &r.match
	if r.spent() || m.From != nil && m.From != h.from || m.To != nil && m.To != h.to || !m.fits(p) {
		return false
	}
	if r.seen++; r.seen <= m.Skip {
		return false
	}
	if r.hits++; r.hits == 1 {
		close(r.hit)
	}
	return true
}

func (r *Rule) act(f *flight, now time.Duration) (travels bool) {
	switch r.action {
	case Drop:
		r.net.discard(f, dropped)
	case Hold:
		r.net.note(f.serial, 1, held)
		r.held = append(r.held, f)
	case Duplicate:
		if twin := r.net.duplicate(f); twin != nil {
			r.net.depart(twin, now)
		}
	}
	return r.action == Duplicate
}
