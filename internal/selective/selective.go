// Package selective is the wire format of selective repeat, version 1, which
// docs/internals/extensions.md describes. It gives a meaning to two reserved bits of the BTH, and
// a payload to the ACK. Only a peer that has shown that it understands is sent either.
package selective

import (
	"encoding/binary"
	"iter"
)

// Flags are the bits that follow AckReq in the BTH.
type Flags uint8

const (
	// Extended on an ACK means that its payload is a list of ranges. On a READ request
	// it means that the request takes none of the responder's slots, and that any part
	// of it may be asked for again by itself.
	Extended Flags = 0x40

	// Unordered on an extended READ request means that the requester has nothing but
	// READs outstanding before it, so it may be answered ahead of those.
	Unordered Flags = 0x20

	flagsByte = 8
)

// FlagsOf returns the flags of an encoded packet, which has a whole BTH.
func FlagsOf(datagram []byte) Flags { return Flags(datagram[flagsByte]) & (Extended | Unordered) }

// Set sets the flags in an encoded packet that is not yet sealed.
func (f Flags) Set(datagram []byte) { datagram[flagsByte] |= byte(f) }

const (
	// MaxSpan is how many packets a requester may have outstanding.
	MaxSpan = 1<<16 - 1

	// RangeLen is the size of an encoded range.
	RangeLen = 4

	// MaxRanges is how many ranges an ACK can have. They fit the smallest path MTU.
	MaxRanges = 64
)

// A Range names packets that the responder keeps, from First up to but not including End.
// Both count from the PSN that it expects next, which is the one after the ACK's.
type Range struct{ First, End uint16 }

// Append appends the encoding of r to b.
func (r Range) Append(b []byte) []byte {
	return binary.BigEndian.AppendUint16(binary.BigEndian.AppendUint16(b, r.First), r.End)
}

// Valid reports whether payload is a list of ranges that ascend and do not overlap. None
// may have the packet that is expected next.
func Valid(payload []byte) bool {
	if len(payload) == 0 || len(payload)%RangeLen != 0 || len(payload) > MaxRanges*RangeLen {
		return false
	}
	least := uint16(1)
	for r := range Ranges(payload) {
		if r.First < least || r.End <= r.First {
			return false
		}
		least = r.End
	}
	return true
}

// Reach returns the end of the last range in a payload that is [Valid].
func Reach(payload []byte) uint16 { return binary.BigEndian.Uint16(payload[len(payload)-2:]) }

// Ranges yields the ranges in the payload of an extended ACK.
func Ranges(payload []byte) iter.Seq[Range] {
	return func(yield func(Range) bool) {
		for b := payload; len(b) >= RangeLen; b = b[RangeLen:] {
			if !yield(Range{binary.BigEndian.Uint16(b), binary.BigEndian.Uint16(b[2:])}) {
				return
			}
		}
	}
}
