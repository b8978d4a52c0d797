// Package seal authenticates a device's peers and encrypts its packets.
//
// A handshake is TLS 1.3, carried much as QUIC carries it (handshake.go, with dial.go for the client and
// accept.go for the server). Its result is a [Session], whose packets are protected as RFC 9001 says
// (keys.go, send.go and receive.go). A session neither orders nor retransmits packets. That is left to the
// queue pairs, which are the ends of RDMA connections. Many queue pairs can share one session.
// docs/extensions.md has the wire format, and docs/security.md the threat model.
//
// The package uses these terms:
//   - To seal a packet is to encrypt it, and to open a packet is to verify and decrypt it.
//   - A standard RoCE packet starts with a header, the BTH, and ends with a checksum, the ICRC. Sealing drops
//     the ICRC, because the authentication tag does its job.
//   - As in QUIC, the packets of a handshake have a long header, and those of a session have a short one.
//   - A knock is a client's first packet, which the server answers with a retry (accept.go).
//   - A notice is an unencrypted packet which tells the sender of a standard packet that it must encrypt.
//   - A queue pair is connected by hand if its program supplied the peer's address and number, instead of
//     dialling. Its packets name no session, so the endpoint finds or makes one for them (queue.go).
//   - A holder identifies a peer by a digest of the public key in its certificate.
package seal

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"iter"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet"
)

const (
	// A session that no queue pair uses, and that carries no packets, ends within twice idleTime.
	idleTime = time.Minute

	// When there are maxSessions sessions, those that no queue pair uses are ended, at most once in purgeGap.
	// If the limit is still reached, new sessions are refused.
	maxSessions = 16384
	purgeGap    = time.Second
)

// A Config connects an Endpoint to its device. Its functions are called from any goroutine.
type Config struct {
	TLS      *tls.Config
	Port     uint16 // at which the device listens
	FailFast bool   // a handshake ends when the network reports that it cannot arrive

	// Send is [link.Socket.Send], on the socket for the batch's source.
	Send func(*link.Batch) error

	// Drop counts a datagram that has been dropped.
	Drop func(packet.Drop)

	// Routes yields the routes on which the device's queue pairs send or receive, which show the sessions that
	// are in use.
	Routes iter.Seq[link.Envelope]

	// Unanswered is called for each knock that has had no answer. It may find out why, and call
	// [Endpoint.Explain].
	Unanswered func(route link.Envelope, id ID)

	// Failed is called when a handshake fails in a way that no retry would mend, if packets without a session
	// were waiting for it.
	Failed func(peer netip.AddrPort, epoch link.Epoch, why error)

	// Ended is called when a session ends, unless it was idle or the endpoint is closing. It must not block.
	Ended func(*Session)

	// Introduce is called with the holder that answers at an address in an epoch from now on, before packets
	// without a session go there. It fails that epoch's queue pairs that have known another holder for at
	// least some time, and reports whether there were any.
	Introduce func(peer netip.AddrPort, epoch link.Epoch, holder link.Holder, knownFor time.Duration) bool
}

// An Endpoint has the sessions of one device. It is safe for concurrent use.
type Endpoint struct {
	cfg      Config
	trust    trust
	keyLimit uint64
	secret   [32]byte // the MAC key for the session IDs that this end gives out as a server
	opened   time.Time

	ctx     context.Context // of the handshakes
	cancel  context.CancelFunc
	running sync.WaitGroup

	mu         sync.RWMutex // guards what follows
	sessions   map[ID]*Session
	byState    map[*tls.ConnectionState]*Session
	lines      map[line]*Session // those that this end has dialled, once they are confirmed
	latest     map[line]*Session // the newest of those, whatever its epoch
	handshakes map[ID]*handshake
	dialling   map[line]*handshake
	failures   map[line]error       // handshakes that failed within the last failurePause
	accepting  int                  // how many handshakes peers have begun
	accepts    map[netip.Prefix]int // the same for each host
	waiting    int                  // bytes of packets that wait for handshakes
	sweeper    *time.Timer          // nil while there are no sessions
	purgedAt   time.Time
	ends       uint64 // counts the calls of End
}

// Available returns an error if the program may not use AES-GCM as QUIC does, as in Go's strictest FIPS mode.
func Available() error {
	_, err := newGCM(make([]byte, KeyLen))
	return err
}

// New returns an endpoint without sessions, provided that encryption is [Available].
func New(cfg Config) *Endpoint {
	e := &Endpoint{
		cfg: cfg, trust: newTrust(cfg.TLS), keyLimit: keyLimit, opened: time.Now(),
		sessions: make(map[ID]*Session), byState: make(map[*tls.ConnectionState]*Session), lines: make(map[line]*Session),
		handshakes: make(map[ID]*handshake), dialling: make(map[line]*handshake), failures: make(map[line]error),
		accepts: make(map[netip.Prefix]int), latest: make(map[line]*Session),
	}
	_, _ = rand.Read(e.secret[:]) // never fails
	e.ctx, e.cancel = context.WithCancel(context.Background())
	return e
}

// Close ends the handshakes and the sessions, and tells the peers.
func (e *Endpoint) Close() {
	e.mu.Lock()
	e.cancel()
	if e.sweeper != nil {
		e.sweeper.Stop()
	}
	e.mu.Unlock()
	e.running.Wait()
	for _, s := range e.all() {
		s.close()
	}
}

func (s *Session) close() {
	s.signal(farewell, 0, netip.AddrPort{})
	s.end(errIdle)
}

// Find returns the session whose [Session.State] is state, or nil if that session has ended and been
// forgotten.
func (e *Endpoint) Find(state *tls.ConnectionState) *Session {
	e.mu.RLock()
	defer e.mu.RUnlock()
	return e.byState[state]
}

func (e *Endpoint) session(id ID) *Session {
	e.mu.RLock()
	defer e.mu.RUnlock()
	return e.sessions[id]
}

func (e *Endpoint) all() []*Session {
	e.mu.RLock()
	defer e.mu.RUnlock()
	return slices.Collect(maps.Values(e.sessions))
}

func (e *Endpoint) drop(reason packet.DropReason, peer netip.AddrPort, detail string) {
	e.cfg.Drop(packet.Drop{Reason: reason, Peer: peer, Actual: detail})
}

var (
	errTooManySessions = errors.New("the device has too many encrypted sessions")
	errOvertaken       = errors.New("sessions were ended since the peer was verified")
)

// list registers the session of h, so that incoming packets with its ID are opened from now on.
func (e *Endpoint) list(h *handshake) error {
	s := h.Session
	if e.needsPurge() {
		for _, other := range e.unheld(false) {
			other.close()
			e.forget(other)
		}
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if len(e.sessions) >= maxSessions {
		return errTooManySessions
	}
	if h.ends != e.ends {
		h.ends = e.ends
		return errOvertaken
	}
	s.noteActivity()
	e.sessions[s.id], e.byState[s.State()] = s, s
	if e.sweeper == nil && e.ctx.Err() == nil {
		e.sweeper = time.AfterFunc(idleTime, e.sweep)
	}
	return nil
}

func (e *Endpoint) needsPurge() bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	if len(e.sessions) < maxSessions || time.Since(e.purgedAt) < purgeGap {
		return false
	}
	e.purgedAt = time.Now()
	return true
}

// retire keeps new dials and outgoing packets from choosing a session that has ended, and tells the device.
func (e *Endpoint) retire(s *Session) {
	e.unlist(s)
	if e.ctx.Err() == nil && !errors.Is(s.why, errIdle) { // an idle session has no queue pairs to tell
		e.cfg.Ended(s)
	}
}

func (e *Endpoint) unlist(s *Session) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.lines[s.line] == s {
		delete(e.lines, s.line)
	}
	if l := s.inAnyEpoch(); e.latest[l] == s {
		delete(e.latest, l)
	}
	s.unlistOnce.Do(func() { close(s.unlisted) })
}

func (e *Endpoint) forget(s *Session) {
	e.mu.Lock()
	defer e.mu.Unlock()
	delete(e.sessions, s.id)
	delete(e.byState, s.State())
}

// unheld returns the sessions that have ended, or that no queue pair depends on. A queue pair that is
// connected by hand can start a new session, so it counts as depending on one only if spareByHand is set.
func (e *Endpoint) unheld(spareByHand bool) []*Session {
	held, byHand := make(map[link.Session]bool), make(map[line]bool)
	for route := range e.cfg.Routes {
		if route.Session != nil {
			held[route.Session] = true
		} else {
			byHand[line{remote: route.Dst, epoch: route.Epoch}] = spareByHand && route.Epoch != 0
		}
	}
	return slices.DeleteFunc(e.all(), func(s *Session) bool {
		return s.Err() == nil && (held[s] || byHand[line{remote: s.remote, epoch: s.epoch}] && s.doubt == nil)
	})
}

// sweep ends the sessions that have been idle since the last sweep, and forgets those that had ended.
func (e *Endpoint) sweep() {
	for _, s := range e.unheld(true) {
		switch {
		case s.active.Swap(false):
		case s.Err() == nil:
			s.close()
		default:
			e.forget(s)
		}
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if len(e.sessions) == 0 || e.ctx.Err() != nil {
		e.sweeper = nil
	} else {
		e.sweeper.Reset(idleTime)
	}
}
