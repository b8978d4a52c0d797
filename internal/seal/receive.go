package seal

import (
	"encoding/binary"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet"
)

const (
	// forgeryLimit is how many packets may fail to open, by section 6.6 of RFC 9001.
	forgeryLimit = 1 << 52

	// oldKeysTime is how long late packets can still be opened after the keys have changed.
	oldKeysTime = 3 * time.Second
)

// inbound is the receiving half of a session. Several readers may open its packets at once.
type inbound struct {
	ring      atomic.Pointer[keyring]
	expected  atomic.Uint64 // a copy of window.next, to read without the lock
	forgeries atomic.Uint64

	mu        sync.Mutex // guards what follows, and changes of ring
	window    *window
	candidate candidate
}

// A keyring has the keys that a packet may come under. It never changes.
type keyring struct {
	previous, current, next *keys
	first                   uint64 // the number of the packet that brought the current keys into use
}

func (in *inbound) start(k *keys) {
	in.window = new(window)
	in.ring.Store(&keyring{previous: k, current: k, next: k.next()})
}

// choose returns the keys for a packet, by section 6.5 of RFC 9001. It always returns some keys, so that a
// packet with a forged header takes as long to fail as any other.
func (r *keyring) choose(flags byte, number uint64) *keys {
	switch {
	case flags&keyPhase == byte(r.current.generation&1)*keyPhase:
		return r.current
	case number < r.first:
		return r.previous
	}
	return r.next
}

// A Receiver takes the output of an [Opener].
type Receiver interface {
	// Opened takes ownership of a batch of authentic packets. Each ends in four zero bytes in place of an
	// ICRC.
	Opened(*link.Batch)

	// Unsealed is called with a datagram that is no part of any session or handshake. The datagram is valid
	// only during the call.
	Unsealed(arrived link.Envelope, datagram []byte)
}

// An Opener opens the datagrams of one socket. One goroutine at a time may use it.
type Opener struct {
	endpoint *Endpoint
	to       Receiver
	scratch  scratch

	session *Session    // of the latest datagram
	opened  *link.Batch // its packets so far, or nil
}

// NewOpener returns an Opener that passes its output to r.
func (e *Endpoint) NewOpener(r Receiver) *Opener { return &Opener{endpoint: e, to: r} }

// Open handles each datagram of b. The caller keeps b, but Open modifies its bytes.
func (o *Opener) Open(b *link.Batch) {
	for i, datagram := range b.All() {
		id, isShort := SessionID(datagram)
		if isShort && (o.session == nil || o.session.id != id) {
			o.handOn()
			o.session = o.endpoint.session(id)
		}
		if isShort && o.session != nil {
			o.openOne(b, datagram, len(b.Buf)-i*b.Size())
		} else if h, ok := ParseHeader(datagram); ok && h.Kind != Notice {
			o.endpoint.receiveLong(b.Envelope, h, datagram)
		} else {
			o.to.Unsealed(b.Envelope, datagram)
		}
	}
	o.handOn()
	o.session = nil
}

func (o *Opener) handOn() {
	switch b := o.opened; {
	case b == nil:
	case len(b.Buf) == 0:
		b.Free()
	default:
		o.to.Opened(b)
	}
	o.opened = nil
}

// openOne opens one datagram of b. The argument rest is the number of bytes in b from that datagram on.
func (o *Opener) openOne(b *link.Batch, datagram []byte, rest int) {
	s := o.session
	if o.opened == nil {
		o.opened = link.NewBatch(rest)
		o.opened.Envelope = link.Envelope{
			Src: s.remote, Dst: s.local, TrafficClass: b.TrafficClass, HopLimit: b.HopLimit, Translated: s.translated, Session: s,
		}
		o.opened.Segment, o.opened.Arrived = len(datagram)-Overhead, b.Arrived
	}
	before := o.opened.Buf
	after, reason := s.open(&o.scratch, before, datagram, b.Src)
	switch payload := after[len(before):]; {
	case reason != "":
	case len(payload) == controlLen && payload[0] == controlOpcode:
		s.obey(signal(payload[1]), binary.BigEndian.Uint64(payload[2:]))
	case len(payload) < link.BTHLen:
		reason = packet.DropTruncated
	default:
		o.opened.Buf = binary.BigEndian.AppendUint32(after, 0)
	}
	if reason != "" {
		o.endpoint.drop(reason, b.Src, "")
	}
}

// open appends a packet's payload to dst, or returns why it is dropped.
func (s *Session) open(spare *scratch, dst, datagram []byte, from netip.AddrPort) ([]byte, packet.DropReason) {
	in := &s.in
	ring := in.ring.Load()
	number := widen(ring.current.toggleMask(spare, datagram, shortHeaderLen), in.expected.Load())
	k := ring.choose(datagram[0], number)
	opened, err := k.open(spare, dst, datagram, shortHeaderLen, number)
	switch {
	case err != nil:
		if in.forgeries.Add(1) >= forgeryLimit {
			s.discard(errWornOut)
		}
		return dst, packet.DropForged
	case datagram[0]&^keyPhase != shortFlags:
		return dst, packet.DropBadVersion
	case !s.admit(k, number, from):
		return dst, packet.DropReplayed
	}
	return opened, ""
}

// admit reports whether an authentic packet is new rather than replayed. A new packet may also change the
// keys, or start the check of a new address.
func (s *Session) admit(k *keys, number uint64, from netip.AddrPort) bool {
	in := &s.in
	in.mu.Lock()
	isFirst, isHighest := in.window.next == 0, number >= in.window.next
	if !in.window.admit(number) {
		in.mu.Unlock()
		return false
	}
	in.expected.Store(in.window.next)
	if k == in.ring.Load().next {
		in.advance(number)
		s.out.follow(k.generation)
	}
	var challenge uint64
	if isHighest && s.translated && !s.Dialled() {
		challenge = in.candidate.noteSender(from, s.remote)
	}
	in.mu.Unlock()

	if isFirst {
		close(s.confirmed)
	}
	if challenge != 0 {
		s.signal(ping, challenge, from)
	}
	set(&s.active, true)
	set(&s.watch.unanswered, false)
	return true
}

// advance makes the next keys current, from packet number first on. The caller holds in.mu.
func (in *inbound) advance(first uint64) {
	old := in.ring.Load()
	ring := &keyring{previous: old.current, current: old.next, next: old.next.next(), first: first}
	in.ring.Store(ring)
	time.AfterFunc(oldKeysTime, func() {
		in.ring.CompareAndSwap(ring, &keyring{previous: ring.current, current: ring.current, next: ring.next, first: first})
	})
}

// obey acts on a control packet. A later version may have further signals.
func (s *Session) obey(what signal, value uint64) {
	switch what {
	case ping:
		if s.signal(pong, value, netip.AddrPort{}); s.Dialled() {
			s.expectAnswer() // the NAT mapping that the server is checking may have changed again
		}
	case pong:
		s.out.notePong(value)
		s.migrateIfProven(value)
	case closing:
		s.end(errClosed)
	case renew:
		s.takeRenew()
	}
}
