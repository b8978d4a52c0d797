package gid

import "github.com/goroce/roce/internal/enum"

// A PortState says whether a port can carry traffic, numbered as in libibverbs.
type PortState uint8

// These are the states of a RoCE port. The states with the numbers in between occur only on
// InfiniBand, where a subnet manager configures each port.
const (
	PortDown   PortState = 1
	PortActive PortState = 4
)

var portStateNames = map[PortState]string{PortDown: "PORT_DOWN", PortActive: "PORT_ACTIVE"}

// String returns the name that libibverbs gives s.
func (s PortState) String() string { return enum.Name(s, portStateNames, "PortState") }

// A Port holds the attributes of the port that a table belongs to.
type Port struct {
	_ struct{} // keyed literals only

	// SubnetPrefix is the prefix of the entry with the lowest index, which need not be index 0. It
	// is zero while the table is empty.
	SubnetPrefix uint64
	MTU          int // in bytes
	State        PortState
}

// Port returns the cached attributes, all from one moment. They reflect every
// Add, Delete and SetPort that has returned.
func (t *Table) Port() Port {
	r := t.port.load()
	return Port{SubnetPrefix: r.a, MTU: int(r.b), State: PortState(r.c)}
}

// SetPort stores the port's MTU and state.
func (t *Table) SetPort(mtu int, state PortState) {
	t.writer.Lock()
	defer t.writer.Unlock()
	t.storePort(Port{SubnetPrefix: t.Port().SubnetPrefix, MTU: mtu, State: state})
}

func (t *Table) storePort(p Port) {
	t.port.store(record{a: p.SubnetPrefix, b: uint64(p.MTU), c: uint64(p.State)})
}

// cacheSubnetPrefix brings the port's SubnetPrefix up to date. It runs after each change of an
// entry, under the writer's lock.
func (t *Table) cacheSubnetPrefix() {
	p := t.Port()
	p.SubnetPrefix = 0
	for _, first := range t.All() {
		p.SubnetPrefix = first.GID.SubnetPrefix()
		break
	}
	t.storePort(p)
}
