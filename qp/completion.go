package qp

import (
	"github.com/goroce/roce/internal/enum"
	"github.com/goroce/roce/packet"
)

// A Completion reports how a work request ended. After a failure only ID, QPN,
// Op, Status and Err are set.
type Completion struct {
	ID     uint64
	QPN    packet.QPN
	Op     CompletionOp
	Status Status
	Flags  CompletionFlags

	// Len is the length of the message: for a WRITE with immediate the bytes
	// written, and for a UD receive [GRHLen] more than the payload.
	Len int

	Imm         uint32      // set if Flags has WithImm
	Invalidated packet.RKey // set if Flags has WithInvalidate
	SrcQP       packet.QPN  // for a receive, the sending queue pair

	Err error // nil on success, and otherwise an [*Error]
}

// A CompletionOp says what kind of work a completion is for.
type CompletionOp uint8

// These are the kinds of work, with libibverbs' numbers. The CompletedRecv bit is set in exactly
// those that consumed a receive.
const (
	CompletedSend         CompletionOp = 0
	CompletedWrite        CompletionOp = 1
	CompletedRead         CompletionOp = 2
	CompletedCompareSwap  CompletionOp = 3
	CompletedFetchAdd     CompletionOp = 4
	CompletedBind         CompletionOp = 5
	CompletedInvalidate   CompletionOp = 6
	CompletedFlush        CompletionOp = 8
	CompletedAtomicWrite  CompletionOp = 9
	CompletedRecv         CompletionOp = 128
	CompletedRecvWriteImm CompletionOp = 129
)

var completionOpNames = map[CompletionOp]string{
	CompletedSend:         "SEND",
	CompletedWrite:        "RDMA_WRITE",
	CompletedRead:         "RDMA_READ",
	CompletedCompareSwap:  "COMP_SWAP",
	CompletedFetchAdd:     "FETCH_ADD",
	CompletedBind:         "BIND_MW",
	CompletedInvalidate:   "LOCAL_INV",
	CompletedFlush:        "FLUSH",
	CompletedAtomicWrite:  "ATOMIC_WRITE",
	CompletedRecv:         "RECV",
	CompletedRecvWriteImm: "RECV_RDMA_WITH_IMM",
}

// String returns libibverbs' name for o, without its prefix.
func (o CompletionOp) String() string { return enum.Name(o, completionOpNames, "CompletionOp") }

// CompletionFlags say which optional parts of a completion are valid.
type CompletionFlags uint8

// These are the completion flags, with libibverbs' numbers.
const (
	WithGRH        CompletionFlags = 1 // the buffer starts with a header of [GRHLen] bytes
	WithImm        CompletionFlags = 2
	WithInvalidate CompletionFlags = 8
)

// String lists the flags by their libibverbs names.
func (f CompletionFlags) String() string {
	return enum.Flags(f, []string{"GRH", "WITH_IMM", 3: "WITH_INV"})
}
