package conformance

import (
	"net/netip"
	"testing"
	"testing/synctest"

	"github.com/goroce/roce/conformance/internal/responder"
	. "github.com/goroce/roce/conformance/internal/script" //nolint:revive // the vocabulary of timelines
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
)

// playShared plays a scenario of the kind that rxe plays too.
func playShared(t *testing.T, addrs family, scenario responder.Scenario, then func(*stage)) {
	queuePair, region := scenario.Access()
	play(t, scenario.Name, setup{family: addrs, attr: qp.Attr{Access: &queuePair}, access: region}, func(s *stage) {
		scenario.Play(&responder.Stage{Peer: s.Peer, Application: s, T: s.t, Region: s.memory(), Event: s.event})
		s.Silence()
		if then != nil {
			then(s)
		}
	})
}

func inBothFamilies(t *testing.T, f func(t *testing.T, addrs family)) {
	t.Run("IPv4", func(t *testing.T) { f(t, ipv4) })
	t.Run("IPv6", func(t *testing.T) { f(t, ipv6) })
}

func TestResponder(t *testing.T) {
	inBothFamilies(t, func(t *testing.T, addrs family) {
		for _, scenario := range responder.Scenarios() {
			playShared(t, addrs, scenario, nil)
		}
	})
}

func TestResponderResources(t *testing.T) {
	play(t, "a READ at depth 0 is invalid", setup{attr: qp.Attr{ResponderDepth: new(0)}}, func(s *stage) {
		s.Inject(packet.RCReadRequest, 0, s.memory().Range(0, 8))
		s.Expect(packet.RCAcknowledge, 0, InvalidRequest)
		s.event(qp.EventQPRequestError)
		s.fails()
	})

	play(t, "a forgotten atomic is not run again", setup{attr: qp.Attr{ResponderDepth: new(1)}}, func(s *stage) {
		for psn := range 8 {
			s.Inject(packet.RCFetchAdd, psn, s.memory().Word(0, 1))
			s.Expect(packet.RCAtomicAcknowledge, psn, Original(uint64(psn)))
		}
		s.Inject(packet.RCFetchAdd, 0, s.memory().Word(0, 1))
		s.Silence()
		s.Inject(packet.RCFetchAdd, 8, s.memory().Word(0, 1))
		s.Expect(packet.RCAtomicAcknowledge, 8, Original(8))
	})

	play(t, "a late READ of a dead key spares the QP", setup{}, func(s *stage) {
		gone := s.memory()
		s.Inject(packet.RCReadRequest, 0, gone.Range(0, 8))
		s.Expect(packet.RCReadResponseOnly, 0)
		s.check(s.region.Deregister())
		s.Inject(packet.RCReadRequest, 0, gone.Range(0, 8))
		s.Expect(packet.RCAcknowledge, 0, AccessError)
		s.Inject(packet.RCWriteOnly, 1, AckReq)
		s.Expect(packet.RCAcknowledge, 1, ACK)
	})

	play(t, "a full CQ fails the QP", setup{cqSize: 1}, func(s *stage) {
		s.PostRecv(0, 8)
		s.PostRecv(0, 8)
		s.Inject(packet.RCSendOnly, 0, AckReq)
		s.Expect(packet.RCAcknowledge, 0, ACK)
		s.Inject(packet.RCSendOnly, 1)
		s.event(qp.EventCQError)
		s.event(qp.EventQPFatal)
		s.Inject(packet.RCWriteOnly, 2, AckReq)
		s.fails(qp.Success)
	})
}

func from(addr netip.Addr, port uint16) Field {
	return Set(func(f *Frame) { f.Src = netip.AddrPortFrom(addr, port) })
}

func flip(at int, bits byte) Field {
	return Damage(func(b []byte) []byte {
		b[(at+len(b))%len(b)] ^= bits
		return b
	})
}

// sealedAs computes the ICRC over other IP and UDP headers than the packet has,
// as a NAT leaves it.
func sealedAs(src, dst netip.AddrPort) Field {
	return Damage(func(b []byte) []byte {
		var flow packet.Flow
		flow.Reset(src, dst)
		flow.Seal(b, packet.Ident{})
		return b
	})
}

func TestICRC(t *testing.T) {
	inBothFamilies(t, func(t *testing.T, addrs family) {
		at := netip.AddrPortFrom
		for name, flaw := range map[string]Field{
			"a damaged ICRC":          flip(-1, 0x01),
			"a damaged payload":       flip(-5, 0x80),
			"a damaged address":       flip(19, 0x08),
			"a damaged reserved bit":  flip(8, 0x01),
			"a rewritten source":      sealedAs(at(addrs.stranger, packet.Port), at(addrs.engine, packet.Port)),
			"a rewritten destination": sealedAs(at(addrs.peer, packet.Port), at(addrs.stranger, packet.Port)),
			"a rewritten source port": sealedAs(at(addrs.peer, 50000), at(addrs.engine, packet.Port)),
		} {
			playShared(t, addrs, responder.Ignored(name, flaw), func(s *stage) { s.dropped(packet.DropBadICRC, 1) })
		}
		for name, quirk := range map[string]Field{
			"a change to BTH byte 4": flip(4, 0xFF),
			"any IPv4 ID":            Set(func(f *Frame) { f.Ident.ID = 0xBEEF }),
			"a clear DF flag":        Set(func(f *Frame) { f.Ident = packet.Ident{ID: 7, MayFragment: true} }),
			"any source port":        from(addrs.peer, 0xC123), // the ACK still goes to 4791
		} {
			playShared(t, addrs, responder.Accepted(name, quirk), nil)
		}
	})

	play(t, "a damaged ACK completes nothing", setup{}, func(s *stage) {
		s.post(qp.Write, 8)
		s.Expect(packet.RCWriteOnly, 0)
		s.ack(0, flip(-1, 0x01))
		s.completes()
	})

	play(t, "AcceptBadICRC uses the packet and counts it", setup{device: transport.Config{AcceptBadICRC: true}}, func(s *stage) {
		s.Inject(packet.RCWriteOnly, 0, s.memory().Range(0, 8), Data(0, 8), AckReq, flip(-1, 0x01))
		s.Expect(packet.RCAcknowledge, 0, ACK)
		s.holds(8)
		s.dropped(packet.DropBadICRC, 1)
	})

	play(t, "what is sent has the ICRC of its whole IP packet", setup{}, func(s *stage) {
		s.post(qp.Send, 3*mtu)
		for id, op := range []packet.Opcode{packet.RCSendFirst, packet.RCSendMiddle, packet.RCSendLast} {
			f := s.Expect(op, id)
			d := packet.Datagram{Src: f.Src, Dst: f.Dst, Ident: packet.Ident{ID: uint16(id)}, Payload: f.Raw}
			if want := must(packet.ICRC(append(d.AppendHeaders(nil), f.Raw...))); f.ICRC != want {
				s.t.Errorf("segment %d has ICRC %#x, want %#x", id, f.ICRC, want)
			}
		}
	})
}

func TestWrongAddress(t *testing.T) {
	inBothFamilies(t, func(t *testing.T, addrs family) {
		stranger := from(addrs.stranger, packet.Port)
		playShared(t, addrs, responder.Ignored("a stranger's request", stranger), func(s *stage) {
			s.dropped(packet.DropWrongAddress, 1)
		})

		play(t, "a stranger's responses change nothing", setup{family: addrs}, func(s *stage) {
			s.post(qp.Write, 8)
			s.Expect(packet.RCWriteOnly, 0)
			window := s.qp.Stats().Window
			s.ack(0, stranger, ACK)
			s.ack(0, stranger, AccessError)
			s.ack(0, stranger, SequenceError)
			s.Inject(packet.CongestionNotification, 0, stranger, BECN, congested)
			synctest.Wait()
			s.Silence()
			s.completes()
			s.dropped(packet.DropWrongAddress, 4)
			if got := s.qp.Stats().Window; got != window {
				s.t.Errorf("the window went from %d to %d", window, got)
			}
			s.ack(0)
			s.completes(qp.Success)
		})
	})
}
