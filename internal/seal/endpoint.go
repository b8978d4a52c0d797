// Package seal authenticates a device's peers and encrypts its packets.
//
// A handshake is TLS 1.3, carried much as QUIC carries it (handshake.go, with dial.go for the client and
// accept.go for the server). Its result is a [Session], whose packets are protected as RFC 9001 says
// (keys.go, send.go and receive.go). A session neither orders nor retransmits packets. That is left to the
// queue pairs, which are the ends of RDMA connections. Many queue pairs can share one session.
// docs/internals/extensions.md has the wire format, and docs/security.md the threat model.
//
// The package uses these terms:
//   - To seal a packet is to encrypt it, and to open a packet is to verify and decrypt it.
//   - A standard RoCE packet starts with a header, the BTH, and ends with a checksum, the ICRC. Sealing drops
//     the ICRC, because the authentication tag does its job.
//   - As in QUIC, the packets of a handshake have a long header, and those of a session have a short one.
//   - A client's first packet is a retry request, which the server answers with a retry (accept.go).
//   - A notice is an unencrypted packet which tells the sender of a standard packet that it must encrypt.
//   - A queue pair is connected by hand if its program supplied the peer's address and number, instead of
//     dialling. Its packets name no session, so they go through a [Tunnel], which finds or makes one.
package seal

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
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

	// Unanswered is called for each retry request that has had no answer. It may find out why, and call
	// [Endpoint.Explain].
	Unanswered func(route link.Envelope, id ID)

	Device Device
}

// A Device is told of what concerns its queue pairs. It is a *peer.Table.
type Device interface {
	// SessionEnded does not wait.
	SessionEnded(*Session)

	// TunnelRefused says that packets have waited for a handshake which failed in a way that no retry would mend.
	TunnelRefused(t *Tunnel, why error)

	// Displace is called with the holder that a tunnel leads to from now on, before its packets go there. It
	// fails the tunnel's queue pairs that have known another holder for at least some time, and reports whether
	// there were any.
	Displace(t *Tunnel, holder Holder, knownFor time.Duration) bool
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

	waiting atomic.Int64 // bytes of packets that wait for handshakes

	mu         sync.RWMutex // guards what follows
	sessions   map[ID]*Session
	tunnels    map[target]*Tunnel // those that take new connections
	handshakes map[ID]*handshake
	accepting  int                  // how many handshakes peers have begun
	accepts    map[netip.Prefix]int // the same for each host
	sweeper    *time.Timer
	purgedAt   time.Time
	ends       uint64 // counts the calls of End
}

// Available returns an error if the program may not use AES-GCM as QUIC does, as in Go's strictest FIPS mode.
func Available() error {
	_, err := newGCM(make([]byte, KeyLen))
	return err
}

// New returns an endpoint without sessions, provided that encryption is [Available]. The caller closes it.
func New(cfg Config) *Endpoint {
	e := &Endpoint{
		cfg: cfg, trust: trust{adapt(cfg.TLS)}, keyLimit: keyLimit, opened: time.Now(),
		sessions: make(map[ID]*Session), tunnels: make(map[target]*Tunnel),
		handshakes: make(map[ID]*handshake), accepts: make(map[netip.Prefix]int),
	}
	_, _ = rand.Read(e.secret[:]) // never fails
	e.ctx, e.cancel = context.WithCancel(context.Background())
	return e
}

// Close ends the handshakes and the sessions, and tells the peers.
func (e *Endpoint) Close() {
	e.mu.Lock()
	if e.cancel(); e.sweeper != nil {
		e.sweeper.Stop()
	}
	e.mu.Unlock()
	e.running.Wait()
	for _, s := range e.Sessions() {
		s.close(errIdle)
	}
}

func (e *Endpoint) session(id ID) *Session {
	e.mu.RLock()
	defer e.mu.RUnlock()
	return e.sessions[id]
}

// Sessions returns those whose packets are opened, some of which may have ended.
func (e *Endpoint) Sessions() []*Session {
	e.mu.RLock()
	defer e.mu.RUnlock()
	return slices.Collect(maps.Values(e.sessions))
}

// Quoted returns the session whose packet an ICMP error quotes, or nil.
func (e *Endpoint) Quoted(report link.ICMPError) *Session {
	for _, s := range e.Sessions() {
		if q := report.Quote; len(q) >= shortHeaderLen && q[0]&longForm == 0 && s.peerID == idAt(q[1:]) && s.Err() == nil && link.SameHost(s.remote, report.Dst) {
			return s
		}
	}
	return nil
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
	e.purgeIfFull()
	e.mu.Lock()
	defer e.mu.Unlock()
	switch {
	case len(e.sessions) >= maxSessions:
		return errTooManySessions
	case h.ends != e.ends:
		h.ends = e.ends
		return errOvertaken
	}
	h.active.Store(true)
	e.sessions[h.id] = h.Session
	e.planSweep()
	return nil
}

func (e *Endpoint) purgeIfFull() {
	e.mu.Lock()
	isDue := len(e.sessions) >= maxSessions && time.Since(e.purgedAt) >= purgeGap
	if isDue {
		e.purgedAt = time.Now()
	}
	if e.mu.Unlock(); !isDue {
		return
	}
	for _, s := range e.Sessions() {
		if !s.isNeeded(false) {
			s.discard(errIdle)
		}
	}
}

// planSweep sees to it that sweep will run. The caller holds e.mu.
func (e *Endpoint) planSweep() {
	if e.sweeper == nil && e.ctx.Err() == nil {
		e.sweeper = time.AfterFunc(idleTime, e.sweep)
	}
}

// sweep ends the sessions that have been idle since the last sweep, and forgets those that had ended.
func (e *Endpoint) sweep() {
	for _, s := range e.Sessions() {
		switch {
		case s.isNeeded(true) || s.active.Swap(false):
		case s.Err() == nil:
			s.close(errIdle)
		default:
			s.discard(errIdle)
		}
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	maps.DeleteFunc(e.tunnels, func(_ target, t *Tunnel) bool { return t.isEmpty() })
	if e.sweeper = nil; len(e.sessions)+len(e.handshakes) > 0 {
		e.planSweep()
	}
}
