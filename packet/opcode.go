package packet

import "fmt"

// An Opcode is the first byte of a packet. It names the transport, the operation and the packet's
// place in its message, and so determines which headers follow. A message is either one Only
// packet, or a First, any number of Middle packets and a Last. The suffix Imm means that the packet
// has an [ImmDt], and Inv that it has an [IETH].
type Opcode uint8

// These are the opcodes of the reliable connection transport.
const (
	RCSendFirst          Opcode = 0x00
	RCSendMiddle         Opcode = 0x01
	RCSendLast           Opcode = 0x02
	RCSendLastImm        Opcode = 0x03
	RCSendOnly           Opcode = 0x04
	RCSendOnlyImm        Opcode = 0x05
	RCWriteFirst         Opcode = 0x06
	RCWriteMiddle        Opcode = 0x07
	RCWriteLast          Opcode = 0x08
	RCWriteLastImm       Opcode = 0x09
	RCWriteOnly          Opcode = 0x0A
	RCWriteOnlyImm       Opcode = 0x0B
	RCReadRequest        Opcode = 0x0C
	RCReadResponseFirst  Opcode = 0x0D
	RCReadResponseMiddle Opcode = 0x0E
	RCReadResponseLast   Opcode = 0x0F
	RCReadResponseOnly   Opcode = 0x10
	RCAcknowledge        Opcode = 0x11
	RCAtomicAcknowledge  Opcode = 0x12
	RCCompareSwap        Opcode = 0x13
	RCFetchAdd           Opcode = 0x14
	RCSendLastInv        Opcode = 0x16
	RCSendOnlyInv        Opcode = 0x17
	RCFlush              Opcode = 0x1C
	RCAtomicWrite        Opcode = 0x1D
)

// These are the opcodes of the unreliable transports, and of the congestion notification.
const (
	UCSendFirst            Opcode = 0x20
	UCSendMiddle           Opcode = 0x21
	UCSendLast             Opcode = 0x22
	UCSendLastImm          Opcode = 0x23
	UCSendOnly             Opcode = 0x24
	UCSendOnlyImm          Opcode = 0x25
	UCWriteFirst           Opcode = 0x26
	UCWriteMiddle          Opcode = 0x27
	UCWriteLast            Opcode = 0x28
	UCWriteLastImm         Opcode = 0x29
	UCWriteOnly            Opcode = 0x2A
	UCWriteOnlyImm         Opcode = 0x2B
	UDSendOnly             Opcode = 0x64
	UDSendOnlyImm          Opcode = 0x65
	CongestionNotification Opcode = 0x81
)

// A Transport is the top three bits of an opcode.
type Transport uint8

// These are the transports: reliable connection, unreliable connection and unreliable datagram.
const (
	RC Transport = 0x00
	UC Transport = 0x20
	UD Transport = 0x60
)

// An Operation is what an opcode does, whatever its transport and place.
type Operation uint8

// These are the operations. An unknown opcode has the zero Operation.
const (
	OpSend Operation = iota + 1
	OpWrite
	OpRead
	OpCompareSwap
	OpFetchAdd
	OpFlush
	OpAtomicWrite
	OpReadResponse
	OpAcknowledge
	OpAtomicAcknowledge
	OpCongestion
)

// Parts is a set of the things that may follow a BTH.
type Parts uint16

// These are the parts, in their order on the wire.
const (
	PartDETH Parts = 1 << iota
	PartFETH
	PartRETH
	PartAtomicETH
	PartAETH
	PartAtomicAckETH
	PartImmDt
	PartIETH
	PartCNP
	PartPayload
)

// place is a packet's position in its message.
type place uint8

const (
	middle place = 0
	first  place = 1
	last   place = 2
	only         = first | last
)

type opcodeInfo struct {
	name      string
	operation Operation
	place     place
	parts     Parts
}

// opcodes describes every opcode. The decoder, the encoder and the queue pairs all read this table.
var opcodes = withUC([256]opcodeInfo{
	RCSendFirst:            {"SEND_FIRST", OpSend, first, PartPayload},
	RCSendMiddle:           {"SEND_MIDDLE", OpSend, middle, PartPayload},
	RCSendLast:             {"SEND_LAST", OpSend, last, PartPayload},
	RCSendLastImm:          {"SEND_LAST_WITH_IMM", OpSend, last, PartImmDt | PartPayload},
	RCSendOnly:             {"SEND_ONLY", OpSend, only, PartPayload},
	RCSendOnlyImm:          {"SEND_ONLY_WITH_IMM", OpSend, only, PartImmDt | PartPayload},
	RCWriteFirst:           {"WRITE_FIRST", OpWrite, first, PartRETH | PartPayload},
	RCWriteMiddle:          {"WRITE_MIDDLE", OpWrite, middle, PartPayload},
	RCWriteLast:            {"WRITE_LAST", OpWrite, last, PartPayload},
	RCWriteLastImm:         {"WRITE_LAST_WITH_IMM", OpWrite, last, PartImmDt | PartPayload},
	RCWriteOnly:            {"WRITE_ONLY", OpWrite, only, PartRETH | PartPayload},
	RCWriteOnlyImm:         {"WRITE_ONLY_WITH_IMM", OpWrite, only, PartRETH | PartImmDt | PartPayload},
	RCReadRequest:          {"READ_REQUEST", OpRead, only, PartRETH},
	RCReadResponseFirst:    {"READ_RESPONSE_FIRST", OpReadResponse, first, PartAETH | PartPayload},
	RCReadResponseMiddle:   {"READ_RESPONSE_MIDDLE", OpReadResponse, middle, PartPayload},
	RCReadResponseLast:     {"READ_RESPONSE_LAST", OpReadResponse, last, PartAETH | PartPayload},
	RCReadResponseOnly:     {"READ_RESPONSE_ONLY", OpReadResponse, only, PartAETH | PartPayload},
	RCAcknowledge:          {"ACKNOWLEDGE", OpAcknowledge, only, PartAETH},
	RCAtomicAcknowledge:    {"ATOMIC_ACKNOWLEDGE", OpAtomicAcknowledge, only, PartAETH | PartAtomicAckETH},
	RCCompareSwap:          {"COMPARE_SWAP", OpCompareSwap, only, PartAtomicETH},
	RCFetchAdd:             {"FETCH_ADD", OpFetchAdd, only, PartAtomicETH},
	RCSendLastInv:          {"SEND_LAST_WITH_INV", OpSend, last, PartIETH | PartPayload},
	RCSendOnlyInv:          {"SEND_ONLY_WITH_INV", OpSend, only, PartIETH | PartPayload},
	RCFlush:                {"FLUSH", OpFlush, only, PartFETH | PartRETH},
	RCAtomicWrite:          {"ATOMIC_WRITE", OpAtomicWrite, only, PartRETH | PartPayload},
	UDSendOnly:             {"SEND_ONLY", OpSend, only, PartDETH | PartPayload},
	UDSendOnlyImm:          {"SEND_ONLY_WITH_IMM", OpSend, only, PartDETH | PartImmDt | PartPayload},
	CongestionNotification: {"CNP", OpCongestion, only, PartCNP},
})

// withUC adds UC's opcodes, which mirror RC's SENDs and WRITEs.
func withUC(table [256]opcodeInfo) [256]opcodeInfo {
	copy(table[UCSendFirst:UCWriteOnlyImm+1], table[RCSendFirst:])
	return table
}

// headerLens holds the length of each opcode's headers, the BTH included.
var headerLens = func() (lens [256]uint8) {
	for op := range lens {
		lens[op] = bthLen
		for _, h := range new(Packet).extensions(Opcode(op)) {
			lens[op] += uint8(h.size())
		}
	}
	return lens
}()

// Transport returns the transport that o belongs to.
func (o Opcode) Transport() Transport { return Transport(o & 0xE0) }

// Operation returns what o does, or zero if o is unknown.
func (o Opcode) Operation() Operation { return opcodes[o].operation }

// IsFirst reports whether o begins a message, as First and Only opcodes do.
func (o Opcode) IsFirst() bool { return opcodes[o].place&first != 0 }

// IsLast reports whether o ends a message, as Last and Only opcodes do.
func (o Opcode) IsLast() bool { return opcodes[o].place&last != 0 }

// IsResponse reports whether o travels from responder to requester.
func (o Opcode) IsResponse() bool {
	op := o.Operation()
	return op == OpReadResponse || op == OpAcknowledge || op == OpAtomicAcknowledge
}

// Has reports whether a packet with opcode o carries any of parts.
func (o Opcode) Has(parts Parts) bool { return opcodes[o].parts&parts != 0 }

// HeaderLen returns the length of the BTH and the extension headers.
func (o Opcode) HeaderLen() int { return int(headerLens[o]) }

// String returns a name such as "RC_WRITE_FIRST".
func (o Opcode) String() string {
	switch name := opcodes[o].name; {
	case name == "":
		return fmt.Sprintf("OPCODE_0x%02x", uint8(o))
	case o == CongestionNotification:
		return name
	default:
		return o.Transport().String() + "_" + name
	}
}

// String returns "RC", "UC" or "UD".
func (t Transport) String() string {
	switch t {
	case RC:
		return "RC"
	case UC:
		return "UC"
	case UD:
		return "UD"
	}
	return fmt.Sprintf("TRANSPORT_0x%02x", uint8(t))
}
