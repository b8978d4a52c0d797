package gid

import (
	"encoding/binary"
	"fmt"
	"math"
)

const maxVLAN = 1<<12 - 1

// An Entry is a GID and the network interface that has it. The fields GID, Type and Interface
// together identify an entry within a table.
type Entry struct {
	_ struct{} // keyed literals only

	GID       GID
	Type      Type
	Interface int     // the interface's index, as in [net.Interface]; 0 if there is none
	VLAN      uint16  // 0 if untagged
	MAC       [6]byte // zero if the interface has none
}

func (e *Entry) validate() error {
	switch {
	case e.GID == GID{}:
		return fmt.Errorf("%w: the GID is zero", ErrInvalid)
	case e.Type != RoCEv1 && e.Type != RoCEv2:
		return fmt.Errorf("%w: %v is neither RoCEv1 nor RoCEv2", ErrInvalid, e.Type)
	case e.Interface < 0 || e.Interface > math.MaxInt32:
		return fmt.Errorf("%w: interface index %d is out of range", ErrInvalid, e.Interface)
	case e.VLAN > maxVLAN:
		return fmt.Errorf("%w: VLAN %d is above %d", ErrInvalid, e.VLAN, maxVLAN)
	}
	return nil
}

// pack lays e out as a record: the GID in a and b, the interface and type in c,
// the MAC and VLAN in d. The zero record is an empty slot.
func (e *Entry) pack() record {
	return record{
		a: e.GID.SubnetPrefix(),
		b: e.GID.interfaceID(),
		c: uint64(e.Interface)<<8 | uint64(e.Type),
		d: uint64(binary.BigEndian.Uint32(e.MAC[:]))<<32 |
			uint64(binary.BigEndian.Uint16(e.MAC[4:]))<<16 | uint64(e.VLAN),
	}
}

func (e *Entry) unpack(r record) {
	binary.BigEndian.PutUint64(e.GID[:8], r.a)
	binary.BigEndian.PutUint64(e.GID[8:], r.b)
	e.Type, e.Interface, e.VLAN = r.gidType(), r.ifindex(), uint16(r.d)
	binary.BigEndian.PutUint32(e.MAC[:], uint32(r.d>>32))
	binary.BigEndian.PutUint16(e.MAC[4:], uint16(r.d>>16))
}

func (r record) gidType() Type { return Type(r.c) }
func (r record) ifindex() int  { return int(r.c >> 8) }
func (r record) empty() bool   { return r.c == 0 }
