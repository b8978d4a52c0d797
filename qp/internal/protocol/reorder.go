package protocol

import (
	"bytes"
	"sync"

	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/packet"
)

const (
	// fullPacket is room for a packet of the largest MTU, with any headers.
	fullPacket = path.MaxMTU + 64

	// keptOverhead is about what a packet costs beside its bytes.
	keptOverhead = 96
)

var fullPackets = sync.Pool{New: func() any { return new([fullPacket]byte) }}

// A reorderBuffer keeps copies of packets that arrived before their turn, within the device's
// bound on receive memory. Each half of a queue pair has one.
type reorderBuffer struct {
	packets map[Seq]keptPacket // nil while there are none
	numbers Seq                // that they stand for
	end     Seq                // of the furthest that it has had since it was empty
}

// A keptPacket stands for its own number, and for those beside it that only the other
// direction uses: a READ request for its responses, and a response for the WRITEs and SENDs before it.
type keptPacket struct {
	datagram []byte
	numbers  Seq
}

func (b *reorderBuffer) len() int { return len(b.packets) }

func (b *reorderBuffer) has(s Seq) bool { return b.packets[s].datagram != nil }

// put copies packet s, which the buffer does not have, and reports whether there was room. The
// packet stands for the numbers in own, and waits for the one numbered awaited.
//
// A packet beyond all the others must leave room for those that are missing before it. If the
// furthest packets took all the memory, only one gap could be filled in each round trip. The
// first need not, since refusing it would have the peer go back.
func (b *reorderBuffer) put(host Host, s Seq, own seqRange, awaited Seq, datagram []byte) bool {
	var kept []byte
	if n := len(datagram); n > fullPacket/2 && n <= fullPacket {
		kept = fullPackets.Get().(*[fullPacket]byte)[:n]
		copy(kept, datagram)
	} else {
		kept = bytes.Clone(datagram)
	}
	cost, missing := cap(kept)+keptOverhead, Seq(0)
	if b.packets != nil && s >= b.end {
		missing = max(0, own.first-awaited-1-b.numbers)
	}
	if !host.Keep(cost, int64(missing)*int64(cost)) {
		return false
	}
	if b.packets == nil {
		*b = reorderBuffer{packets: make(map[Seq]keptPacket)}
	}
	b.packets[s], b.end = keptPacket{kept, own.end - own.first}, max(b.end, s+1)
	b.numbers += own.end - own.first
	return true
}

// take removes packet s and returns it, or nil. The caller gives it to recycle.
func (b *reorderBuffer) take(s Seq) []byte {
	taken := b.packets[s]
	b.numbers -= taken.numbers
	delete(b.packets, s)
	if len(b.packets) == 0 {
		b.packets = nil // a map never shrinks
	}
	return taken.datagram
}

// clear drops all the packets, which have waited in vain for the one with some PSN.
func (b *reorderBuffer) clear(host Host, expected packet.PSN) {
	for _, kept := range b.packets {
		var p packet.Packet
		_ = p.DecodeFromBytes(kept.datagram, nil) // it succeeded when the packet arrived
		drop(host, packet.DropOutOfSequence, expected, p.PSN)
		recycle(host, kept.datagram)
	}
	b.packets = nil
}

// recycle frees a packet that was taken from a reorderBuffer.
func recycle(host Host, datagram []byte) {
	host.Release(cap(datagram) + keptOverhead)
	if cap(datagram) == fullPacket {
		fullPackets.Put((*[fullPacket]byte)(datagram[:fullPacket]))
	}
}
