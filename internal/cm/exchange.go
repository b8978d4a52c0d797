package cm

import (
	"net/netip"
	"slices"
	"time"

	"github.com/goroce/roce/internal/chans"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/ports"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/packet/mad"
)

type state uint8

const (
	requesting    state = iota // we sent a REQ
	lookingUp                  // we sent a SIDR_REQ
	answered                   // a REP came; the owner is readying its QP
	pending                    // a REQ or SIDR_REQ came; the application is deciding
	replied                    // we sent a REP
	established                // both QPs are connected
	draining                   // a DREQ came; the owner is stopping its QP
	disconnecting              // we sent a DREQ
	finished                   // in timewait, or forgotten
)

// An Exchange is a connection or a lookup, from its first message to its last.
type Exchange struct {
	// Path is the path on which we send. If the request is ours, it may be read only once Ready or
	// Ended is closed, since the answer may change it.
	Path    link.Envelope
	Request mad.Message  // a *mad.REQ or *mad.SIDRREQ, ours or the peer's
	IP      mad.IPHeader // of Request

	m                  *Manager
	ready, ended, gone chan struct{}
	reply              mad.Message   // may be read once ready is closed
	roundTrip          time.Duration // likewise
	err                error         // may be read once ended is closed
	unconfirmed        bool          // may be read once gone is closed

	// The manager's lock guards the rest.
	state        state
	id, remoteID mad.CommID
	transaction  uint64
	qpn          packet.QPN
	peerQP       peerQP
	resender

	// These are for an exchange that we began.
	service remoteService
	pair    ports.Pair // zero unless the manager has chosen our port

	// These are for one that the peer began.
	key      requestKey
	listener *Listener   // nil if the request was refused before it reached one
	spare    int         // how many more REPs an unvalidated address may get before it confirms one
	verdict  mad.Message // in timewait, the answer to a repeat of the request, or nil for none
}

// A peerQP identifies a queue pair of a peer. It can be in only one connection at a time.
type peerQP struct {
	addr    netip.Addr
	session link.Session
	guid    mad.GUID
	qpn     packet.QPN
}

// admit gives x its ID and its place in the manager's tables, and returns it.
func (x *Exchange) admit() *Exchange {
	m := x.m
	x.ready, x.ended, x.gone = make(chan struct{}), make(chan struct{}), make(chan struct{})
	// Random IDs keep an attacker who cannot see the traffic from forging a message that ends the
	// exchange.
	for x.id == 0 || m.exchanges[x.id] != nil {
		x.id = mad.CommID(m.cfg.Rand())
	}
	if m.exchanges[x.id] = x; x.state == pending {
		m.requests[x.key] = x
	}
	return x
}

// Ready is closed when the peer has answered our request or confirmed our reply.
func (x *Exchange) Ready() <-chan struct{} { return x.ready }

// Ended is closed when the exchange has failed or either side has ended it.
func (x *Exchange) Ended() <-chan struct{} { return x.ended }

// Gone is closed when nothing remains to be sent or waited for.
func (x *Exchange) Gone() <-chan struct{} { return x.gone }

// IsReady reports whether Ready is closed.
func (x *Exchange) IsReady() bool { return chans.IsReady(x.ready) }

// Reply returns the peer's *mad.REP or *mad.SIDRREP, once Ready is closed.
func (x *Exchange) Reply() mad.Message { return x.reply }

// RoundTrip returns how long the first answer to our request or reply took, once Ready is closed.
// Loss and a slow peer make it longer than the path's.
func (x *Exchange) RoundTrip() time.Duration { return x.roundTrip }

// Err returns why Ended was closed, or nil until then.
func (x *Exchange) Err() error {
	if !chans.IsReady(x.ended) {
		return nil
	}
	return x.err
}

// Confirmed reports, once Gone is closed, whether the peer knows of the end.
func (x *Exchange) Confirmed() bool { return !x.unconfirmed }

func (x *Exchange) isAsking() bool { return x.state == requesting || x.state == lookingUp }

func (x *Exchange) header() mad.Header {
	return mad.Header{Transaction: x.transaction, Local: x.id, Remote: x.remoteID}
}

func (x *Exchange) send(msg mad.Message) { x.m.cfg.Send(x.Path, msg) }

// receive handles a message from x's peer.
func (x *Exchange) receive(msg mad.Message) {
	switch msg := msg.(type) {
	case *mad.MRA:
		x.receiveMRA(msg)
	case *mad.REP:
		x.receiveREP(msg)
	case *mad.REJ:
		x.receiveREJ(msg)
	case *mad.RTU:
		if msg.Local == x.remoteID {
			x.establish()
		}
	case *mad.DREQ:
		x.receiveDREQ(msg)
	case *mad.DREP:
		if x.state == disconnecting && msg.Local == x.remoteID {
			x.finish(nil, nil)
		}
	case *mad.SIDRREP:
		x.receiveSIDRREP(msg)
	}
}

// enter moves x to the state s, and stops its timer and its resending.
func (x *Exchange) enter(s state) {
	x.leaveCalls()
	if x.state == pending && x.listener != nil {
		x.listener.remove(x)
	}
	x.stopTimer()
	x.state, x.outgoing, x.obstacle = s, nil, nil
}

// end records the first reason for x to end, and frees the peer's queue pair for another connection.
func (x *Exchange) end(err error) {
	if !chans.IsReady(x.ended) {
		x.err = err
		close(x.ended)
	}
	if x.m.claims[x.peerQP] == x {
		delete(x.m.claims, x.peerQP)
	}
}

// finish ends x and moves it to timewait.
func (x *Exchange) finish(err error, verdict mad.Message) {
	m := x.m
	x.enter(finished)
	m.ports.Release(x.pair)
	if x.listener != nil {
		x.listener.count(x, -1)
	}
	if len(m.timewait) == maxTimewait {
		m.forgetOldest()
	}
	x.verdict, x.deadline = verdict, time.Now().Add(timewaitPeriod)
	if m.timewait = append(m.timewait, x); len(m.timewait) == 1 {
		x.setTimer(timewaitPeriod)
	}
	x.end(err)
	close(x.gone)
}

// forgetOldest takes an exchange out of timewait. Only the oldest has its timer set, since every timer
// that fires takes a goroutine, and the runtime never frees those of a burst.
func (m *Manager) forgetOldest() {
	x := m.timewait[0]
	x.stopTimer()
	delete(m.exchanges, x.id)
	delete(m.requests, x.key)
	if m.timewait = without(m.timewait, x); len(m.timewait) > 0 {
		m.timewait[0].setTimer(time.Until(m.timewait[0].deadline))
	}
}

// without removes v from a queue, at a cost that grows only with the distance from its front.
func without[T comparable](queue []T, v T) []T {
	i := slices.Index(queue, v)
	if i < 0 {
		return queue
	}
	copy(queue[1:], queue[:i])
	clear(queue[:1])
	return queue[1:]
}

// claimPeerQP records that x uses the peer's queue pair. If an older exchange has that queue pair,
// the peer has forgotten the older exchange, which therefore ends. The claim then fails, unless the
// older exchange was a request that was still undecided.
func (x *Exchange) claimPeerQP(offer *mad.Offer) bool {
	qp := peerQP{x.Path.Dst.Addr(), x.Path.Session, offer.GUID, offer.QPN}
	if old := x.m.claims[qp]; old != nil {
		connected := old.state != pending
		old.abandon(errStale)
		old.disconnect(errStale)
		if connected {
			return false
		}
	}
	x.peerQP, x.m.claims[qp] = qp, x
	return true
}
