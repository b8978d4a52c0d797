package link

import (
	"encoding/binary"
	"iter"
	"math/bits"
	"sync"
	"time"

	"github.com/goroce/roce/packet"
)

// The most that one segmented send can carry.
const (
	MaxSegments = 64
	MaxBytes    = 65507
)

// Segments returns how many datagrams of size bytes one send can carry.
func Segments(size int) int { return min(MaxSegments, MaxBytes/size) }

// The ECN field, in the low two bits of a traffic class.
const (
	ECNMask       = 0x03
	ECNCapable    = 0x02
	ECNCongestion = 0x03
)

// A Batch is a run of datagrams with one envelope, back to back in one buffer, as GSO
// and GRO have them: all of one size, except that the last may be shorter.
type Batch struct {
	Envelope
	Buf     []byte
	Segment int  // the length at which Buf is cut, or 0 if it is one datagram; read it through Size
	Counted bool // set by SetICRC: it is for one segmented send, where datagram k gets IPv4 ID k
	AsRxe   bool // SetICRC is to use [SetRxeICRC]
	Summed  bool // a datagram that does not end in 0 ends in the sum that [packet.Flow.SealWith] takes
	Joined  int  // how many more packets than datagrams it has, if it is to be sent

	Arrived time.Duration // when the device read it, on the device's clock

	flow packet.Flow
}

// Buffers come in powers of two, so that a queued ACK does not pin 64 KiB.
const smallestClass, largestClass = 7, 16

// lead is left unused at the start of a buffer. With the 12 bytes of a BTH it puts
// the payloads of full packets on 16-byte boundaries, where they are copied fastest.
const lead = 4

// MaxBuffer is the most that a batch holds. Any UDP datagram but a jumbogram is shorter.
const MaxBuffer = 1<<largestClass - lead

var pools [largestClass + 1]sync.Pool

func classOf(size int) int { return max(bits.Len(uint(lead+size-1)), smallestClass) }

// NewBatch returns an empty batch with room for size bytes, at most [MaxBuffer].
func NewBatch(size int) *Batch {
	class := classOf(size)
	if b, ok := pools[class].Get().(*Batch); ok {
		b.Envelope, b.Buf, b.Segment, b.Joined = Envelope{}, b.Buf[:0], 0, 0
		b.Counted, b.AsRxe, b.Summed = false, false, false
		return b
	}
	return &Batch{Buf: make([]byte, 1<<class)[lead:lead]}
}

// Free recycles a batch that came from NewBatch.
func (b *Batch) Free() { pools[classOf(cap(b.Buf))].Put(b) }

// Clone returns a new batch with the datagrams in b.Buf[from:to].
func (b *Batch) Clone(from, to int) *Batch {
	c := NewBatch(to - from)
	c.Envelope, c.Segment, c.Arrived, c.Buf = b.Envelope, b.Segment, b.Arrived, append(c.Buf, b.Buf[from:to]...)
	return c
}

// Size returns the length of the first datagram, which no other exceeds. It lies within Buf however
// the batch was made.
func (b *Batch) Size() int {
	if b.Segment <= 0 {
		return len(b.Buf)
	}
	return min(b.Segment, len(b.Buf))
}

// Len returns the number of datagrams.
func (b *Batch) Len() int {
	if len(b.Buf) == 0 {
		return 0
	}
	return (len(b.Buf)-1)/b.Size() + 1
}

// All yields each datagram with its index.
func (b *Batch) All() iter.Seq2[int, []byte] {
	return func(yield func(int, []byte) bool) {
		for i, size, rest := 0, b.Size(), b.Buf; len(rest) > 0; i++ {
			n := min(size, len(rest))
			if !yield(i, rest[:n:n]) {
				return
			}
			rest = rest[n:]
		}
	}
}

// SetICRC writes each datagram's ICRC. That covers the IPv4 ID, which counts up
// from 0 within a segmented send and is otherwise 0. So the ICRCs are set
// last, and the socket sends the batch in the way that they were computed for.
func (b *Batch) SetICRC(segmented bool) {
	b.Counted = segmented
	b.Prepare(&b.flow)
	for i, datagram := range b.All() {
		var sum uint32
		if b.Summed {
			sum = binary.LittleEndian.Uint32(datagram[len(datagram)-icrcLen:])
		}
		switch {
		case b.AsRxe:
			SetRxeICRC(&b.flow, datagram, b.Ident(i))
		case sum != 0:
			b.flow.SealWith(datagram, b.Ident(i), sum)
		default:
			b.flow.Seal(datagram, b.Ident(i))
		}
	}
	b.Summed = false
}

// Ident returns the IPv4 ID and flags that the ICRC of datagram i covers.
func (b *Batch) Ident(i int) packet.Ident {
	if b.Counted {
		return packet.Ident{ID: uint16(i)}
	}
	return packet.Ident{}
}
