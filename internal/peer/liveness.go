package peer

import (
	"container/list"
	"errors"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/goroce/roce/internal/hello"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/internal/sched"
	"github.com/goroce/roce/packet/mad"
)

// This file decides whether a peer lives.
//
// A connection with a keepalive pings whenever it has had no proof for a while that the peer still has it, and
// a ping fails like any other request. A peer with extensions gives that proof for many connections at once,
// in its answer to a roll call, so they need not ping. Four things end connections before their own retries do:
//   - Another instance answers a question that left after they were made: the peer has restarted.
//   - An ICMP error quotes such a question, or a request that is outstanding: the peer is gone (icmp.go).
//   - Their encrypted session ends (session.go).
//   - One connection's retries run out, and roll calls have gone unanswered for as long as theirs would take.

const (
	// A keepalive's time-out is divided into intervals, which by default last a second. A ping takes a little
	// over half the time-out to fail, so it must begin within six intervals.
	intervals = 15

	// Behind NAT, packets must come within the 30 s for which Linux keeps its shortest mappings.
	longestIntervalBehindNAT = 4 * time.Second

	// A roll call names the connections that would otherwise ping within so many intervals.
	nameWithin = 3

	// A peer is silent once so many roll calls are unanswered.
	silentAfter = 2

	suspicionGap = 10 * time.Millisecond // between the questions of Suspect
	warningGap   = time.Second
)

var errRemapped = errors.New("the peer has ended the connection unheard, or a NAT mapping has changed")

// liveness is the part of a peer that this file keeps.
type liveness struct {
	roll   list.List // the members that roll calls ask about, in an order that a seeded run repeats
	caller sched.Timer
	callAt time.Duration // when that is due, or 0

	unanswered int           // roll calls since the latest answer
	aliveAt    time.Duration // when the peer last showed that it lives
	filtered   bool          // a ping has got through while roll calls did not, so their silence says nothing
	heldAt     time.Duration // from when the members on the roll hold back their pings for an interval
	warnAt     time.Duration // the earliest for the next warning

	soleGUID       mad.GUID // if set, no member's handshake has named another instance
	suspectedAt    time.Duration
	suspectedRoute link.Envelope
	suspects       map[serial]*Member // by the question that names only them
}

// keepalive is the part of a member that this file keeps.
type keepalive struct {
	timeout, interval time.Duration
	timer             sched.Timer
	pingAt            time.Duration
	pinging, putOff   bool
	onRoll            *list.Element
	suspectedIn       serial
}

// KeepAlive makes a connection fail within timeout of its peer's end. That takes one place in its send queue.
// It is called at most once, from any goroutine.
func (m *Member) KeepAlive(timeout time.Duration) {
	if m == nil {
		return
	}
	p := m.peer
	p.mu.Lock()
	defer p.mu.Unlock()
	if m.left {
		return
	}
	if m.timeout, m.interval = timeout, timeout/intervals; m.Route.Translated {
		m.interval = min(m.interval, longestIntervalBehindNAT)
	}
	if info := m.info.Load(); m.isNamed() && (info == nil || info.RollCall) {
		m.onRoll, p.aliveAt = p.roll.PushBack(m), p.now()
		p.planCall(m.interval)
	}
	m.noteProof()
}

func (m *Member) endKeepalive() {
	p := m.peer
	if m.timer != nil {
		m.timer.Stop()
	}
	if m.onRoll != nil {
		if p.roll.Remove(m.onRoll); p.roll.Len() == 0 {
			p.caller.Stop()
			p.callAt, p.unanswered = 0, 0
		}
	}
	delete(p.suspects, m.suspectedIn)
}

// noteProof starts the wait for the next ping, since the peer has shown that it has the connection.
func (m *Member) noteProof() {
	least, most := 3*m.interval, 5*m.interval
	switch {
	case m.onRoll != nil && m.Route.Translated: // where even one missed name suggests a new mapping
		least, most = 2*m.interval, 5*m.interval/2
	case m.onRoll != nil:
		least = 4 * m.interval
	}
	m.putOff = false
	m.pingBetween(least, most)
}

func (m *Member) pingBetween(least, most time.Duration) {
	now := m.peer.now()
	m.pingAt = now + m.peer.table.between(least, most)
	m.armTimer(now)
}

// armTimer leaves it to a later roll call if there will be one in time, so that most members never need a timer.
func (m *Member) armTimer(now time.Duration) {
	if wait := m.pingAt - now; m.onRoll == nil || wait <= m.interval && !m.pinging {
		m.peer.setTimer(&m.timer, max(wait, 1), m.ping)
	}
}

// ping runs on the member's timer.
func (m *Member) ping() {
	if !m.beginPing() || !m.qp.Ping() {
		return
	}
	p := m.peer
	p.mu.Lock()
	defer p.mu.Unlock()
	p.noteAlive()
	m.pinging, p.filtered = false, p.unanswered >= silentAfter
	if !m.left {
		m.noteProof()
	}
}

func (p *Peer) isSilent() bool { return p.unanswered >= silentAfter && !p.filtered }

// noteAlive takes a sign of life. After a silence, the members that are overdue wait for one more roll call.
func (p *Peer) noteAlive() {
	if p.aliveAt = p.now(); p.isSilent() {
		p.heldAt = p.aliveAt
	}
}

// beginPing reports whether to ping now. While the peer is silent, only one connection on the roll does so in
// each interval, so a pause at either end costs a few pings however many connections there are.
func (m *Member) beginPing() bool {
	p := m.peer
	p.mu.Lock()
	defer p.mu.Unlock()
	switch now, hold := p.now(), p.heldAt+m.interval-p.now(); {
	case m.left || m.pinging || now < m.pingAt:
	case m.onRoll != nil && hold > 0:
		m.pingBetween(hold, hold+m.interval/4)
	case now-m.pingAt > m.interval/4 && !m.putOff:
		// A timer is this late only when the process has been stopped. All are then due together.
		m.putOff = true
		m.pingBetween(1, m.interval)
	default:
		if m.pinging = true; m.onRoll != nil && p.isSilent() {
			p.heldAt = now
		}
		return true
	}
	return false
}

// planCall sees to it that a roll call follows within an interval.
func (p *Peer) planCall(interval time.Duration) {
	if now := p.now(); p.callAt == 0 || p.callAt > now+interval {
		wait := p.table.between(interval*3/4, interval)
		p.callAt = now + wait
		p.setTimer(&p.caller, wait, p.callRoll)
	}
}

// callRoll sends a question along each route that members use, since the peer repeats a name only if it has come
// along that connection's own.
func (p *Peer) callRoll() {
	p.mu.Lock()
	defer p.unlock()
	var routes []link.Envelope
	names, mtu, now := make(map[link.Envelope][]hello.Name), path.MaxMTU, p.now()
	p.callAt = 0
	for e := p.roll.Front(); e != nil; e = e.Next() {
		m := e.Value.(*Member)
		due, seen := names[m.Route]
		if !seen {
			routes = append(routes, m.Route)
		}
		if m.pingAt-now < nameWithin*m.interval {
			due = append(due, m.Name)
		}
		names[m.Route], mtu = due, min(mtu, m.MTU)
		m.armTimer(now)
		p.planCall(m.interval)
	}
	p.unanswered++
	for _, route := range routes {
		n := p.ask()
		if len(names[route]) == 0 {
			p.put(n, route, hello.MinLen)
		}
		for some := range slices.Chunk(names[route], hello.MostNames(mtu)) {
			p.put(n, route, hello.LenFor(len(some)), some...)
		}
	}
}

// Suspect asks whether the peer has restarted, because a request goes unanswered. Connections share these
// questions. Behind NAT each asks for itself, since its name is repeated only if its mapping is the same.
func (m *Member) Suspect() {
	if m == nil || m.left || !m.isNamed() {
		return
	}
	p := m.peer
	p.mu.Lock()
	defer p.unlock()
	switch now := p.now(); {
	case m.Route.Translated:
		if p.suspects[m.suspectedIn] == nil { // otherwise the answer may just be slow
			m.suspectedIn = p.ask()
			p.suspects[m.suspectedIn] = m
		}
		p.put(m.suspectedIn, m.Route, hello.MinLen, m.Name)
	case now-p.suspectedAt >= suspicionGap || m.Route != p.suspectedRoute:
		p.suspectedAt, p.suspectedRoute = now, m.Route
		p.put(p.ask(), m.Route, hello.MinLen)
	}
}

// checkMembers takes an answer, and the names that it repeats.
func (p *Peer) checkMembers(arrived *link.Envelope, a *answer, roll []hello.Name) {
	p.noteAlive()
	p.unanswered, p.filtered = 0, false
	guid := a.guid()
	if p.soleGUID != guid {
		p.soleGUID = guid
		for _, m := range p.members {
			if m.isNamed() && m.GUID != guid {
				if p.soleGUID = 0; m.since <= a.to && m.Route.Hears(arrived) {
					m.abort(link.ErrPeerRestarted)
				}
			}
		}
	}
	if m := p.suspects[a.to]; m != nil && m.Route.Hears(arrived) {
		if delete(p.suspects, a.to); a.RollCall && len(roll) == 0 {
			m.abort(errRemapped)
		}
	}
	for _, name := range roll {
		if m := p.members[name]; m != nil && m.onRoll != nil && m.GUID == guid && m.Route.Hears(arrived) {
			m.noteProof()
		}
	}
}

// noteSilence takes the news that the retries of a former member have run out.
func (p *Peer) noteSilence(failed *Member, why error) {
	p.mu.Lock()
	now := p.now()
	p.forgetMTU() // a hop may have begun to drop long packets
	for e := p.roll.Front(); e != nil && p.isSilent(); e = e.Next() {
		if m := e.Value.(*Member); m.RetryTime != 0 && now-p.aliveAt >= max(m.RetryTime, m.timeout/2) {
			m.abort(why)
		}
	}
	warns := failed.IsConnection && now >= p.warnAt
	if warns {
		p.warnAt = now + warningGap
	}
	if p.mu.Unlock(); warns {
		p.table.cfg.Log.Warn("connection lost to silence: the peer is down, or the path MTU has fallen",
			zap.Stringer("peer", p.key.Addr), zap.Int("mtu", failed.MTU), zap.Error(why))
	}
}
