package verbs

import (
	"encoding/binary"
	"iter"
	"math"

	"github.com/goroce/roce/internal/crc"
	"github.com/goroce/roce/packet"
)

// between is how much lies between the payloads of two Middle packets: an ICRC and a BTH.
const between = packet.MinLen

// Payloads are consecutive bytes of a message, in the places that they have in a batch: the payload of one
// packet, or those of a run of Middle packets. The zero value is empty.
//
// The compiler keeps a struct in registers only up to this size, which is worth a tenth of a short message's cost.
type Payloads struct {
	buf         []byte // from the first of the bytes to the last
	first, size uint16 // in a run: the most that the first part has, and that each later one has
	sums        bool
}

// Payload returns p as Payloads of one part.
func Payload(p []byte) Payloads { return Payloads{buf: p} }

// Middles returns the payloads of the Middle packets in run, which have size bytes each.
func Middles(run []byte, size int) Payloads {
	header := packet.RCWriteMiddle.HeaderLen()
	return Payloads{buf: run[header : len(run)-(between-header)], first: uint16(size), size: uint16(size)}
}

// Summing returns p, a run, with a choice for Fill: whether to leave the CRC of each payload that it copies
// whole in the place of that packet's ICRC.
func (p Payloads) Summing(on bool) Payloads {
	p.sums = on
	return p
}

// Parts returns how many packets the bytes lie in, and 1 if there are none.
func (p Payloads) Parts() int {
	if p.size == 0 || len(p.buf) <= int(p.first) {
		return 1
	}
	return 2 + (len(p.buf)-int(p.first)-1)/(int(p.size)+between)
}

// Len returns the number of bytes.
func (p Payloads) Len() int { return len(p.buf) - (p.Parts()-1)*between }

// First returns the first part.
func (p Payloads) First() []byte {
	if p.size == 0 {
		return p.buf
	}
	return p.buf[:min(int(p.first), len(p.buf))]
}

// All yields each part that is not empty.
func (p Payloads) All() iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		for from, to := 0, len(p.First()); from < len(p.buf) && yield(p.buf[from:to]); {
			from, to = to+between, min(to+between+int(p.size), len(p.buf))
		}
	}
}

// Cut returns the first n bytes, or all if there are fewer, and the rest.
func (p Payloads) Cut(n int) (front, rest Payloads) {
	switch {
	case n >= p.Len():
		return p, Payloads{}
	case p.size == 0:
		return Payload(p.buf[:n]), Payload(p.buf[n:])
	}
	size := int(p.size)
	at := n + size - int(p.first) // as if the first part were whole
	front, rest = p, p
	front.buf = p.buf[:n+max(0, at-1)/size*between]
	rest.buf, rest.first = p.buf[n+at/size*between:], uint16(size-at%size)
	return front, rest
}

// Fill copies the start of src to p.
func (p Payloads) Fill(src []byte) {
	for part := range p.All() {
		if p.sums && len(part) == int(p.size) {
			binary.LittleEndian.PutUint32(part[len(part):len(part)+4], ^crc.Copy(math.MaxUint32, part, src))
		} else {
			crc.Move(part, src)
		}
		src = src[len(part):]
	}
}

// CopyTo copies p to the start of dst, which must have room.
func (p Payloads) CopyTo(dst []byte) {
	for part := range p.All() {
		crc.Move(dst[:len(part)], part)
		dst = dst[len(part):]
	}
}

// A RunWriter is a store of the library's own, which takes a run in one call instead of one for each packet.
type RunWriter interface {
	WriteRun(p Payloads, offset int) error
}

// A RunReader likewise fills a run. Repeated says that the peer has asked for these bytes before.
type RunReader interface {
	ReadRun(p Payloads, offset int, repeated bool) error
}
