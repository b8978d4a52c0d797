package cm

import (
	"container/heap"
	"slices"
	"time"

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
	finished
)

// An Exchange is a connection or a lookup, from its first message to its last. Its methods and
// exported fields may be used from any goroutine.
type Exchange struct {
	// Path is the path on which we send. If the request is ours, it may change until the answer has
	// come.
	Path    link.Envelope
	Request mad.Message  // a *mad.REQ or *mad.SIDRREQ, ours or the peer's
	IP      mad.IPHeader // of Request

	ready, ended, gone chan struct{}
	reply              mad.Message // may be read once ready is closed
	err                error       // may be read once ended is closed
	unconfirmed        bool        // may be read once gone is closed

	roundTrip time.Duration // may be read once ready is closed

	// The rest belongs to the machine.
	sentAt       time.Time // of the first copy of the message that waits for an answer
	state        state
	id, remoteID mad.CommID
	transaction  uint64
	qpn          packet.QPN
	peerQP       peerQP
	pair         ports.Pair    // zero unless the machine has chosen our port
	key          requestKey    // zero if we began the exchange
	service      mad.ServiceID // likewise
	listener     *Listener     // while pending
	placeIn      *line         // while its request holds a place in a line
	acknowledged bool          // an MRA came
	obstacle     error         // why a request has not arrived, if that is known
	charged      *Listener     // the listener whose PerPeer limit it counts against
	spare        int           // how many more REPs a client behind NAT may get before it confirms one
	timer
}

// Ready is closed when the peer has answered our request or confirmed our reply.
func (x *Exchange) Ready() <-chan struct{} { return x.ready }

// RoundTrip returns how long the first answer to our request or reply took, once Ready is closed.
// Loss and a slow peer make it longer than the path's.
func (x *Exchange) RoundTrip() time.Duration { return x.roundTrip }

// Ended is closed when the exchange has failed or either side has ended it.
func (x *Exchange) Ended() <-chan struct{} { return x.ended }

// Gone is closed when nothing remains to be sent or waited for.
func (x *Exchange) Gone() <-chan struct{} { return x.gone }

// IsReady reports whether Ready is closed.
func (x *Exchange) IsReady() bool { return isClosed(x.ready) }

// Reply returns the peer's *mad.REP or *mad.SIDRREP, once Ready is closed.
func (x *Exchange) Reply() mad.Message { return x.reply }

// Err returns why Ended was closed, or nil until then.
func (x *Exchange) Err() error {
	if !isClosed(x.ended) {
		return nil
	}
	return x.err
}

// Confirmed reports, once Gone is closed, whether the peer knows of the end.
func (x *Exchange) Confirmed() bool { return !x.unconfirmed }

func isClosed(c chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

// end records the first reason for x to end.
func (x *Exchange) end(err error) {
	if !isClosed(x.ended) {
		x.err = err
		close(x.ended)
	}
}

func (x *Exchange) header() mad.Header {
	return mad.Header{Transaction: x.transaction, Local: x.id, Remote: x.remoteID}
}

// answering returns the header of an answer to msg.
func answering(msg mad.Message) mad.Header {
	h := msg.Head()
	return mad.Header{Transaction: h.Transaction, Local: h.Remote, Remote: h.Local}
}

func (m *Machine) newExchange(s state, path link.Envelope, request mad.Message, ip mad.IPHeader) *Exchange {
	x := &Exchange{
		Path: path, Request: request, IP: ip, state: s, timer: timer{index: -1},
		ready: make(chan struct{}), ended: make(chan struct{}), gone: make(chan struct{}),
	}
	// Random IDs keep an attacker who cannot see the traffic from forging a message that ends the
	// exchange.
	for x.id == 0 || m.exchanges[x.id] != nil || m.timewait.byID[x.id] != nil {
		x.id = mad.CommID(m.cfg.Rand())
	}
	m.exchanges[x.id] = x
	return x
}

// enter moves x to the state s, and stops its timer and its resending.
func (m *Machine) enter(x *Exchange, s state) {
	m.leaveLine(x)
	if l := x.listener; l != nil {
		l.queue = slices.DeleteFunc(l.queue, func(queued *Exchange) bool { return queued == x })
		l.pending--
		m.pending--
		x.listener = nil
	}
	if x.index >= 0 {
		heap.Remove(&m.timers, x.index)
	}
	x.state, x.outgoing, x.obstacle = s, nil, nil
}

// finish ends x and moves it to timewait. While it is there, a repeat of the peer's request is
// answered with verdict, or ignored if verdict is nil.
func (m *Machine) finish(x *Exchange, err error, verdict mad.Message) {
	m.enter(x, finished)
	m.releasePeerQP(x)
	m.ports.Release(x.pair)
	x.uncharge()
	delete(m.exchanges, x.id)
	delete(m.requests, x.key)
	m.timewait.add(&remnant{id: x.id, key: x.key, peer: x.Path.Dst, verdict: verdict, until: m.now.Add(timewaitPeriod)})
	x.end(err)
	close(x.gone)
}

// claimPeerQP records that x uses the peer's queue pair. If an older exchange has that queue pair,
// the peer has forgotten the older exchange, which therefore ends. The claim then fails, unless the
// older exchange was a request that was still undecided.
func (m *Machine) claimPeerQP(x *Exchange, offer *mad.Offer) bool {
	qp := peerQP{x.Path.Dst.Addr(), x.Path.Session, offer.GUID, offer.QPN}
	if old := m.claims[qp]; old != nil {
		connected := old.state != pending
		m.Abandon(old, ErrStale)
		m.Disconnect(old, ErrStale)
		if connected {
			return false
		}
	}
	x.peerQP, m.claims[qp] = qp, x
	return true
}

func (m *Machine) releasePeerQP(x *Exchange) {
	if m.claims[x.peerQP] == x {
		delete(m.claims, x.peerQP)
	}
}

// validQPN reports whether a connection or service may have the number n.
func validQPN(n packet.QPN) bool { return n > packet.ManagementQPN && n != packet.MulticastQPN }
