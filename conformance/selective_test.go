package conformance

import (
	"bytes"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	. "github.com/goroce/roce/conformance/internal/script" //nolint:revive // the vocabulary of timelines
	"github.com/goroce/roce/internal/hello"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
)

// The wire format is spelt out here, so that a change to package selective is noticed.
const (
	flagsByte = 8
	extended  = 0x40
	unordered = 0x20

	// greetingPackets is how many messages the peer has sent when a scenario begins.
	greetingPackets = 9

	// rtt is a round trip that ends before the earliest probe.
	rtt = 800 * time.Microsecond
)

// flagged sets reserved bits of the BTH in a packet to inject.
func flagged(flags byte) Field {
	return Edit(func(b []byte) []byte {
		b[flagsByte] |= flags
		return b
	})
}

// ranges is the payload of a selective ACK, from pairs of bounds.
func ranges(bounds ...uint16) Field {
	var payload []byte
	for _, n := range bounds {
		payload = append(payload, byte(n>>8), byte(n))
	}
	return Payload(payload)
}

// playSelective is play with a peer that has answered the engine's hello, and so is known
// to speak selective repeat. The peer's PSNs count from the end of that exchange.
func playSelective(t *testing.T, name string, su setup, scenario func(*stage)) {
	t.Run(name, func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) { scenario(newSelectiveStage(t, su)) })
	})
}

func newSelectiveStage(t *testing.T, su setup) *stage {
	questions := make(chan hello.Message, 1)
	su.device.Tap = func(d packet.Datagram) {
		var p packet.Packet
		if d.Outbound && p.DecodeFromBytes(d.Payload, nil) == nil && hello.Is(&p) && len(questions) == 0 {
			questions <- must(hello.Parse(p.Payload))
		}
	}
	s := newStage(t, su).connect(su)
	for psn := range greetingPackets {
		s.Inject(packet.RCWriteOnly, psn, AckReq)
		s.Expect(packet.RCAcknowledge, psn, ACK)
	}
	s.Self.PSN = s.Self.PSN.Add(greetingPackets)
	s.answer(<-questions)
	return s
}

func (s *stage) answer(question hello.Message) {
	answer := hello.Message{
		Answer: true, Token: question.Token, Len: question.Len, Instance: 1, Room: 1 << 20,
		Src: question.Dst, Dst: question.Src, SelectiveRepeat: hello.Versions{Lowest: 1, Highest: 1}, Packing: s.packing,
	}
	s.Inject(packet.UDSendOnly, 0, Set(func(f *Frame) { s.check(f.DecodeFromBytes(hello.AppendPacket(nil, &answer), nil)) }))
	synctest.Wait()
}

// expectFlags is Expect for a packet with exactly these reserved bits.
func (s *stage) expectFlags(flags byte, op packet.Opcode, psn int, fields ...Field) {
	s.t.Helper()
	const ackReq = 0x80
	if got := s.Expect(op, psn, fields...).Raw[flagsByte] &^ ackReq; got != flags {
		s.t.Fatalf("%v #%d has flags %#x, want %#x", op, psn, got, flags)
	}
}

func (s *stage) expectRanges(psn int, bounds ...uint16) {
	s.t.Helper()
	s.expectFlags(extended, packet.RCAcknowledge, psn, ACK, ranges(bounds...))
}

func (s *stage) ackRanges(psn int, bounds ...uint16) {
	s.ack(psn, flagged(extended), ranges(bounds...))
}

// writeWord injects a WRITE of the word of the pattern that has the number of its PSN.
func (s *stage) writeWord(psn int, fields ...Field) {
	s.Inject(packet.RCWriteOnly, psn, append(fields, s.memory().Range(8*psn, 8), Data(8*psn, 8))...)
	synctest.Wait()
}

func (s *stage) untouched() {
	s.t.Helper()
	synctest.Wait()
	if data := s.Contents(); !bytes.Equal(data, make([]byte, len(data))) {
		s.t.Fatal("a request took effect ahead of its turn")
	}
}

// lastPacket discards what the engine has sent, but for the last packet.
func (s *stage) lastPacket() (last *Frame, psn int) {
	s.t.Helper()
	for f, n := s.Next(moment); f != nil; f, n = s.Next(moment) {
		last, psn = f, n
	}
	if last == nil {
		s.t.Fatal("silence, want some packets")
	}
	return last, psn
}

func TestSelectiveResponder(t *testing.T) {
	playSelective(t, "the bytes of a selective ACK", setup{}, func(s *stage) {
		s.writeWord(0)
		s.writeWord(2)
		s.expectRanges(0, 1, 2)
		s.writeWord(3)
		s.expectRanges(0, 1, 3)
		s.Inject(packet.RCWriteOnly, 301)
		raw := s.Expect(packet.RCAcknowledge, 0).Raw
		want := []byte{
			0x11, 0, 0xFF, 0xFF, 0, 0, 0, 0x11, 0x40, 0, 0, 7, // BTH
			0x1F, 0, 0, greetingPackets + 1, // AETH
			0, 1, 0, 3, 1, 0x2C, 1, 0x2D,
		}
		if got := raw[:len(raw)-4]; !bytes.Equal(got, want) {
			s.t.Fatalf("the ACK is\n% x, want\n% x", got, want)
		}
	})

	playSelective(t, "what was kept takes effect when the gap is filled", setup{}, func(s *stage) {
		s.writeWord(1)
		s.expectRanges(-1, 1, 2)
		s.writeWord(3)
		s.expectRanges(-1, 1, 2, 3, 4)
		s.SilenceFor(time.Second)
		s.untouched()
		s.writeWord(0)
		s.expectRanges(1, 1, 2)
		s.writeWord(2)
		s.expectFlags(0, packet.RCAcknowledge, 3, ACK, Payload(nil), MSN(greetingPackets+4))
		s.holds(4 * 8)
	})

	playSelective(t, "an unordered READ is answered ahead of its turn and once", setup{}, func(s *stage) {
		s.Put(0, Pattern(0, 16))
		s.Inject(packet.RCReadRequest, 1, flagged(extended|unordered), s.memory().Range(8, 8))
		s.Expect(packet.RCReadResponseOnly, 1, Data(8, 8))
		s.Inject(packet.RCReadRequest, 0, flagged(extended|unordered), s.memory().Range(0, 8))
		s.Expect(packet.RCReadResponseOnly, 0, Data(0, 8))
		s.writeWord(2, AckReq)
		s.expectFlags(0, packet.RCAcknowledge, 2, ACK, MSN(greetingPackets+3))
	})

	playSelective(t, "a READ that was partly answered early outlives a shutdown", setup{}, func(s *stage) {
		piece := func(psn int) {
			s.Inject(packet.RCReadRequest, psn, flagged(extended|unordered), s.memory().Range(psn*mtu, mtu))
			s.Expect(packet.RCReadResponseOnly, psn)
		}
		piece(0)
		piece(2)
		done := make(chan error, 1)
		go func() { done <- s.dev.Shutdown(s.t.Context()) }()
		synctest.Wait()
		piece(1)
		piece(3)
		s.check(<-done)
	})

	playSelective(t, "each READ that is answered early counts as a message", setup{}, func(s *stage) {
		for _, psn := range []int{1, 3, 2, 2, 0} {
			s.Inject(packet.RCReadRequest, psn, flagged(extended|unordered))
			s.Expect(packet.RCReadResponseOnly, psn)
		}
		s.writeWord(4, AckReq)
		s.Expect(packet.RCAcknowledge, 4, MSN(greetingPackets+5))
	})

	playSelective(t, "any other READ waits for the WRITE before it", setup{}, func(s *stage) {
		s.Inject(packet.RCReadRequest, 1, flagged(extended), s.memory().Range(0, 8))
		s.expectRanges(-1, 1, 2)
		s.writeWord(0)
		s.Expect(packet.RCReadResponseOnly, 1, Data(0, 8))
	})

	playSelective(t, "an unordered READ is refused only in its turn", setup{}, func(s *stage) {
		s.Inject(packet.RCReadRequest, 1, flagged(extended|unordered), far.Range(0, 8))
		s.expectRanges(-1, 1, 2)
		s.writeWord(0)
		s.expectFlags(0, packet.RCAcknowledge, 1, AccessError, Payload(nil))
		s.holds(8)
	})

	playSelective(t, "a part of a READ is answered again by itself", setup{}, func(s *stage) {
		s.Put(0, Pattern(0, 3*mtu))
		s.Inject(packet.RCReadRequest, 0, flagged(extended), s.memory().Range(0, 3*mtu))
		s.lastPacket()
		s.Inject(packet.RCReadRequest, 1, flagged(extended), s.memory().Range(mtu, mtu))
		s.Expect(packet.RCReadResponseOnly, 1, Data(mtu, mtu))

		// That gives no right which a new READ would lack.
		s.Inject(packet.RCReadRequest, 1, flagged(extended), far.Range(mtu, mtu))
		s.Expect(packet.RCAcknowledge, 1, AccessError)
		s.Silence()
	})
}

func TestSelectiveRequester(t *testing.T) {
	playSelective(t, "only the missing packet is resent", setup{}, func(s *stage) {
		s.measure(rtt)
		s.sendEach(1, 5)
		s.SilenceFor(rtt)
		s.ackRanges(1, 1, 4)
		s.completes(qp.Success)
		s.ExpectAfter(1, rtt, packet.RCSendOnly, 2, AckReq)
		s.SilenceFor(rtt)
		s.completes()
		s.ack(5)
		s.completes(qp.Success, qp.Success, qp.Success, qp.Success)
		s.SilenceFor(time.Hour)
	})

	playSelective(t, "a late packet is not resent", setup{}, func(s *stage) {
		s.measure(rtt)
		s.sendEach(1, 3)
		s.SilenceFor(rtt)
		s.ackRanges(0, 1, 3)
		s.Silence()
		s.ack(3)
		s.completes(qp.Success, qp.Success, qp.Success)
		s.SilenceFor(time.Hour)
	})

	playSelective(t, "a missing READ response is asked for alone", setup{}, func(s *stage) {
		s.post(qp.Read, 4*mtu)
		s.expectFlags(extended|unordered, packet.RCReadRequest, 0, far.Range(0, 4*mtu))
		s.SilenceFor(rtt)
		s.Inject(packet.RCReadResponseFirst, 0, Data(0, mtu))
		s.Inject(packet.RCReadResponseMiddle, 2, Data(2*mtu, mtu))
		s.Inject(packet.RCReadResponseLast, 3, Data(3*mtu, mtu))
		s.ExpectAfter(0, rtt, packet.RCReadRequest, 1, far.Range(mtu, mtu))
		s.SilenceFor(rtt)
		s.completes()
		s.Inject(packet.RCReadResponseOnly, 1, Data(mtu, mtu))
		s.completes(qp.Success)
		s.holds(4 * mtu)
		s.keepsNothing()
	})

	playSelective(t, "a READ behind a WRITE is not unordered", setup{}, func(s *stage) {
		s.post(qp.Write, 8)
		s.expectFlags(0, packet.RCWriteOnly, 0)
		s.post(qp.Read, 8)
		s.expectFlags(extended, packet.RCReadRequest, 1)
	})

	playSelective(t, "a READ that waits behind a lost WRITE is not asked for again", setup{}, func(s *stage) {
		s.post(qp.Write, 8)
		s.expectFlags(0, packet.RCWriteOnly, 0)
		s.post(qp.Read, 2*mtu)
		s.expectFlags(extended, packet.RCReadRequest, 1, far.Range(0, 2*mtu))
		s.post(qp.Write, 8)
		s.expectFlags(0, packet.RCWriteOnly, 3)
		s.SilenceFor(rtt)
		s.ackRanges(-1, 1, 2, 3, 4)
		s.ExpectAfter(0, rtt, packet.RCWriteOnly, 0)
		s.SilenceFor(rtt)
		s.Inject(packet.RCReadResponseFirst, 1, Data(0, mtu))
		s.Inject(packet.RCReadResponseLast, 2, Data(mtu, mtu))
		s.ack(3)
		s.completes(qp.Success, qp.Success, qp.Success)
	})

	play(t, "a selective ACK shows what the peer speaks", setup{}, func(s *stage) {
		s.sendEach(0, 2)
		s.ackRanges(-1, 1, 2)
		s.ack(1)
		s.post(qp.Read, 8)
		if f, _ := s.lastPacket(); f.Raw[flagsByte]&extended == 0 {
			s.t.Fatalf("%v is not extended", f.Opcode)
		}
	})
}

func TestStandardPeer(t *testing.T) {
	play(t, "gets no NAK when slightly reordered", setup{}, func(s *stage) {
		for psn := 1; psn <= 8; psn++ {
			s.writeWord(psn, AckReq)
		}
		s.Silence()
		s.untouched()
		s.writeWord(0)
		s.expectFlags(0, packet.RCAcknowledge, 8, ACK, Payload(nil))
		s.holds(9 * 8)
		s.SilenceFor(time.Hour)
	})

	play(t, "gets one NAK when 9 packets are beyond a gap", setup{}, func(s *stage) {
		for psn := 1; psn <= 9; psn++ {
			s.writeWord(psn)
		}
		s.expectFlags(0, packet.RCAcknowledge, 0, SequenceError, Payload(nil))
		s.writeWord(10)
		s.SilenceFor(time.Hour)
		s.dropped(packet.DropOutOfSequence, 10)
		s.keepsNothing()
	})

	play(t, "gets a NAK when nothing more comes", setup{}, func(s *stage) {
		s.writeWord(1)
		s.ExpectAfter(ms, ms, packet.RCAcknowledge, 0, SequenceError)
		s.keepsNothing()
	})

	play(t, "gets no ranges while a second gap is open", setup{}, func(s *stage) {
		s.writeWord(1)
		s.writeWord(3)
		s.writeWord(0)
		s.expectFlags(0, packet.RCAcknowledge, 1, ACK, Payload(nil))
		s.ExpectAfter(ms, ms, packet.RCAcknowledge, 2, SequenceError, Payload(nil))
	})

	play(t, "gets no flags on a READ or its repeat", setup{}, func(s *stage) {
		s.post(qp.Read, 3*mtu)
		s.expectFlags(0, packet.RCReadRequest, 0)
		s.Inject(packet.RCReadResponseMiddle, 1, Data(mtu, mtu))
		s.expectFlags(0, packet.RCReadRequest, 0, far.Range(0, 3*mtu))
	})

	play(t, "is any peer of a device without extensions", setup{device: transport.Config{NoExtensions: true}}, func(s *stage) {
		s.sendEach(0, 2)
		s.ackRanges(-1, 1, 2)
		s.ack(1)
		s.post(qp.Read, 8)
		s.expectFlags(0, packet.RCReadRequest, 2)
		s.Inject(packet.RCReadRequest, 1, flagged(extended|unordered), s.memory().Range(0, 8))
		s.Silence()
	})

	const long = 1 << 20
	// serve answers a long READ, and returns the most pieces that were outstanding at once.
	serve := func(s *stage) (most int) {
		s.post(qp.Read, long)
		for served := 0; served < long/mtu; {
			var ends []int
			for f, psn := s.Next(moment); f != nil; f, psn = s.Next(moment) {
				ends = append(ends, psn+int(f.RETH.Length)/mtu)
			}
			if len(ends) == 0 {
				s.t.Fatalf("the READ stalled at #%d", served)
			}
			most = max(most, len(ends))
			for _, end := range ends {
				s.respond(served, end)
				served = end
			}
		}
		s.completes(qp.Success)
		s.holds(long)
		return most
	}
	play(t, "has one piece of a READ outstanding", setup{size: long}, func(s *stage) {
		if most := serve(s); most != 1 {
			s.t.Fatalf("%d pieces were outstanding", most)
		}
	})
	play(t, "has more if InitiatorDepth vouches for them", setup{size: long, attr: qp.Attr{InitiatorDepth: new(4)}}, func(s *stage) {
		if most := serve(s); most < 2 || most > 4 {
			s.t.Fatalf("%d pieces were outstanding", most)
		}
	})
}

// respond injects the responses from first up to end, to a READ that began at PSN 0.
func (s *stage) respond(first, end int) {
	for psn := first; psn < end; psn++ {
		op := packet.RCReadResponseMiddle
		switch {
		case end-first == 1:
			op = packet.RCReadResponseOnly
		case psn == first:
			op = packet.RCReadResponseFirst
		case psn == end-1:
			op = packet.RCReadResponseLast
		}
		s.Inject(op, psn, Data(psn*mtu, mtu))
	}
}

func TestUnansweredReadIsExplained(t *testing.T) {
	// blames reports whether the depth is named when only the second of two READs is answered.
	blames := func(s *stage) bool {
		s.post(qp.Read, 8)
		s.post(qp.Read, 8)
		s.Inject(packet.RCReadResponseOnly, 1, Data(0, 8))
		time.Sleep(time.Minute)
		c := s.NextCompletion()
		if c.Status != qp.RetryExceeded {
			s.t.Fatalf("the status is %v", c.Status)
		}
		s.keepsNothing()
		return strings.Contains(c.Err.Error(), "InitiatorDepth")
	}
	play(t, "by the depth with a standard peer", setup{}, func(s *stage) {
		if !blames(s) {
			s.t.Fatal("the error does not name InitiatorDepth")
		}
	})
	playSelective(t, "otherwise where READs take no slots", setup{}, func(s *stage) {
		if blames(s) {
			s.t.Fatal("the error names InitiatorDepth")
		}
	})
}
