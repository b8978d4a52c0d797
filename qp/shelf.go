package qp

import (
	"bytes"
	"sync"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/packet"
)

const (
	// fullPacket is room for a packet of the largest MTU, with any headers.
	fullPacket = path.MaxMTU + 64

	// shelfOverhead is about what a packet costs beside its bytes.
	shelfOverhead = 96
)

var fullPackets = sync.Pool{New: func() any { return new([fullPacket]byte) }}

// A shelf keeps copies of packets that arrived before their turn, within the device's
// bound on receive memory. Each half of a queue pair has one.
type shelf struct {
	packets map[seq]shelved // nil while there are none
	numbers seq             // that they stand for
	end     seq             // of the furthest that it has had since it was empty
}

// A shelved packet stands for its own number, and for those beside it that only the other
// direction uses: a READ request for its responses, and a response for the WRITEs and SENDs before it.
type shelved struct {
	datagram []byte
	numbers  seq
}

func (sh *shelf) len() int { return len(sh.packets) }

func (sh *shelf) has(s seq) bool { return sh.packets[s].datagram != nil }

// put copies packet s, which the shelf does not have, and reports whether there was room. The
// packet stands for the numbers in own, and waits for the one numbered awaited.
//
// A packet beyond all the others must leave room for those that are missing before it. If the
// furthest packets took all the memory, only one gap could be filled in each round trip. The
// first need not, since refusing it would have the peer go back.
func (sh *shelf) put(c *common, s seq, own stretch, awaited seq, datagram []byte) bool {
	var kept []byte
	if n := len(datagram); n > fullPacket/2 && n <= fullPacket {
		kept = fullPackets.Get().(*[fullPacket]byte)[:n]
		copy(kept, datagram)
	} else {
		kept = bytes.Clone(datagram)
	}
	cost, missing := cap(kept)+shelfOverhead, seq(0)
	if sh.packets != nil && s >= sh.end {
		missing = max(0, own.first-awaited-1-sh.numbers)
	}
	if !c.slot.Engine.Keep(cost, int64(missing)*int64(cost)) {
		return false
	}
	if sh.packets == nil {
		*sh = shelf{packets: make(map[seq]shelved)}
	}
	sh.packets[s], sh.end = shelved{kept, own.end - own.first}, max(sh.end, s+1)
	sh.numbers += own.end - own.first
	return true
}

// take removes packet s and returns it, or nil. The caller gives it to [common.recycle].
func (sh *shelf) take(s seq) []byte {
	taken := sh.packets[s]
	sh.numbers -= taken.numbers
	delete(sh.packets, s)
	if len(sh.packets) == 0 {
		sh.packets = nil // a map never shrinks
	}
	return taken.datagram
}

// clear drops all the packets, which have waited in vain for the one with some PSN.
func (sh *shelf) clear(c *common, expected packet.PSN) {
	for _, kept := range sh.packets {
		var p packet.Packet
		engine.Decode(&p, kept.datagram) // which succeeded when it arrived
		c.slot.Drop(engine.Detail(c.slot.Engine, packet.Drop{Reason: packet.DropOutOfSequence, Peer: c.set.route.Dst}, expected, p.PSN))
		c.recycle(kept.datagram)
	}
	sh.packets = nil
}

// recycle ends the life of a packet that was taken from a shelf.
func (c *common) recycle(datagram []byte) {
	c.slot.Engine.Release(cap(datagram) + shelfOverhead)
	if cap(datagram) == fullPacket {
		fullPackets.Put((*[fullPacket]byte)(datagram[:fullPacket]))
	}
}
