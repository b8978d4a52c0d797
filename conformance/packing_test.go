package conformance

import (
	"encoding/binary"
	"fmt"
	"testing"
	"testing/synctest"

	. "github.com/goroce/roce/conformance/internal/script" //nolint:revive // the vocabulary of timelines
	"github.com/goroce/roce/internal/hello"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
)

// The wire format is spelt out here, so that a change to package packing is noticed.
const (
	followed = 0x10
	short    = 0x08
)

// followedBy has more take the place of a packet's ICRC. The packet claims to be longer by some error.
func followedBy(more []byte, lengthError int) Field {
	return Edit(func(b []byte) []byte {
		b = b[:len(b)-4]
		b[flagsByte] |= followed
		binary.BigEndian.PutUint16(b[2:], uint16(len(b)+lengthError))
		return append(b, more...)
	})
}

// write returns a WRITE of a part of the pattern, which asks for an ACK.
func (s *stage) write(psn, offset, length int) []byte {
	p := packet.Packet{Payload: Pattern(offset, length)}
	p.BTH = packet.BTH{Opcode: packet.RCWriteOnly, PKey: packet.DefaultPKey, DestQP: s.Subject.QPN, PSN: s.Self.PSN.Add(psn), AckReq: true}
	p.RETH.Addr, p.RETH.RKey, p.RETH.Length = s.memory().Addr+uint64(offset), s.memory().Key, uint32(length)
	return p.Append(nil)
}

func skew(n uint32) Field { return Payload(binary.BigEndian.AppendUint32(nil, n)) }

var standardDevice = setup{device: transport.Config{NoExtensions: true}}

func TestPackedDatagrams(t *testing.T) {
	play(t, "two packets", setup{}, func(s *stage) {
		s.Inject(packet.RCWriteOnly, 0, s.memory().Range(0, 5), Data(0, 5), followedBy(s.write(1, 5, 20), 0))
		s.Expect(packet.RCAcknowledge, 1, ACK, MSN(2))
		s.holds(25)
		if device, own := s.dev.Stats().PacketsReceived, s.qp.Stats().PacketsReceived; device != 2 || own != 2 {
			s.t.Errorf("the device counts %d packets, and the queue pair %d", device, own)
		}
	})
	for _, padding := range []int{0, 4, 12, 100} {
		play(t, fmt.Sprint(padding, " bytes of padding"), setup{}, func(s *stage) {
			s.Inject(packet.RCWriteOnly, 0, s.memory().Range(0, 8), Data(0, 8), AckReq, followedBy(make([]byte, padding+4), 0))
			s.Expect(packet.RCAcknowledge, 0, ACK)
			if s.holds(8); len(s.dev.Stats().Drops) > 0 {
				s.t.Errorf("drops are %v", s.dev.Stats().Drops)
			}
		})
	}
	for name, c := range map[string]struct {
		setup
		lengthError int
	}{
		"without extensions": {standardDevice, 0}, "a length beyond the end": {setup{}, 400},
		"a length within the BTH": {setup{}, -28}, "an odd length": {setup{}, 2},
	} {
		play(t, name, c.setup, func(s *stage) {
			s.Inject(packet.RCWriteOnly, 0, s.memory().Range(0, 8), Data(0, 8), followedBy(s.write(1, 8, 8), c.lengthError))
			s.Silence()
			s.dropped(packet.DropBadPKey, 1)
		})
	}
}

func TestSkewedWrites(t *testing.T) {
	play(t, "its packets count as a standard peer's", setup{}, func(s *stage) {
		s.Inject(packet.RCWriteFirst, 0, flagged(short), s.memory().Range(0, 2*mtu), Data(0, 32))
		s.Inject(packet.RCWriteMiddle, 1, Data(32, mtu))
		synctest.Wait()
		early := must(s.region.WaitWrite(s.t.Context(), 0))
		s.Inject(packet.RCWriteLast, 2, Data(32+mtu, mtu-32), AckReq)
		s.Expect(packet.RCAcknowledge, 2, ACK, MSN(1))
		s.holds(2 * mtu)
		if all := must(s.region.WaitWrite(s.t.Context(), 0)); early != 1 || all != 2 {
			s.t.Errorf("the region counted %d changes and then %d", early, all)
		}
	})
	play(t, "out of range", setup{size: mtu}, func(s *stage) {
		s.Inject(packet.RCWriteFirst, 0, flagged(short), s.memory().Range(0, mtu+1), Data(0, 32))
		s.Expect(packet.RCAcknowledge, 0, AccessError)
		if complaint := Differ("the region", s.Contents(), make([]byte, mtu)); complaint != "" {
			s.t.Error(complaint)
		}
	})
	for name, c := range map[string]struct {
		setup
		flags  byte
		length int
	}{
		"not marked": {setup{}, 0, 32}, "without extensions": {standardDevice, short, 32},
		"empty": {setup{}, short, 0}, "of an odd length": {setup{}, short, 36},
	} {
		play(t, name, c.setup, func(s *stage) {
			s.Inject(packet.RCWriteFirst, 0, flagged(c.flags), s.memory().Range(0, 2*mtu), Data(0, c.length))
			s.Expect(packet.RCAcknowledge, 0, InvalidRequest)
			s.event(qp.EventQPRequestError)
		})
	}
}

func TestSkewedReads(t *testing.T) {
	play(t, "in turn and again", setup{}, func(s *stage) {
		s.Put(0, Pattern(0, 2*mtu))
		for range 2 {
			s.Inject(packet.RCReadRequest, 0, flagged(extended), s.memory().Range(0, 2*mtu), skew(mtu-48))
			s.Expect(packet.RCReadResponseFirst, 0, Data(0, 48))
			s.Expect(packet.RCReadResponseMiddle, 1, Data(48, mtu))
			s.Expect(packet.RCReadResponseLast, 2, Data(48+mtu, mtu-48))
		}
		s.Inject(packet.RCWriteOnly, 3, AckReq)
		s.Expect(packet.RCAcknowledge, 3, ACK, MSN(2))
	})
	play(t, "again with more", setup{}, func(s *stage) {
		s.Put(0, Pattern(0, 2*mtu))
		s.Inject(packet.RCReadRequest, 0, flagged(extended), s.memory().Range(0, 48), skew(mtu-48))
		s.Expect(packet.RCReadResponseOnly, 0, Data(0, 48))
		s.Inject(packet.RCReadRequest, 0, flagged(extended), s.memory().Range(0, 48+mtu), skew(mtu-48))
		s.Expect(packet.RCReadResponseOnly, 0, Data(0, 48))
		s.Expect(packet.RCReadResponseOnly, 1, Data(48, mtu))
	})
	for name, c := range map[string]struct {
		setup
		flags byte
		skew  uint32
	}{
		"not extended": {setup{}, 0, 16}, "without extensions": {standardDevice, extended, 16},
		"a skew of 0": {setup{}, extended, 0}, "a skew of the MTU": {setup{}, extended, mtu}, "an odd skew": {setup{}, extended, 20},
	} {
		play(t, name, c.setup, func(s *stage) {
			s.Inject(packet.RCReadRequest, 0, flagged(c.flags), s.memory().Range(0, 2*mtu), skew(c.skew))
			s.Expect(packet.RCAcknowledge, 0, InvalidRequest)
		})
	}
}

// This peer's hello offers only selective repeat, as that of 1a53ca1 does.
func TestNothingIsPackedForAPeerThatHasNotOfferedIt(t *testing.T) {
	playSelective(t, "WRITE", setup{}, func(s *stage) {
		s.post(qp.Write, 2*mtu)
		s.Expect(packet.RCWriteFirst, 0, Data(0, mtu))
		s.Expect(packet.RCWriteLast, 1, Data(mtu, mtu))
	})
}

// Only an RC packet can be followed, so the peer would drop the CNP and all that came after it.
func TestACNPHasADatagramOfItsOwn(t *testing.T) {
	playSelective(t, "before an ACK", setup{packing: hello.Versions{Lowest: 1, Highest: 1}}, func(s *stage) {
		s.Inject(packet.RCWriteOnly, 0, AckReq, congested)
		s.Expect(packet.CongestionNotification, 0, BECN)
		s.Expect(packet.RCAcknowledge, 0, ACK)
	})
}

func TestAMarkCountsForEachPacketOfADatagram(t *testing.T) {
	play(t, "a request before an ACK", setup{}, func(s *stage) {
		s.post(qp.Write, 8)
		s.Expect(packet.RCWriteOnly, 0)
		var ack packet.Packet
		ack.BTH = packet.BTH{Opcode: packet.RCAcknowledge, PKey: packet.DefaultPKey, DestQP: s.Subject.QPN, PSN: s.Subject.PSN}
		ack.AETH.Syndrome = packet.ACK
		s.Inject(packet.RCWriteOnly, 0, congested, followedBy(ack.Append(nil), 0))
		s.Expect(packet.CongestionNotification, 0, BECN)
		s.completes(qp.Success)
	})
}
