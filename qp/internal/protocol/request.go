package protocol

import (
	"strings"

	"github.com/goroce/roce/packet"
)

// A Kind is how a request travels.
type Kind uint8

// These are the kinds of request.
const (
	SendOrWrite  Kind = iota + 1 // packets of data, answered by an ACK
	ReadOrAtomic                 // one packet, answered by a response of its own; a FLUSH too
	Local                        // no packets
)

// A Request is the protocol's part of a posted send request. The host fills in the exported fields but Skew.
type Request struct {
	Addr             uint64
	SwapAdd, Compare uint64
	// Err, if set, is what the request fails with when all before it have completed.
	Err        *Error
	first, end Seq // set as it starts

	Key    packet.RKey
	Length uint32
	Imm    uint32 // or the key to invalidate
	Index  uint32 // the low bits of its place in the send queue
	weight int16  // what each packet counts in the window
	Skew   int16  // set as it starts; see packing.go

	Kind Kind
	// Opcode is the one that it has on RC if it takes only one packet.
	Opcode                        packet.Opcode
	Placement                     packet.Placement
	Selectivity                   packet.Selectivity
	Fence, Solicited, Cancellable bool
}

func (w *Request) isRead() bool { return w.Opcode == packet.RCReadRequest }

// String names the operation.
func (w *Request) String() string {
	return strings.NewReplacer("RC_", "", "_ONLY", "", "_REQUEST", "").Replace(w.Opcode.String())
}
