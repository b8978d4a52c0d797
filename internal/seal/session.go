package seal

import (
	"crypto/tls"
	"fmt"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goroce/roce/internal/link"
)

// Why a session has ended.
var (
	errForgotten = fmt.Errorf("%w: the peer has restarted", link.ErrSessionOver)
	errFarewell  = fmt.Errorf("%w: the peer has closed it", link.ErrSessionOver)
	errIdle      = fmt.Errorf("%w: it was not in use", link.ErrSessionOver)
	errWornOut   = fmt.Errorf("%w: its keys have reached their limit", link.ErrSessionOver)
)

// A line is what a dial asks for: a local address, a remote address, and the name that the peer must own.
// Dials with equal lines share a session.
type line struct {
	local, remote netip.AddrPort
	name          string     // empty if the peer has dialled
	epoch         link.Epoch // 0 for whichever is current, or if the peer has dialled
}

func (l line) inAnyEpoch() line {
	l.epoch = 0
	return l
}

// A Session is the result of one handshake, and a [link.Session]. It is safe for concurrent use.
//
// The rest of the device sees its packets as coming from the address at which the handshake was
// made, wherever they come from later.
type Session struct {
	endpoint *Endpoint

	// These are final once the endpoint lists the session.
	line
	id, peerID ID
	translated bool
	roundTrip  time.Duration // known only to the end that has dialled
	state      tls.ConnectionState
	anonymous  bool // the peer is a client, and the settings do not require its certificate
	holder     link.Holder
	doubt      error // why the peer cannot be taken for the owner of its address
	renewal

	out   outbound
	in    inbound
	watch watch

	active     atomic.Bool   // a packet has come or gone since the last sweep
	confirmed  chan struct{} // closed by the peer's first packet
	unlisted   chan struct{}
	unlistOnce sync.Once
	flushing   atomic.Bool // see queue.go
	flush      sync.Mutex
	ended      chan struct{}
	endOnce    sync.Once
	why        error // set before ended is closed
}

func (e *Endpoint) newSession(l line, id, peerID ID) *Session {
	s := &Session{endpoint: e, line: l, id: id, peerID: peerID, confirmed: make(chan struct{}), ended: make(chan struct{})}
	s.unlisted = make(chan struct{})
	s.out.to = l.remote
	return s
}

// Dialled implements [link.Session].
func (s *Session) Dialled() bool { return s.name != "" }

// Vouch implements [link.Session].
func (s *Session) Vouch() (link.Holder, error) { return s.holder, s.doubt }

// State returns the result of the handshake, which the caller must not change.
func (s *Session) State() *tls.ConnectionState { return &s.state }

// Route returns the envelope of the packets that are to be sent in s.
func (s *Session) Route() link.Envelope {
	return link.Envelope{Src: s.local, Dst: s.remote, Translated: s.translated, Session: s}
}

// Unlisted returns a channel that is closed once a dial would no longer find s. That happens when s ends,
// when the peer asks for another session, or when it refuses the handshake that was to replace s.
func (s *Session) Unlisted() <-chan struct{} { return s.unlisted }

// Err returns the reason why the session has ended, or nil while it can still send.
func (s *Session) Err() error {
	select {
	case <-s.ended:
		return s.why
	default:
		return nil
	}
}

// end stops the session from sending. Packets that are still on their way to us are accepted until a sweep
// forgets the session.
func (s *Session) end(why error) {
	isFirst := false
	s.endOnce.Do(func() {
		s.why, isFirst = why, true
		close(s.ended)
	})
	if isFirst {
		s.watch.stop()
		s.endpoint.retire(s)
	}
}

func (s *Session) noteActivity() {
	if !s.active.Load() { // loading first keeps senders and receivers from fighting over the cache line
		s.active.Store(true)
	}
}
