package framing

import "encoding/binary"

const (
	// RecordLen is the length of a record, without the data that follows one of kind Data.
	RecordLen = 16

	// MaxFrame is the longest WRITE. Each starts a new batch, so long ones are cheaper.
	MaxFrame = 512 << 10

	// AssuredBytes is how much of any window may be sent without an allowance.
	AssuredBytes = 512 << 10
)

// A StreamID names a stream within its trunk. The client counts them from 1.
type StreamID uint32

// A Kind says what a record is, and so what its two numbers mean.
type Kind uint8

// The kinds of record, with the meanings of A and B.
const (
	Padding Kind = iota // a single byte, and no record
	Data                // the low bits of the offset; the length of what follows
	Credit              // bytes that have been read; bytes by which the window grows
	End                 // the low bits of the final offset
	Close               // that too; the low bits of how much has been received
	Abort               // nothing; the low bits of how much has been received
	Open                // the window; the service port and the client's, as from Ports
	Accept              // the window
	Refer               // the client is to ask the connection manager instead
	Ask                 // bytes of allowance that are wanted
	Grant               // bytes of allowance, which may be none
	Return              // bytes of allowance
)

// Flags are those of a record. Each kind has one at most.
type Flags uint8

// The flags.
const (
	Assured   Flags = 1 // on Open and Accept, as in Terms
	Allowed   Flags = 1 // on Data: it is charged to the trunk's allowance
	Withdrawn Flags = 1 // on Abort: the client gave up before the stream was open
)

// FlagIf returns f if set is true, and otherwise no flag.
func FlagIf(set bool, f Flags) Flags {
	if set {
		return f
	}
	return 0
}

// A Record is the unit of what a lane carries.
type Record struct {
	Kind   Kind
	Flags  Flags
	Stream StreamID
	A, B   uint32
}

// Put encodes r.
func (r Record) Put(b *[RecordLen]byte) {
	b[0], b[1], b[2], b[3] = byte(r.Kind), byte(r.Flags), 0, 0
	binary.BigEndian.PutUint32(b[4:], uint32(r.Stream))
	binary.BigEndian.PutUint32(b[8:], r.A)
	binary.BigEndian.PutUint32(b[12:], r.B)
}

// ParseRecord decodes a record.
func ParseRecord(b *[RecordLen]byte) Record {
	return Record{
		Kind: Kind(b[0]), Flags: Flags(b[1]), Stream: StreamID(binary.BigEndian.Uint32(b[4:])),
		A: binary.BigEndian.Uint32(b[8:]), B: binary.BigEndian.Uint32(b[12:]),
	}
}

// Terms returns those of an Open or Accept.
func (r Record) Terms() Terms { return Terms{Window: int(r.A), Assured: r.Flags&Assured != 0} }

// Ports returns the B of an Open.
func Ports(service, client uint16) uint32 { return uint32(service)<<16 | uint32(client) }

// Ports returns those of an Open.
func (r Record) Ports() (service, client uint16) { return uint16(r.B >> 16), uint16(r.B) }

// Widen returns the first offset at or after base that has these low bits.
func Widen(low uint32, base uint64) uint64 { return base + uint64(low-uint32(base)) }
