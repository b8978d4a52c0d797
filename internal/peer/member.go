package peer

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"github.com/goroce/roce/internal/cm"
	"github.com/goroce/roce/internal/hello"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/internal/seal"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/packet/mad"
)

const (
	// packetsBeforeAsking is how many a queue pair carries before it asks who its peer is. A shorter
	// connection has no use for the answer.
	packetsBeforeAsking = 8

	// A queue pair that has no answer asks again whenever its traffic has grown by this factor. That outlasts
	// any outage, and costs a standard peer a dozen packets in a lifetime.
	askAgainFactor = 8
)

// A QP is what a peer needs of a queue pair. Its methods are called from any goroutine, and all but Traffic
// may wait for the application's code.
type QP interface {
	// Ping sends an empty request, and reports whether it was answered. Otherwise the queue pair has failed.
	Ping() bool

	// Abort fails the queue pair as if its retries had run out, unless m is no longer its membership.
	Abort(m *Member, why error)

	// Awaits reports whether a request with a PSN is outstanding, and would get through if the peer were up.
	Awaits(packet.PSN) bool

	// HasSent reports whether one of the latest packets had an opcode of this kind and this PSN.
	HasSent(packet.Opcode, packet.PSN) bool

	// Traffic returns how many packets an RC queue pair that has reached RTS has sent, and sent again.
	Traffic() (sent, resent uint64, ok bool)
}

// Terms describe an RC or UC queue pair to its peer.
type Terms struct {
	Route    link.Envelope
	Name     hello.Name // the local queue pair is the asker
	MTU      int
	Reliable bool

	// IsConnection says that a handshake has connected an RC queue pair, so that its peer was up. GUID is
	// then the peer's. A queue pair that is connected by hand is never aborted for a restart or a closed port,
	// since its peer may not be up yet.
	IsConnection bool
	GUID         mad.GUID

	RetryTime time.Duration // how long a request takes to fail, or 0 if it never does
}

// A Member is one queue pair's place at its peer, from RTR until the queue pair fails or is reset. Only the
// queue pair's step may use it, but for Info, Path and KeepAlive. A nil Member is that of a queue pair without a peer.
type Member struct {
	Terms // never change, but for the route's tunnel

	peer     *Peer
	qp       QP
	flow     *path.Flow
	since    serial // the first question that left after the queue pair had joined
	info     atomic.Pointer[Info]
	unheard  atomic.Bool // it has sent requests, and had no packet ever
	aborted  atomic.Bool
	checking atomic.Bool // an ICMP error

	// The step keeps these.
	settled  bool   // the flow has been told who the peer is, or never will be
	heard    uint64 // packets from the other queue pair
	earlier  uint64 // packets that the flow sent in its earlier connections
	askedAt  uint64 // how many packets it had carried when it last asked
	question serial // the first whose answer it may believe, or 0 until it has asked

	// These are changed under the peer's lock.
	left bool
	keepalive
	encryption
}

// Join aims a queue pair's flow at its peer, and makes it a member there. The caller ends that with Leave.
func (t *Table) Join(qp QP, flow *path.Flow, terms Terms) *Member {
	p := t.Open(terms.Route)
	m := &Member{Terms: terms, peer: p, qp: qp, flow: flow, settled: !terms.Reliable || !t.cfg.Extensions}
	m.earlier, _ = flow.Sent()

	// Only RC could tell that its port is blocked, and behind NAT another port would get another mapping.
	if flow.Aim(m.Route); m.Reliable && !m.Route.Translated {
		flow.Spread()
	}
	if said := p.said.Load(); m.IsConnection && !m.isNamed() {
		m.info.Store(&standard)
	} else if m.IsConnection && said != nil && said.guid() == m.GUID {
		m.info.Store(said)
	}

	p.mu.Lock()
	defer p.mu.Unlock()
	if p.members == nil {
		p.members, p.byRemote = make(map[hello.Name]*Member), make(map[packet.QPN]*Member)
		p.suspects = make(map[serial]*Member)
	}
	p.members[m.Name], p.byRemote[m.Name.Asked], m.since = m, m, p.asked+1
	if m.isNamed() && m.GUID != p.soleGUID {
		p.soleGUID = 0
	}
	if m.knownAt, m.session = p.now(), seal.Of(&m.Route); m.session != nil {
		m.session.Users.Add(1)
	}
	return m
}

var standard Info

// Path returns the way to the peer.
func (m *Member) Path() *path.Path {
	if m == nil {
		return nil
	}
	return m.peer.path
}

// isNamed reports whether a handshake has named the instance that has the other queue pair.
func (m *Member) isNamed() bool {
	return m.IsConnection && m.peer.table.cfg.Extensions && cm.IsMarked(m.GUID)
}

// Leave ends the membership, unless it has ended. If the queue pair's retries have run out, unanswered is why.
func (m *Member) Leave(unanswered error) {
	if m == nil || m.left {
		return
	}
	p := m.peer
	defer p.Release()
	p.mu.Lock()
	if delete(p.members, m.Name); p.byRemote[m.Name.Asked] == m {
		delete(p.byRemote, m.Name.Asked)
	}
	m.left, m.settled = true, true
	m.endKeepalive()
	m.endEncryption()
	if p.mu.Unlock(); unanswered != nil && !m.aborted.Load() {
		p.noteSilence(m, unanswered)
	}
}

// abort fails the queue pair without waiting for that.
func (m *Member) abort(why error) {
	if !m.aborted.Swap(true) {
		go m.qp.Abort(m, why)
	}
}

func (m *Member) abortNow(why error) {
	m.aborted.Store(true)
	m.qp.Abort(m, why)
}

// Hears reports whether a batch has come from the peer, and takes note of it if so.
func (m *Member) Hears(b *link.Batch) bool {
	if m == nil || !m.Route.Hears(&b.Envelope) || m.Route.Session == nil && b.Session != nil && !m.admit(b) {
		return false
	}
	if m.heard == 0 {
		m.unheard.Store(false)
	}
	m.heard += uint64(b.Len())
	return true
}

// BeginSending precedes the queue pair's first request.
func (m *Member) BeginSending() {
	if m != nil {
		m.unheard.Store(m.heard == 0)
		m.chooseTunnel()
	}
}

// Info returns what the peer has shown during this connection, and the zero value until then. Once it is known
// it stays the same. Nothing wakes the queue pair for it.
//
// What a peer has heard may come from an earlier instance. So it counts only if it is from the instance that the
// handshake has named, or answers a question that left after the queue pair had heard from the other one.
// Whoever answers that is the device which has that queue pair, or the connection is dead.
func (m *Member) Info() Info {
	if m == nil {
		return standard
	}
	return *cmp.Or(m.info.Load(), &standard)
}

// Learn adopts the peer's latest answer if that counts, and returns Info, which must not be changed.
func (m *Member) Learn() *Info {
	if m == nil {
		return &standard
	}
	if !m.settled {
		a := m.peer.answer.Load()
		if a != nil && (m.isNamed() && a.guid() == m.GUID || !m.isNamed() && m.question != 0 && a.to >= m.question) {
			m.info.CompareAndSwap(nil, &a.Info)
		}
		if info := m.info.Load(); info != nil {
			m.settled = true
			m.flow.SetPeerRoom(info.Room)
		}
	}
	return cmp.Or(m.info.Load(), &standard)
}

// Negotiate asks who the peer is, if the time has come. It follows a step's packets, so that it holds up none.
func (m *Member) Negotiate() {
	if m == nil || m.settled || m.heard == 0 || m.info.Load() != nil {
		return
	}
	sent, _ := m.flow.Sent()
	if carried := m.heard + sent - m.earlier; carried >= max(packetsBeforeAsking, askAgainFactor*m.askedAt) {
		m.peer.mu.Lock()
		defer m.peer.unlock()
		n := m.peer.askWho(m.Route)
		m.askedAt, m.question = carried, cmp.Or(m.question, n)
	}
}

// membersAt returns the members of the peers at an address for which match, which runs under their peer's lock, holds.
func (t *Table) membersAt(addr netip.AddrPort, match func(*Member) bool) (found []*Member) {
	for _, p := range t.at(addr) {
		p.mu.Lock()
		for _, m := range p.members {
			if match(m) {
				found = append(found, m)
			}
		}
		p.mu.Unlock()
	}
	return found
}

// Stats is a snapshot of a peer and of its RC queue pairs that have reached RTS.
type Stats struct {
	path.View
	Members      int
	Sent, Resent uint64 // packets
	MTU          int    // the lowest
	Info         Info   // as one of the queue pairs knows it
}

// Stats returns a snapshot for each peer that has such queue pairs, in the order of their addresses.
func (t *Table) Stats() (all []Stats) {
	t.mu.Lock()
	addrs := slices.SortedFunc(maps.Keys(t.peers), netip.AddrPort.Compare)
	t.mu.Unlock()
	index := make(map[*Peer]int)
	for _, addr := range addrs {
		for _, m := range t.membersAt(addr, func(*Member) bool { return true }) {
			sent, resent, ok := m.qp.Traffic()
			if !ok {
				continue
			}
			if _, seen := index[m.peer]; !seen {
				index[m.peer], all = len(all), append(all, Stats{View: m.peer.path.View(), MTU: m.MTU})
			}
			s := &all[index[m.peer]]
			s.Members, s.Sent, s.Resent, s.MTU, s.Info = s.Members+1, s.Sent+sent, s.Resent+resent, min(s.MTU, m.MTU), cmp.Or(s.Info, m.Info())
		}
	}
	return all
}
