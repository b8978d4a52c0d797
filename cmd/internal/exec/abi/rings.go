package abi

import (
	"unsafe"

	"github.com/goroce/roce/packet"
)

// This file has the layout of the rings: the circular queues that the rxe provider shares with the kernel.

// A RingHeader comes before a ring's slots. The size and the number of the slots are powers of two, and one
// slot always stays empty. Producer and Consumer count slots, not bytes.
type RingHeader struct {
	Log2SlotSize, IndexMask uint32
	_                       [30]uint32
	Producer                uint32
	_                       [31]uint32
	Consumer                uint32
	_                       [31]uint32
}

// HeaderOf returns the header at the start of a ring's memory. The result points into ring.
func HeaderOf(ring []byte) *RingHeader {
	return (*RingHeader)(unsafe.Pointer(&ring[:Len[RingHeader]()][0]))
}

// An SGE is an entry of a scatter/gather list.
type SGE struct {
	Addr         uint64
	Length, LKey uint32
}

// Data is the last part of a send or receive entry. It is followed by the SGEs or, for an inline send, by the
// payload itself.
type Data struct {
	Length uint32
	_      [2]uint32
	SGEs   uint32
	_      [2]uint32
}

// A SendEntry is a slot of a send ring.
type SendEntry struct {
	ID            uint64
	_             uint32
	Opcode, Flags uint32
	Imm           [4]byte  // in network order; or a key to invalidate, in host order
	Operands      [32]byte // an RDMA, an Atomic, a Datagram, a Bind or a Flush
	_             [128]byte
	Data
}

// RDMA is the operands of a WRITE, a READ or an ATOMIC WRITE.
type RDMA struct {
	Addr uint64
	RKey uint32
}

// Atomic is the operands of a compare-and-swap or a fetch-and-add.
type Atomic struct {
	Addr, CompareOrAdd, Swap uint64
	RKey                     uint32
}

// Datagram is the operands of a SEND on UD.
type Datagram struct {
	QPN  packet.QPN
	QKey packet.QKey
	_    uint32
	AH   Handle
}

// Bind is the operands of a BIND_MW, which points a memory window at a part of a region.
type Bind struct {
	Addr, Length                         uint64
	RegionKey, WindowKey, NewKey, Access uint32
}

// Flush is the operands of a FLUSH. The provider puts its length in the entry's [Data].
type Flush struct {
	Addr        uint64
	_, RKey     uint32
	Placement   packet.Placement
	Selectivity packet.Selectivity
}

// A RecvEntry is a slot of a receive ring.
type RecvEntry struct {
	ID uint64
	_  uint64
	Data
}

// A Completion is a slot of a CQ's ring.
type Completion struct {
	ID             uint64
	Status, Opcode uint32
	_              uint32
	Length         uint32
	Imm            [4]byte // as in a SendEntry
	QPN, SrcQP     packet.QPN
	Flags          uint32
	_              [2]uint16
	SL, _, Port, _ uint8
}
