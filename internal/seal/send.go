package seal

import (
	"encoding/binary"
	"net/netip"
	"sync"

	"github.com/goroce/roce/internal/link"
)

// keyLimit is how many packets one AES-GCM key may protect, by section 6.6 of RFC 9001.
const keyLimit = 1 << 23

// outbound is the sending half of a session.
type outbound struct {
	mu     sync.Mutex // guards what follows
	to     netip.AddrPort
	keys   *keys
	number uint64 // of the next packet
	first  uint64 // the first number under these keys

	proven   bool   // the peer has answered a packet under them
	nextPing uint64 // the packet number at which to ping for that answer again
}

// A permit holds what is needed to send a run of packets without the lock: the address, keys and numbers.
type permit struct {
	to     netip.AddrPort
	keys   *keys
	number uint64 // of the first
}

// reserve hands out n packet numbers. Once the keys have protected half of limit, it updates them as soon as
// the peer is known to have the present keys. The result ask tells the caller to send a ping to find that
// out.
func (o *outbound) reserve(n int, limit uint64) (p permit, ask bool, err error) {
	const pingsBeforeLimit = 256
	o.mu.Lock()
	defer o.mu.Unlock()
	switch used := o.number + uint64(n) - o.first; {
	case used < limit/2:
	case o.proven:
		o.update()
	case used > limit:
		return p, false, errWornOut
	case o.number >= o.nextPing:
		ask, o.nextPing = true, o.number+limit/2/pingsBeforeLimit+uint64(n)+1
	}
	p = permit{o.to, o.keys, o.number}
	o.number += uint64(n)
	return p, ask, nil
}

func (o *outbound) update() { o.keys, o.first, o.proven = o.keys.next(), o.number, false }

// follow brings the keys up to a generation that the peer has begun.
func (o *outbound) follow(generation uint64) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.keys.generation < generation {
		o.update()
	}
}

func (o *outbound) generation() uint64 {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.keys.generation
}

// notePong records a pong. Most pings carry the generation of the sender's keys, so a pong with the present
// generation shows that the peer has those keys.
func (o *outbound) notePong(value uint64) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.proven = o.proven || value == o.keys.generation
}

// send seals the packets of b and sends them. The caller keeps b.
func (s *Session) send(b *link.Batch) error {
	if err := s.transmit(b, icrcLen, netip.AddrPort{}); err != nil {
		return err
	}
	set(&s.active, true)
	if s.Dialled() {
		s.expectAnswer()
	}
	return nil
}

// transmit seals and sends each datagram of b without its last trim bytes. If to is valid, it replaces the
// peer's address.
func (s *Session) transmit(b *link.Batch, trim int, to netip.AddrPort) error {
	if err := s.Err(); err != nil {
		return err
	}
	p, ask, err := s.out.reserve(b.Len(), s.endpoint.keyLimit)
	if err != nil {
		s.end(err)
		return err
	}
	sealed := link.NewBatch(len(b.Buf) + b.Len()*(shortWrapping-trim))
	defer sealed.Free()
	sealed.Envelope = link.Envelope{Src: b.Src, Dst: p.to, TrafficClass: b.TrafficClass, HopLimit: b.HopLimit}
	sealed.Segment, sealed.Counted = b.Size()+shortWrapping-trim, b.Counted
	if to.IsValid() {
		sealed.Dst = to
	}
	if s.translated { // behind NAT, another source port would get another mapping
		sealed.Src = s.local
	}

	header := [shortHeaderLen]byte{shortFlags | byte(p.keys.generation&1)*keyPhase}
	s.peerID.append(header[:1])
	spare := scratches.Get().(*scratch)
	for i, datagram := range b.All() {
		sealed.Buf = p.keys.protect(spare, sealed.Buf, header[:], p.number+uint64(i), datagram[:len(datagram)-trim])
	}
	scratches.Put(spare)
	err = s.endpoint.cfg.Send(sealed)
	if ask {
		s.ping()
	}
	return err
}

func (s *Session) ping() { s.signal(ping, s.out.generation(), netip.AddrPort{}) }

// signal sends a control packet. A failure is like any other loss.
func (s *Session) signal(what signal, value uint64, to netip.AddrPort) {
	payload := binary.BigEndian.AppendUint64([]byte{controlOpcode, byte(what)}, value)
	_ = s.transmit(&link.Batch{Envelope: link.Envelope{Src: s.local}, Buf: payload}, 0, to)
}
