package main

import (
	"bytes"
	"encoding/binary"
	"fmt"
)

// NVMe is little-endian throughout.
var le = binary.LittleEndian

// decode fills one of this file's structs from the start of b, and reports whether b was long enough.
func decode[T any](b []byte) (v T, ok bool) {
	_, err := binary.Decode(b, le, &v)
	return v, err == nil
}

// encode returns the wire form of one of this file's structs.
func encode[T any](v T) []byte {
	b, err := binary.Append(nil, le, v)
	if err != nil {
		panic(err) // T has no fixed size
	}
	return b
}

// These structs are the private data of a connection request, of its acceptance and of its rejection. Private
// data is application bytes that the RDMA connection handshake carries.
type (
	queueRequest struct {
		Format   uint16
		QueueID  uint16
		RecvSize uint16
		SendSize uint16 // the queue's size minus one
	}
	queueReply struct {
		Format   uint16
		RecvSize uint16
	}
	queueReject struct {
		Format uint16
		Reason rejectReason
	}
)

type rejectReason uint16

const (
	rejectLength      rejectReason = 1
	rejectFormat      rejectReason = 2
	rejectQueueID     rejectReason = 3
	rejectSendSize    rejectReason = 4
	rejectNoResources rejectReason = 6
	rejectReadDepth   rejectReason = 7
)

const commandSize = 64

// A command is a submission queue entry. In a capsule, data may follow it.
type command struct {
	Opcode opcode
	Flags  uint8
	ID     uint16
	NSID   uint32 // the low byte is the type of a Fabrics command
	_      [16]byte
	Data   descriptor

	CDW10, CDW11, CDW12, CDW13, CDW14, CDW15 uint32
}

// flagsSGL is the only value of command.Flags that the target accepts. It means that the command is not fused
// with another, and that a scatter/gather list (SGL) describes its data.
const flagsSGL = 0x40

type opcode uint8

const (
	// On I/O queues.
	opFlush opcode = 0x00
	opWrite opcode = 0x01
	opRead  opcode = 0x02

	// On the admin queue.
	opGetLogPage  opcode = 0x02
	opIdentify    opcode = 0x06
	opAbort       opcode = 0x08
	opSetFeatures opcode = 0x09
	opGetFeatures opcode = 0x0a
	opAsyncEvent  opcode = 0x0c
	opKeepAlive   opcode = 0x18

	// On both.
	opFabrics opcode = 0x7f
)

// The types of Fabrics command.
const (
	fabricsPropertySet = 0x00
	fabricsConnect     = 0x01
	fabricsPropertyGet = 0x04
)

// A descriptor is the SGL entry that says where a command's data is.
type descriptor struct {
	Addr   uint64
	Length [3]byte
	Key    uint32 // with sglInCapsule, its low byte is the length's fourth byte
	Type   uint8
}

const (
	sglInCapsule       = 0x01 // Addr is an offset into the capsule's data
	sglKeyed           = 0x40 // the data is in the host's memory
	sglKeyedInvalidate = 0x4f // as sglKeyed, and the completion must revoke the key
)

func (d descriptor) length() uint64 {
	n := uint64(d.Length[0]) | uint64(d.Length[1])<<8 | uint64(d.Length[2])<<16
	if d.Type == sglInCapsule {
		n |= uint64(uint8(d.Key)) << 24
	}
	return n
}

// connectData is the data of a Connect command.
type connectData struct {
	HostID       [16]byte
	ControllerID uint16
	_            [238]byte
	Subsystem    nqnField
	Host         nqnField
	_            [256]byte
}

const connectDataSize = 1024

// An nqnField holds an NVMe qualified name, ended by a zero byte.
type nqnField [256]byte

func (f nqnField) String() string {
	name, _, _ := bytes.Cut(f[:], []byte{0})
	return string(name)
}

// A completion is a completion queue entry.
type completion struct {
	Result  uint64
	Head    uint16 // of the submission queue
	QueueID uint16
	ID      uint16
	Status  uint16 // see [status.field]
}

// A status says why a command failed: the status code type in the high byte,
// and the status code in the low one. Any other error ends the connection.
type status uint16

//nolint:errname // these are protocol values first
const (
	invalidOpcode    status = 0x001
	invalidField     status = 0x002
	invalidNamespace status = 0x00b
	sequenceError    status = 0x00c
	invalidSGLLength status = 0x00f
	invalidSGLType   status = 0x011
	invalidSGLOffset status = 0x016
	outOfRange       status = 0x080

	tooManyEvents      status = 0x105
	invalidLogPage     status = 0x109
	notSaveable        status = 0x10d
	incompatibleFormat status = 0x180
	invalidParameter   status = 0x182

	writeFault status = 0x280
	readError  status = 0x281
)

func (s status) Error() string { return fmt.Sprintf("NVMe status %#03x", uint16(s)) }

// field returns s in the form of a completion's Status. It marks every failure "do not retry", because none
// of this target's failures is temporary.
func (s status) field() uint16 {
	const doNotRetry = 1 << 15
	if s == 0 {
		return 0
	}
	return uint16(s)<<1 | doNotRetry
}
