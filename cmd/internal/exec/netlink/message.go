package netlink

import (
	"encoding/binary"
	"iter"
	"slices"
)

// This file is netlink's encoding, which is in the host's byte order.

var host = binary.NativeEndian

// A header begins each message.
type header struct {
	Length      uint32
	Type, Flags uint16
	Seq, Port   uint32
}

const headerLen, attributeHeaderLen = 16, 4

// Values of a header's fields.
const (
	typeError, typeDone = 2, 3

	flagRequest, flagMulti, flagAck = 1, 2, 4
	flagDump, flagCapped            = 0x300, 0x100
)

func aligned(n int) int { return (n + 3) &^ 3 }

func encode[T any](v T) []byte {
	b, _ := binary.Append(nil, host, v) // fails only for a type without a fixed size
	return b
}

// messages yields each whole message of a datagram.
func messages(datagram []byte) iter.Seq2[header, []byte] {
	return func(yield func(header, []byte) bool) {
		for {
			var h header
			if _, err := binary.Decode(datagram, host, &h); err != nil || h.Length < headerLen || uint64(h.Length) > uint64(len(datagram)) {
				return
			}
			if !yield(h, datagram[headerLen:h.Length]) {
				return
			}
			datagram = datagram[min(aligned(int(h.Length)), len(datagram)):]
		}
	}
}

func (h header) with(body []byte) []byte {
	h.Length = uint32(headerLen + len(body))
	return append(encode(h), body...)
}

// An attribute is the type of a value in a message.
type attribute uint16

// parse returns a message's values. It stops at the first that is not whole.
func parse(body []byte) map[attribute][]byte {
	const flagBits = 0xc000
	values := make(map[attribute][]byte)
	for len(body) >= attributeHeaderLen {
		length := int(host.Uint16(body))
		if length < attributeHeaderLen || length > len(body) {
			break
		}
		values[attribute(host.Uint16(body[2:])&^flagBits)] = body[attributeHeaderLen:length]
		body = body[min(aligned(length), len(body)):]
	}
	return values
}

// of encodes an attribute whose value is some bytes, or other attributes.
func (a attribute) of(parts ...[]byte) []byte {
	value := slices.Concat(parts...)
	start := encode([2]uint16{uint16(attributeHeaderLen + len(value)), uint16(a)})
	return slices.Concat(start, value, make([]byte, aligned(len(value))-len(value)))
}

func (a attribute) u8(n uint8) []byte    { return a.of([]byte{n}) }
func (a attribute) u32(n uint32) []byte  { return a.of(encode(n)) }
func (a attribute) u64(n uint64) []byte  { return a.of(encode(n)) }
func (a attribute) text(s string) []byte { return a.of([]byte(s + "\x00")) }
