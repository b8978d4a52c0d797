// Package cm is the RDMA connection manager: the protocol that sets up and ends connections, and
// looks up datagram services. A connection joins two queue pairs (QPs), which are RDMA's endpoints.
// The manager's own messages travel between the QP 1 of each device, and package [mad] defines
// them.
//
// A client sends a request (REQ), the server a reply (REP) or a rejection (REJ), and the client
// confirms with "ready to use" (RTU). An MRA asks the other side to wait longer. Either side ends a
// connection with a DREQ, which a DREP confirms. A lookup is a SIDR_REQ and its SIDR_REP. An
// [Exchange] is the state of one connection or lookup, and its owner is the caller that manages its
// queue pair. As in TCP, a finished exchange stays in timewait for a while.
//
// A [Machine] holds the protocol. It is handed messages and the time, and knows nothing of sockets
// or queue pairs. A [Driver] runs a machine on a goroutine.
package cm

import (
	"cmp"
	"container/heap"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/ports"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/packet/mad"
)

// These errors say why an exchange ended. The other possible reasons are a [*RejectError] and
// [net.ErrClosed].
var (
	ErrSilent       = errors.New("peer does not answer")
	ErrBusy         = errors.New("peer did not accept in time")
	ErrClosedByPeer = errors.New("connection closed by the peer")
	ErrStale        = fmt.Errorf("%w: its queue pair is in a new connection", ErrClosedByPeer)
	ErrExpired      = errors.New("request expired")
	ErrDecided      = errors.New("request was already accepted or rejected")
)

// A RejectError is a peer's refusal of a connection or a lookup.
type RejectError struct {
	Reason mad.Reason
	MTU    int // the path MTU that the peer would accept, or 0
	Data   []byte
}

// Error names the reason.
func (r *RejectError) Error() string {
	if DemandsEncryption(r.Data) {
		return "rejected: the peer encrypts, and this device does not"
	}
	return fmt.Sprint("rejected: ", r.Reason)
}

// Config connects a Machine to its device.
type Config struct {
	// Send transmits a message. It reports no failure, since the protocol repairs losses.
	Send func(link.Envelope, mad.Message)

	// MTU returns the largest RoCE MTU between two addresses.
	MTU func(local, peer netip.Addr) (int, error)

	// Refused is told of each request that no application got to see.
	Refused func(peer netip.AddrPort, request mad.Message, why string)

	// GUID identifies the device. If set, it is from [MarkedGUID]. ProbeCame then reports whether a
	// probe for a path MTU has lately come from the peer that an envelope leads to.
	GUID      mad.GUID
	ProbeCame func(back link.Envelope, mtu int) bool

	Rand       func() uint64
	MaxPending int  // undecided requests, over all listeners
	FailFast   bool // a request that is known not to have arrived is not sent again
}

// A Machine is one device's connection manager. It is not safe for concurrent
// use. Its methods act at the time last given to [Machine.Advance].
type Machine struct {
	cfg  Config
	guid mad.GUID // random, so that a restarted device is never taken for its predecessor
	now  time.Time

	exchanges map[mad.CommID]*Exchange
	requests  map[requestKey]*Exchange // those that a peer began
	claims    map[peerQP]*Exchange
	lines     map[remoteService]*line
	timers    timerHeap
	timewait  timewait
	ports     ports.Table

	listeners map[mad.ServiceID][]*Listener
	pending   int
	retired   bool
}

// A requestKey recognises a request that comes again.
type requestKey struct {
	from   sender
	device uint64 // the GUID, or the UDP port for a lookup, which has no GUID
	id     mad.CommID
	lookup bool
}

// A peerQP identifies a queue pair of a peer. It can be in only one connection at a time.
type peerQP struct {
	addr    netip.Addr
	session link.Session
	guid    mad.GUID
	qpn     packet.QPN
}

// NewMachine returns a machine with no listeners.
func NewMachine(cfg Config, now time.Time) *Machine {
	return &Machine{
		cfg: cfg, guid: cmp.Or(cfg.GUID, mad.GUID(cfg.Rand())), now: now,
		exchanges: map[mad.CommID]*Exchange{},
		requests:  map[requestKey]*Exchange{},
		claims:    map[peerQP]*Exchange{},
		lines:     map[remoteService]*line{},
		timewait:  timewait{byID: map[mad.CommID]*remnant{}, byRequest: map[requestKey]*remnant{}},
		listeners: map[mad.ServiceID][]*Listener{},
	}
}

// Advance sets the time and does what has fallen due.
func (m *Machine) Advance(now time.Time) {
	m.now = now
	m.timewait.expire(now)
	for len(m.timers) > 0 && !m.timers[0].due.After(now) {
		x := heap.Pop(&m.timers).(*Exchange)
		m.leaveLine(x)
		if now.Before(x.deadline) {
			m.transmit(x)
		} else {
			m.timeOut(x)
		}
	}
}

// Next returns when Advance has work to do, if ever.
func (m *Machine) Next() (due time.Time, ok bool) {
	due, ok = m.timewait.next()
	if len(m.timers) > 0 && (!ok || m.timers[0].due.Before(due)) {
		return m.timers[0].due, true
	}
	return due, ok
}

// Receive handles a message that arrived on path.
func (m *Machine) Receive(path link.Envelope, msg mad.Message) {
	// A standard peer's UDP source port says nothing about where that peer listens.
	back := link.Envelope{Src: path.Dst, Dst: netip.AddrPortFrom(path.Src.Addr(), packet.Port), TrafficClass: path.TrafficClass &^ link.ECNMask}

	// Through NAT, however, the source port is the only way back, and in an encrypted session it is
	// the peer's true port.
	if path.Translated || path.Session != nil {
		back.Dst, back.Translated, back.Session = path.Src, path.Translated, path.Session
		m.adoptPath(&path, msg)
	}
	switch msg := msg.(type) {
	case *mad.REQ:
		back.TrafficClass = cmp.Or(msg.TrafficClass&^link.ECNMask, back.TrafficClass)
		m.receiveREQ(withLID(back, msg.LocalLID, path.Src), msg)
	case *mad.SIDRREQ:
		m.receiveSIDRREQ(withLID(back, msg.LocalLID, path.Src), msg)
	case *mad.REJ:
		m.receiveREJ(back, msg)
	default:
		if x := m.exchanges[msg.Head().Remote]; x == nil {
			m.receiveStray(back, msg)
		} else if x.hears(back) {
			m.receiveFor(x, msg)
		}
	}
}

// adoptPath updates the path of one of our requests from the peer's answer, which shows whether NAT
// lies between the ends and which encrypted session they use.
func (m *Machine) adoptPath(arrived *link.Envelope, msg mad.Message) {
	x := m.exchanges[msg.Head().Remote]
	switch {
	case x == nil || x.state != requesting && x.state != lookingUp || x.Path.Session != nil:
	case arrived.Session != nil && x.Path.Hears(arrived):
		x.Path.Translated, x.Path.Session = arrived.Translated, arrived.Session
	case arrived.Session == nil && x.state == requesting && arrived.Src == x.Path.Dst:
		x.Path.Translated = true
	}
}

func (m *Machine) receiveFor(x *Exchange, msg mad.Message) {
	switch msg := msg.(type) {
	case *mad.MRA:
		m.receiveMRA(x, msg)
	case *mad.REP:
		m.receiveREP(x, msg)
	case *mad.RTU:
		if msg.Local == x.remoteID {
			m.Establish(x)
		}
	case *mad.DREQ:
		m.receiveDREQ(x, msg)
	case *mad.DREP:
		if x.state == disconnecting && msg.Local == x.remoteID {
			m.finish(x, nil, nil)
		}
	case *mad.SIDRREP:
		m.receiveSIDRREP(x, msg)
	}
}

// Retire closes every listener, and makes later listeners and requests fail.
func (m *Machine) Retire() {
	m.retired = true
	for service := range m.listeners {
		for len(m.listeners[service]) > 0 {
			m.Unlisten(m.listeners[service][0])
		}
	}
}

// Shutdown retires the machine, abandons every handshake and ends every
// connection, whose owners still have to call [Machine.Disconnect].
func (m *Machine) Shutdown() {
	m.Retire()
	for _, x := range m.exchanges {
		m.Abandon(x, net.ErrClosed)
		x.end(net.ErrClosed)
	}
}

// Idle reports whether no exchange is under way.
func (m *Machine) Idle() bool { return len(m.exchanges) == 0 }

// discard forgets the exchanges that outlasted a shutdown.
func (m *Machine) discard() {
	for _, x := range m.exchanges {
		x.unconfirmed = true
		m.finish(x, net.ErrClosed, nil)
	}
}

// A sender identifies the peer that a request came from.
type sender struct {
	addr    netip.AddrPort // with a port only behind NAT
	session link.Session
}

// senderOf returns the peer that back leads to.
func senderOf(back link.Envelope) sender {
	if back.Translated {
		return sender{back.Dst, back.Session}
	}
	return sender{netip.AddrPortFrom(back.Dst.Addr(), 0), back.Session}
}

// hears reports whether a message has come from x's peer, with the same NAT setting and the same
// encrypted session as x's path.
func (x *Exchange) hears(back link.Envelope) bool {
	return sameHost(x.Path.Dst, back.Dst) && back.Translated == x.Path.Translated && back.Session == x.Path.Session &&
		senderOf(back).addr.Port() == senderOf(x.Path).addr.Port()
}

func sameHost(a, b netip.AddrPort) bool { return a.Addr().WithZone("") == b.Addr().WithZone("") }

// lid returns the LID that stands for addr's UDP port. A LID is an InfiniBand link address, which
// RoCE does not need, so its field is free to carry the port.
func lid(addr netip.AddrPort) uint16 {
	if addr.Port() == packet.Port {
		return link.PermissiveLID
	}
	return addr.Port()
}

// withLID returns path, aimed at the UDP port that a peer's LID stands for.
func withLID(path link.Envelope, lid uint16, source netip.AddrPort) link.Envelope {
	if path.Translated || path.Session != nil {
		return path
	}
	path.Dst = netip.AddrPortFrom(path.Dst.Addr(), link.PortOfSender(lid, source.Port()))
	return path
}
