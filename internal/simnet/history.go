package simnet

import (
	"fmt"
	"net/netip"
	"strings"
	"time"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/packing"
	"github.com/goroce/roce/packet"
)

// Stats count datagrams. The fields are documented on rocetest.Stats.
type Stats struct {
	Sent, Delivered                          uint64
	Lost, Corrupted, Overflowed, Unreachable uint64
	Duplicated, Reordered, Marked            uint64
}

// Stats returns the counts so far.
func (n *Network) Stats() Stats {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.stats
}

// A fate is something that happened to a datagram.
type fate uint8

const (
	held fate = iota
	released
	duplicated
	reordered
	marked
	dropped
	lost
	tooLarge
	corrupted
	overflowed
	partitioned
	unreachable
)

var fateNames = [...]string{
	held: "held", released: "released", duplicated: "duplicated", reordered: "reordered", marked: "marked CE",
	dropped: "dropped by a rule", lost: "lost", tooLarge: "above the hidden MTU",
	corrupted: "corrupted", overflowed: "queue full",
	partitioned: "partitioned", unreachable: "nobody there",
}

func (s *Stats) add(what fate, count uint64) {
	switch what {
	case duplicated:
		s.Duplicated += count
	case reordered:
		s.Reordered += count
	case marked:
		s.Marked += count
	case dropped, lost, tooLarge:
		s.Lost += count
	case corrupted:
		s.Corrupted += count
	case overflowed:
		s.Overflowed += count
	case partitioned, unreachable:
		s.Unreachable += count
	case held, released:
	}
}

// note records the fate of count datagrams, from serial on.
func (n *Network) note(serial uint64, count int, what fate) {
	n.stats.add(what, uint64(count))
	for end := serial + uint64(count); serial < end; serial++ {
		if n.history.next-serial <= historyLen {
			n.history.ring[serial%historyLen].fates |= 1 << what
		}
	}
}

const (
	historyLen = 40
	keptBytes  = 280 // a whole connection-management packet
)

// A history remembers the first bytes of the latest datagrams.
type history struct {
	ring [historyLen]record
	next uint64 // the serial number of the next datagram
}

type record struct {
	at       time.Duration
	src, dst netip.AddrPort
	length   int
	head     [keptBytes]byte
	fates    uint16
}

func (h *history) add(at time.Duration, path link.Envelope, payload []byte) {
	r := &h.ring[h.next%historyLen]
	r.at, r.src, r.dst, r.length, r.fates = at, path.Src, path.Dst, len(payload), 0
	copy(r.head[:], payload)
	h.next++
}

// History lists the last datagrams sent and what happened to them, one to a line. The packets that
// describe gets have only the start of their payload, and zeros in place of the rest.
func (n *Network) History(describe func(*packet.Packet) string) string {
	n.mu.Lock()
	h := n.history
	n.mu.Unlock()
	var s strings.Builder
	for serial := h.next - min(h.next, historyLen); serial < h.next; serial++ {
		r := &h.ring[serial%historyLen]
		fmt.Fprintf(&s, "%12.6fs %s > %s %s", r.at.Seconds(), short(r.src), short(r.dst), r.describe(describe))
		for what, name := range fateNames {
			if r.fates&(1<<what) != 0 {
				fmt.Fprintf(&s, " [%s]", name)
			}
		}
		s.WriteByte('\n')
	}
	return s.String()
}

func (r *record) describe(describe func(*packet.Packet) string) string {
	data := make([]byte, r.length)
	copy(data, r.head[:])
	first, _, packed := packing.Cut(data)
	var p packet.Packet
	if err := p.DecodeFromBytes(first, nil); err != nil {
		return fmt.Sprintf("%d bytes (%v)", r.length, err)
	}
	if packed {
		return fmt.Sprintf("%s, packed in %d bytes", describe(&p), r.length)
	}
	return describe(&p)
}

func short(addr netip.AddrPort) string {
	if addr.Port() == packet.Port {
		return addr.Addr().String()
	}
	return addr.String()
}
