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
	packets map[seq][]byte // nil while there are none
	end     seq            // of the furthest that it has had since it was empty
}

func (sh *shelf) len() int { return len(sh.packets) }

func (sh *shelf) has(s seq) bool { return sh.packets[s] != nil }

// put copies packet s, which the shelf does not have, and reports whether there was room. The
// packet with number awaited is the one that it waits for.
//
// A packet beyond all the others must leave room for those that are missing before it. If the
// furthest packets took all the memory, only one gap could be filled in each round trip.
func (sh *shelf) put(c *common, s, awaited seq, datagram []byte) bool {
	var kept []byte
	if n := len(datagram); n > fullPacket/2 && n <= fullPacket {
		kept = fullPackets.Get().(*[fullPacket]byte)[:n]
		copy(kept, datagram)
	} else {
		kept = bytes.Clone(datagram)
	}
	cost, missing := cap(kept)+shelfOverhead, 0
	if sh.packets != nil && s >= sh.end {
		missing = int(s-awaited) - 1 - sh.len()
	}
	if !c.slot.Engine.Keep(cost, missing*cost) {
		return false
	}
	if sh.packets == nil {
		*sh = shelf{packets: make(map[seq][]byte)}
	}
	sh.packets[s], sh.end = kept, max(sh.end, s+1)
	return true
}

// take removes packet s and returns it, or nil. The caller gives it to [common.recycle].
func (sh *shelf) take(s seq) []byte {
	datagram := sh.packets[s]
	delete(sh.packets, s)
	if len(sh.packets) == 0 {
		sh.packets = nil // a map never shrinks
	}
	return datagram
}

// clear drops all the packets, which have waited in vain for the one with some PSN.
func (sh *shelf) clear(c *common, expected packet.PSN) {
	for _, datagram := range sh.packets {
		var p packet.Packet
		engine.Decode(&p, datagram) // which succeeded when it arrived
		c.slot.Drop(engine.Detail(c.slot.Engine, packet.Drop{Reason: packet.DropOutOfSequence, Peer: c.set.route.Dst}, expected, p.PSN))
		c.recycle(datagram)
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
