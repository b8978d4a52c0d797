package script

import (
	"bytes"
	"fmt"
	"net/netip"

	"github.com/goroce/roce/packet"
)

// A Frame is a packet with the IP and UDP fields that it travels under.
type Frame struct {
	packet.Packet
	Src, Dst     netip.AddrPort
	TrafficClass uint8
	Ident        packet.Ident

	// Raw holds the bytes of a received packet. Inject does not use it.
	Raw []byte

	beforeSeal, afterSeal func([]byte) []byte
}

// A Field is one property of a packet. Inject sets it, and Expect checks it.
type Field struct {
	set   func(*Frame)
	check func(*Frame) (complaint string)
}

// Is returns a Field that sets or checks one value of a frame. The function at returns a pointer to that
// value, and name appears in the message of a failed check.
func Is[T comparable](name string, want T, at func(*Frame) *T) Field {
	return Field{
		set: func(f *Frame) { *at(f) = want },
		check: func(f *Frame) string {
			if got := *at(f); got != want {
				return fmt.Sprintf("%s is %v, want %v", name, got, want)
			}
			return ""
		},
	}
}

// Set returns a field for Inject alone, which changes the frame at will.
func Set(set func(*Frame)) Field { return Field{set: set} }

// Edit returns a field for Inject alone, which changes the encoded packet. The ICRC is computed afterwards,
// and so is valid.
func Edit(edit func([]byte) []byte) Field { return Set(func(f *Frame) { f.beforeSeal = edit }) }

// Damage is like [Edit], but acts after the ICRC is computed.
func Damage(edit func([]byte) []byte) Field { return Set(func(f *Frame) { f.afterSeal = edit }) }

// These fields are flags of the BTH and syndromes of the AETH. AckReq asks for an acknowledgement, Solicited
// asks to wake the receiving program, and BECN reports congestion.
var (
	AckReq    = Is("AckReq", true, func(f *Frame) *bool { return &f.AckReq })
	Solicited = Is("Solicited", true, func(f *Frame) *bool { return &f.Solicited })
	BECN      = Is("BECN", true, func(f *Frame) *bool { return &f.BECN })

	ACK            = Syndrome(packet.ACK)
	SequenceError  = Syndrome(packet.NAKSequence)
	InvalidRequest = Syndrome(packet.NAKInvalidRequest)
	AccessError    = Syndrome(packet.NAKRemoteAccess)
	OperationError = Syndrome(packet.NAKRemoteOperation)
)

// Syndrome is the AETH's verdict.
func Syndrome(s packet.Syndrome) Field {
	return Is("AETH.Syndrome", s, func(f *Frame) *packet.Syndrome { return &f.AETH.Syndrome })
}

// MSN is the AETH's count of finished messages.
func MSN(n uint32) Field { return Is("AETH.MSN", n, func(f *Frame) *uint32 { return &f.AETH.MSN }) }

// Pad is the BTH's pad count. Inject works it out for itself.
func Pad(n uint8) Field { return Is("PadCount", n, func(f *Frame) *uint8 { return &f.PadCount }) }

// Imm is the immediate data: a 32-bit value that a SEND or a WRITE hands to the receiving program.
func Imm(v uint32) Field { return Is("ImmDt", v, func(f *Frame) *uint32 { return &f.ImmDt.Value }) }

// Original is the result of an atomic operation: the value that the word had before.
func Original(v uint64) Field {
	return Is("AtomicAckETH.Original", v, func(f *Frame) *uint64 { return &f.AtomicAckETH.Original })
}

// TrafficClass is the IP header's DSCP and ECN.
func TrafficClass(c uint8) Field {
	return Is("TrafficClass", c, func(f *Frame) *uint8 { return &f.TrafficClass })
}

// Memory is remote memory, as a peer names it.
type Memory struct {
	Addr uint64
	Key  packet.RKey
}

// Range is the RETH for length bytes at an offset in m.
func (m Memory) Range(offset, length int) Field {
	return all(
		Is("RETH.Addr", m.Addr+uint64(offset), func(f *Frame) *uint64 { return &f.RETH.Addr }),
		Is("RETH.RKey", m.Key, func(f *Frame) *packet.RKey { return &f.RETH.RKey }),
		Is("RETH.Length", uint32(length), func(f *Frame) *uint32 { return &f.RETH.Length }),
	)
}

// Word is the AtomicETH for the word at an offset in m, with its addend or new value.
func (m Memory) Word(offset int, operand uint64) Field {
	return all(
		Is("AtomicETH.Addr", m.Addr+uint64(offset), func(f *Frame) *uint64 { return &f.AtomicETH.Addr }),
		Is("AtomicETH.RKey", m.Key, func(f *Frame) *packet.RKey { return &f.AtomicETH.RKey }),
		Is("AtomicETH.SwapAdd", operand, func(f *Frame) *uint64 { return &f.AtomicETH.SwapAdd }),
	)
}

// Pattern returns part of an endless test message, in which no byte is zero and
// no two packets are alike.
func Pattern(offset, length int) []byte {
	b := make([]byte, length)
	for i := range b {
		b[i] = byte(1 + (offset+i)%251)
	}
	return b
}

// Data is a payload taken from [Pattern].
func Data(offset, length int) Field { return Payload(Pattern(offset, length)) }

// Payload is the bytes between the headers and the padding.
func Payload(want []byte) Field {
	return Field{
		set:   func(f *Frame) { f.Payload = want },
		check: func(f *Frame) string { return Differ("payload", f.Payload, want) },
	}
}

// Differ says where got departs from want, or returns "".
func Differ(name string, got, want []byte) string {
	if len(got) != len(want) {
		return fmt.Sprintf("%s has %d bytes, want %d", name, len(got), len(want))
	}
	if bytes.Equal(got, want) {
		return ""
	}
	i := 0
	for got[i] == want[i] {
		i++
	}
	return fmt.Sprintf("%s byte %d is %#02x, want %#02x", name, i, got[i], want[i])
}

// all joins fields into one, whose complaint is the first of theirs.
func all(fields ...Field) Field {
	return Field{
		set: func(f *Frame) {
			for _, field := range fields {
				field.set(f)
			}
		},
		check: func(f *Frame) string {
			for _, field := range fields {
				if complaint := field.check(f); complaint != "" {
					return complaint
				}
			}
			return ""
		},
	}
}
