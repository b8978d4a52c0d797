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
	nextPing uint64 // the number from which to ask for that again
}

// A permit is the right to send some packets.
type permit struct {
	to     netip.AddrPort
	keys   *keys
	number uint64 // of the first
}

// reserve hands out n packet numbers. From half of the limit on it changes the keys, as soon as
// the peer is known to have the present ones. It reports whether a ping should find that out.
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

// notePong takes the value that a pong repeats, which may be the generation of its ping.
func (o *outbound) notePong(value uint64) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.proven = o.proven || value == o.keys.generation
}

// send seals the packets of b, and sends them as b would have been sent.
func (s *Session) send(b *link.Batch) error {
	if err := s.transmit(b, icrcLen, netip.AddrPort{}); err != nil {
		return err
	}
	s.noteActivity()
	if s.Dialled() {
		s.expectAnswer()
	}
	return nil
}

// transmit leaves out the last trim bytes of each datagram. A valid to replaces the peer's address.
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
	sealed.Size, sealed.Counted = b.Size+shortWrapping-trim, b.Counted
	if to.IsValid() {
		sealed.Dst = to
	}
	if s.translated { // where another port would have another mapping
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
	_ = s.transmit(&link.Batch{Envelope: link.Envelope{Src: s.local}, Buf: payload, Size: controlLen}, 0, to)
}
