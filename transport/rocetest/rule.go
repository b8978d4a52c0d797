package rocetest

import (
	"cmp"
	"slices"

	"github.com/goroce/roce/internal/hello"
	"github.com/goroce/roce/internal/simnet"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/packet/mad"
)

// All is the [Match.Count] that picks every packet until the rule is released.
const All = -1

// A Match picks packets for a rule. The zero Match picks the next one sent.
// This one picks the second ACK from b:
//
//	rocetest.Match{From: b.Host, If: rocetest.ACK, Nth: 2}
type Match struct {
	_ struct{} // keyed literals only

	From, To *Host // nil for any

	// If narrows the choice; see [ACK], [NAK], [Opcode] and [CM]. It is called as [Config.Tap] is,
	// and must not change or keep the packet. It cannot see into encrypted packets, so leave it nil
	// to pick those.
	//
	// If it is nil and Count is not [All], the rule skips hellos, which are the packets to QP 0 by
	// which devices learn of each other's extensions.
	If func(*packet.Packet) bool

	Nth   int // the first matching packet to pick, counting from 1; 0 for the next
	Count int // how many to pick from there on; 0 for one, or [All]
}

// ACK reports whether p is a positive acknowledgement.
func ACK(p *packet.Packet) bool {
	return p.Opcode == packet.RCAcknowledge && p.AETH.Syndrome.IsACK()
}

// NAK reports whether p is a negative acknowledgement, including "receiver not ready" (RNR).
func NAK(p *packet.Packet) bool {
	return p.Opcode == packet.RCAcknowledge && !p.AETH.Syndrome.IsACK()
}

// Opcode returns a test for packets with one of the given opcodes.
func Opcode(opcodes ...packet.Opcode) func(*packet.Packet) bool {
	return func(p *packet.Packet) bool { return slices.Contains(opcodes, p.Opcode) }
}

// CM reports whether p is a connection-management message of type M:
// CM[*mad.RTU] is true of an RTU, and CM[mad.Message] of any.
func CM[M mad.Message](p *packet.Packet) bool {
	_, ok := management(p).(M)
	return ok
}

// A Rule acts on the packets that its [Match] picks, before they enter the link. Each rule keeps
// its own count; if several pick one packet, the oldest rule acts. Packets that share a datagram, as
// those between two devices with extensions may, share its fate.
type Rule struct{ sim *simnet.Rule }

// Drop makes the packets that m picks vanish.
func (n *Network) Drop(m Match) *Rule {
	n.t.Helper()
	return n.addRule(simnet.Drop, m)
}

// Duplicate sends the packets that m picks twice.
func (n *Network) Duplicate(m Match) *Rule {
	n.t.Helper()
	return n.addRule(simnet.Duplicate, m)
}

// Hold keeps the packets that m picks until [Rule.Release]. Other packets overtake them, and that
// includes retransmissions unless m picks those too.
func (n *Network) Hold(m Match) *Rule {
	n.t.Helper()
	return n.addRule(simnet.Hold, m)
}

func (n *Network) addRule(action simnet.Action, m Match) *Rule {
	n.t.Helper()
	if m.Nth < 0 || m.Count < All {
		n.t.Fatalf("rocetest: Match has Nth %d and Count %d", m.Nth, m.Count)
	}
	opaque := m.If == nil
	if m.If == nil && m.Count != All {
		m.If = func(p *packet.Packet) bool { return !hello.Is(p) }
	}
	return &Rule{n.sim.AddRule(action, simnet.Match{
		From: n.own(m.From), To: n.own(m.To), If: m.If, Opaque: opaque, Skip: max(m.Nth-1, 0), Count: cmp.Or(m.Count, 1),
	})}
}

// Hit returns a channel that is closed when the rule picks its first packet.
func (r *Rule) Hit() <-chan struct{} { return r.sim.Hit() }

// Hits returns how many packets the rule has picked.
func (r *Rule) Hits() int { return r.sim.Hits() }

// Release ends the rule, and sends on the packets it holds, in order.
func (r *Rule) Release() { r.sim.Release() }
