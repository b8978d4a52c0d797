package packet

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/google/gopacket"
)

// These errors say why bytes are not a packet. Decoding returns them unwrapped, so that junk from
// the network costs no allocation.
var (
	ErrTruncated = errors.New("packet: shorter than its headers, padding and ICRC")
	ErrOpcode    = errors.New("packet: unknown opcode")
	ErrVersion   = errors.New("packet: unknown transport version")
)

// A Packet is a whole RoCEv2 packet. Its opcode says which extension headers
// count; decoding zeroes the others, and encoding ignores them.
type Packet struct {
	BTH
	Extensions
	Payload []byte // without padding; decoding points it into the input

	contents []byte
}

// Extensions holds every header that may follow a BTH.
type Extensions struct {
	DETH         DETH
	FETH         FETH
	RETH         RETH
	AtomicETH    AtomicETH
	AETH         AETH
	AtomicAckETH AtomicAckETH
	ImmDt        ImmDt
	IETH         IETH
	CNP          CNP
}

// extensions lists the headers of p that op calls for, in wire order. The data
// path spells the same order out in get and put, to avoid dynamic calls.
func (p *Packet) extensions(op Opcode) (headers []extension) {
	all := []extension{&p.DETH, &p.FETH, &p.RETH, &p.AtomicETH, &p.AETH, &p.AtomicAckETH, &p.ImmDt, &p.IETH, &p.CNP}
	for i, h := range all {
		if op.Has(1 << i) {
			headers = append(headers, h)
		}
	}
	return headers
}

func (x *Extensions) get(op Opcode, b []byte) {
	*x = Extensions{}
	if op.Has(PartDETH) {
		x.DETH.get(b)
		b = b[dethLen:]
	}
	if op.Has(PartFETH) {
		x.FETH.get(b)
		b = b[fethLen:]
	}
	switch {
	case op.Has(PartRETH):
		x.RETH.get(b)
		b = b[rethLen:]
	case op.Has(PartAtomicETH):
		x.AtomicETH.get(b)
	case op.Has(PartAETH):
		x.AETH.get(b)
		b = b[aethLen:]
	}
	switch {
	case op.Has(PartAtomicAckETH):
		x.AtomicAckETH.get(b)
	case op.Has(PartImmDt):
		x.ImmDt.get(b)
	case op.Has(PartIETH):
		x.IETH.get(b)
	}
}

func (x *Extensions) put(op Opcode, b []byte) {
	if op.Has(PartDETH) {
		x.DETH.put(b)
		b = b[dethLen:]
	}
	if op.Has(PartFETH) {
		x.FETH.put(b)
		b = b[fethLen:]
	}
	switch {
	case op.Has(PartRETH):
		x.RETH.put(b)
		b = b[rethLen:]
	case op.Has(PartAtomicETH):
		x.AtomicETH.put(b)
	case op.Has(PartAETH):
		x.AETH.put(b)
		b = b[aethLen:]
	}
	switch {
	case op.Has(PartAtomicAckETH):
		x.AtomicAckETH.put(b)
	case op.Has(PartImmDt):
		x.ImmDt.put(b)
	case op.Has(PartIETH):
		x.IETH.put(b)
	case op.Has(PartCNP):
		x.CNP.put(b)
	}
}

// DecodeFromBytes decodes a UDP payload, without checking its ICRC. Afterwards p points into data,
// so data must not change while p is in use. If data holds a BTH, p.BTH is set even after an error.
// The feedback may be nil.
func (p *Packet) DecodeFromBytes(data []byte, df gopacket.DecodeFeedback) error {
	if len(data) < bthLen {
		return truncated(df)
	}
	p.BTH.get(data)
	start, end := p.Opcode.HeaderLen(), len(data)-icrcLen-int(p.PadCount)
	switch {
	case p.Version != 0:
		return ErrVersion
	case p.Opcode.Operation() == 0:
		return ErrOpcode
	case end < start:
		return truncated(df)
	}
	p.Extensions.get(p.Opcode, data[bthLen:])
	p.contents, p.Payload = data[:start], data[start:end:end]
	p.ICRC = binary.LittleEndian.Uint32(data[len(data)-icrcLen:])
	return nil
}

func truncated(df gopacket.DecodeFeedback) error {
	if df != nil {
		df.SetTruncated()
	}
	return ErrTruncated
}

// Len returns the length of a packet with opcode o and n bytes of payload.
func (o Opcode) Len(n int) int { return o.HeaderLen() + n + padFor(n) + icrcLen }

func padFor(n int) int { return -n & 3 }

// Frame encodes everything but the payload into b, for a payload of n bytes, and returns the part
// of b where the payload belongs. It is like [Packet.Append], but saves copying the payload. Unless
// b has the length p.Opcode.Len(n), it does nothing and returns nil.
func (p *Packet) Frame(b []byte, n int) (payload []byte) {
	if n < 0 || len(b) != p.Opcode.Len(n) {
		return nil
	}
	p.PadCount = uint8(padFor(n))
	start := p.Opcode.HeaderLen()
	p.BTH.put(b)
	p.Extensions.put(p.Opcode, b[bthLen:])
	p.putTail(b[start+n:])
	return b[start : start+n]
}

// putTail writes the padding and the ICRC.
func (h *BTH) putTail(b []byte) {
	pad := len(b) - icrcLen
	clear(b[:pad])
	binary.LittleEndian.PutUint32(b[pad:], h.ICRC)
}

// Append appends the encoded packet to b. It sets p.PadCount, and writes p.ICRC as it stands. Call
// [Flow.Seal] on the result to fill in the right ICRC.
func (p *Packet) Append(b []byte) []byte {
	start, n := len(b), p.Opcode.Len(len(p.Payload))
	b = slices.Grow(b, n)[:start+n]
	copy(p.Frame(b[start:], len(p.Payload)), p.Payload)
	return b
}

// String describes the packet in one line.
func (p *Packet) String() string {
	var s strings.Builder
	fmt.Fprintf(&s, "%v qp=%v psn=%v", p.Opcode, p.DestQP, p.PSN)
	show := func(shown bool, format string, args ...any) {
		if shown {
			fmt.Fprintf(&s, format, args...)
		}
	}
	has := p.Opcode.Has
	show(has(PartDETH), " src_qp=%v qkey=%v", p.DETH.SrcQP, p.DETH.QKey)
	show(has(PartFETH), " placement=%d selectivity=%d", p.FETH.Placement, p.FETH.Selectivity)
	show(has(PartRETH), " addr=%#x rkey=%v length=%d", p.RETH.Addr, p.RETH.RKey, p.RETH.Length)
	show(has(PartAtomicETH), " addr=%#x rkey=%v operand=%#x", p.AtomicETH.Addr, p.AtomicETH.RKey, p.AtomicETH.SwapAdd)
	show(p.Opcode == RCCompareSwap, " compare=%#x", p.AtomicETH.Compare)
	show(has(PartAETH), " %v msn=%d", p.AETH.Syndrome, p.AETH.MSN)
	show(has(PartAtomicAckETH), " original=%#x", p.AtomicAckETH.Original)
	show(has(PartImmDt), " imm=0x%08x", p.ImmDt.Value)
	show(has(PartIETH), " invalidate=%v", p.IETH.RKey)
	show(has(PartPayload), " payload=%d", len(p.Payload))
	show(p.Solicited, " solicited")
	show(p.AckReq, " ackreq")
	return s.String()
}
