package qp

import (
	"math"

	"github.com/goroce/roce/internal/enum"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp/internal/protocol"
)

// MaxMessage is the length of the longest message: 2 GiB. Where an int has 32
// bits, the longest is one byte less.
const MaxMessage = 1 << 31

// longestMessage is one byte less where an int has 32 bits.
const longestMessage = min(MaxMessage, math.MaxInt)

// An Opcode says what a send request does.
type Opcode uint8

// These are the opcodes, with libibverbs' numbers. RC has them all. UD has only Send and SendImm.
// UC has those two, Write, WriteImm, LocalInvalidate and BindWindow.
const (
	Write           Opcode = 0
	WriteImm        Opcode = 1
	Send            Opcode = 2
	SendImm         Opcode = 3
	Read            Opcode = 4
	CompareSwap     Opcode = 5
	FetchAdd        Opcode = 6
	LocalInvalidate Opcode = 7
	BindWindow      Opcode = 8
	SendInvalidate  Opcode = 9
	Flush           Opcode = 14
	AtomicWrite     Opcode = 15
)

const wordSize = protocol.WordSize

var opcodes = [256]struct {
	name       string
	kind       protocol.Kind
	opcode     packet.Opcode // of its packet on RC, if it takes only one
	weakest    Type          // the least reliable transport that has it
	completion CompletionOp
	remote     bool // names the peer's memory
}{
	Write:           {"RDMA_WRITE", protocol.SendOrWrite, packet.RCWriteOnly, UC, CompletedWrite, true},
	WriteImm:        {"RDMA_WRITE_WITH_IMM", protocol.SendOrWrite, packet.RCWriteOnlyImm, UC, CompletedWrite, true},
	Send:            {"SEND", protocol.SendOrWrite, packet.RCSendOnly, UD, CompletedSend, false},
	SendImm:         {"SEND_WITH_IMM", protocol.SendOrWrite, packet.RCSendOnlyImm, UD, CompletedSend, false},
	SendInvalidate:  {"SEND_WITH_INV", protocol.SendOrWrite, packet.RCSendOnlyInv, RC, CompletedSend, false},
	Read:            {"RDMA_READ", protocol.ReadOrAtomic, packet.RCReadRequest, RC, CompletedRead, true},
	CompareSwap:     {"ATOMIC_CMP_AND_SWP", protocol.ReadOrAtomic, packet.RCCompareSwap, RC, CompletedCompareSwap, true},
	FetchAdd:        {"ATOMIC_FETCH_AND_ADD", protocol.ReadOrAtomic, packet.RCFetchAdd, RC, CompletedFetchAdd, true},
	Flush:           {"FLUSH", protocol.ReadOrAtomic, packet.RCFlush, RC, CompletedFlush, true},
	AtomicWrite:     {"ATOMIC_WRITE", protocol.ReadOrAtomic, packet.RCAtomicWrite, RC, CompletedAtomicWrite, true},
	LocalInvalidate: {"LOCAL_INV", protocol.Local, 0, UC, CompletedInvalidate, false},
	BindWindow:      {"BIND_MW", protocol.Local, 0, UC, CompletedBind, false},
}

// String returns libibverbs' name for o, without its prefix.
func (o Opcode) String() string {
	if name := opcodes[o].name; name != "" {
		return name
	}
	return enum.Name(o, nil, "Opcode")
}

// isAtomic reports whether o works on exactly one aligned 8-byte word.
func (o Opcode) isAtomic() bool { return o == CompareSwap || o == FetchAdd || o == AtomicWrite }

// SendFlags modify a send request.
type SendFlags uint8

// These are the send flags, with libibverbs' numbers.
const (
	Fence     SendFlags = 1 // start only when earlier READs and atomics have completed
	Signaled  SendFlags = 2 // report success too; a failure is always reported
	Solicited SendFlags = 4 // wake a receiver that is armed for solicited completions
	Inline    SendFlags = 8 // copy the data during the post
)

// String lists the flags by their libibverbs names.
func (f SendFlags) String() string {
	return enum.Flags(f, []string{"FENCE", "SIGNALED", "SOLICITED", "INLINE"})
}

// A SendWR is a work request for the send queue. Posting copies it and its SGL,
// so both may be reused at once. The memory that the SGL names belongs to the
// engine until the request completes, or a later one on the same queue does.
type SendWR struct {
	_ struct{} // keyed literals only

	ID    uint64    // comes back in the completion
	Op    Opcode    // the zero value is Write, as in libibverbs
	Flags SendFlags // without Signaled or [Config.SignalAll], success gives no completion

	// SGL holds the data to send, or takes what comes back. For an atomic
	// operation it is 8 bytes long, and holds a number in host byte order.
	SGL []mr.Span

	// Remote is the peer's memory. The SGL sets the length of the operation, which must fit in
	// Remote. Only a Flush takes its length from Remote.
	Remote mr.Remote

	Imm        uint32      // for WriteImm and SendImm; ntohl(imm_data) at a C peer
	Invalidate packet.RKey // the key that SendInvalidate or LocalInvalidate revokes

	Compare, Swap uint64 // for CompareSwap
	Add           uint64 // for FetchAdd

	Placement   packet.Placement   // for Flush; zero means PlacementGlobal
	Selectivity packet.Selectivity // for Flush

	Bind *mr.Binding    // for BindWindow
	To   *AddressHandle // the destination, on a UD queue pair
}

// A RecvWR is a work request for a receive queue, with the same rules of
// ownership as a [SendWR]. A WRITE with immediate needs no SGL, and neither
// touches nor checks one.
type RecvWR struct {
	_ struct{} // keyed literals only

	ID  uint64
	SGL []mr.Span
}
