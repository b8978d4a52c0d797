package path

import (
	"math"
	"net/netip"
	"sync/atomic"

	"github.com/goroce/roce/internal/hello"
)

// This file is how a flow comes to know its peer.
//
// What a path has heard may come from an earlier life of the peer. So a flow believes only
// the answer to a question that left after the flow had heard from the other queue pair.
// Whoever answers that is the device which has that queue pair, or the connection is dead.
// It need not ask if the handshake has named the life that the queue pair belongs to.

const (
	// This device speaks one version of each extension.
	selectiveRepeatVersion, rollCallVersion = 1, 1

	// trickle is how many packets a flow carries before it asks. A shorter connection has
	// no use for the answer.
	trickle = 8

	// A flow that has no answer asks again whenever its traffic has grown by this factor.
	// That outlasts any outage, and costs a standard peer a dozen packets in a lifetime.
	askAgainFactor = 8

	// leastRoom keeps a peer's claim from stopping the traffic to it altogether.
	leastRoom = 4 * MaxMTU
)

// A Peer is what a remote device has said of itself. The zero Peer is a standard device.
type Peer struct {
	SelectiveRepeat bool
	RollCall        bool
	Room            int // bytes that it can take in a burst; 0 if unknown, and otherwise at least 16 KiB
	Instance        hello.Instance
	Forwarded       bool // the address by which we know it is not its own
}

// Extensions names those that the peer speaks.
func (p *Peer) Extensions() (names []string) {
	if p.SelectiveRepeat {
		names = append(names, "selective repeat")
	}
	if p.RollCall {
		names = append(names, "roll call")
	}
	return names
}

func (p *Path) peerIn(m *hello.Message) Peer {
	peer := Peer{SelectiveRepeat: m.SelectiveRepeat.Has(selectiveRepeatVersion), RollCall: m.RollCall.Has(rollCallVersion), Instance: m.Instance}
	peer.Forwarded = m.Src != netip.AddrPortFrom(p.peer.Addr().WithZone(""), p.peer.Port())
	if m.Room != 0 {
		peer.Room = int(min(max(m.Room, leastRoom), math.MaxInt32))
	}
	return peer
}

// A meeting is how far one connection has come in getting to know its peer.
type meeting struct {
	peer atomic.Pointer[Peer] // nil until it is known

	heard    uint64 // packets from the other queue pair
	earlier  uint64 // packets that the flow sent in its earlier connections
	askedAt  uint64 // how many packets it had carried when it last asked
	question serial // the first whose answer it may believe, or 0 until it has asked
}

// Peer returns what the flow's peer has shown during this connection; the zero value until
// then. Once it is known it stays the same until Close. Nothing wakes the flow for it.
func (f *Flow) Peer() Peer {
	if peer := f.knownPeer(); peer != nil {
		return *peer
	}
	return Peer{}
}

// Introduce tells the flow who the peer of its next connection is, or with nil takes that
// back. It is safe for concurrent use.
func (f *Flow) Introduce(peer *Peer) { f.meeting.peer.Store(peer) }

// Introduced returns who the peer is, or nil if that is not known yet. It is safe for
// concurrent use.
func (f *Flow) Introduced() *Peer { return f.meeting.peer.Load() }

// knownPeer adopts the path's latest answer if that is recent enough. It returns nil while
// the peer is unknown.
func (f *Flow) knownPeer() *Peer {
	m := &f.meeting
	if peer := m.peer.Load(); peer != nil || m.question == 0 {
		return peer
	}
	a := f.path.inquiry.latest.Load()
	if a == nil || a.to < m.question {
		return nil
	}
	m.peer.Store(&a.peer)
	return &a.peer
}

// meetPeer has the path ask who the peer is, if the time has come. It follows a step's
// packets, so that it holds up none of them.
func (f *Flow) meetPeer() {
	m := &f.meeting
	if m.heard == 0 || !f.table.cfg.Extensions || f.knownPeer() != nil {
		return
	}
	carried := m.heard + f.packets.Load() - m.earlier
	if carried < max(trickle, askAgainFactor*m.askedAt) {
		return
	}
	m.askedAt = carried
	if question := f.path.inquire(f.aim, f.path.patience()); m.question == 0 {
		m.question = question
	}
}

func (f *Flow) forgetPeer() {
	m := &f.meeting
	m.peer.Store(nil)
	m.heard, m.earlier, m.askedAt, m.question = 0, f.packets.Load(), 0, 0
}
