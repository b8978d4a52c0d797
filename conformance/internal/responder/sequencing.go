package responder

import (
	"encoding/binary"
	"time"

	. "github.com/goroce/roce/conformance/internal/script" //nolint:revive,staticcheck // the vocabulary of timelines
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp"
)

var sequencing = []Scenario{
	{Name: "a gap gets one NAK and then silence", Play: func(s *Stage) {
		s.Inject(packet.RCWriteOnly, 1, s.Region.Range(8, 8), Data(8, 8), AckReq)
		s.nakForGap(0, MSN(0))
		s.Inject(packet.RCWriteOnly, 2, s.Region.Range(16, 8), Data(16, 8), AckReq)
		s.Silence()
		s.holds()

		s.Inject(packet.RCWriteOnly, 0, s.Region.Range(0, 8), Data(0, 8), AckReq)
		s.ack(0, ACK, MSN(1))
		s.holds(Pattern(0, 8))

		// The next gap is a new one.
		s.Inject(packet.RCWriteOnly, 2, s.Region.Range(16, 8), Data(16, 8), AckReq)
		s.nakForGap(1, MSN(1))
	}},

	{Name: "half the PSN space is ahead and half behind", Play: func(s *Stage) {
		s.Inject(packet.RCWriteOnly, 0, s.Region.Range(0, 0), AckReq)
		s.ack(0, ACK)
		s.Inject(packet.RCWriteOnly, 1+1<<23, s.Region.Range(0, 8), Data(0, 8), AckReq)
		s.ack(0, ACK)
		s.Inject(packet.RCWriteOnly, 1<<23, s.Region.Range(0, 8), Data(0, 8), AckReq)
		s.ack(1, SequenceError)
		s.holds()
	}},

	{Name: "a peer that starts behind the first PSN gets no ACK", Play: func(s *Stage) {
		s.Inject(packet.RCWriteOnly, -1, s.Region.Range(0, 8), Data(0, 8), AckReq)
		if s.RXE {
			f, _ := s.Next(time.Second)
			if f == nil || !f.AETH.Syndrome.IsACK() {
				s.T.Fatal("want an ACK")
			}
		} else {
			s.ack(0, SequenceError)
		}
		s.holds()
	}},

	{Name: "a SEND resumes at the missing packet", Play: func(s *Stage) {
		s.PostRecv(0, Size)
		s.Inject(packet.RCSendFirst, 0, Data(0, MTU))
		s.Inject(packet.RCSendLast, 2, Data(2*MTU, 5), AckReq)
		s.nakForGap(1)
		s.Inject(packet.RCSendMiddle, 1, Data(MTU, MTU))
		s.Inject(packet.RCSendLast, 2, Data(2*MTU, 5), AckReq)
		s.ack(2, ACK, MSN(1))
		s.received(2*MTU + 5)
		s.holds(Pattern(0, 2*MTU+5))
	}},

	{Name: "a duplicate SEND uses no receive", Play: func(s *Stage) {
		s.PostRecv(0, 8)
		s.PostRecv(8, 8)
		s.Inject(packet.RCSendOnly, 0, Data(0, 8), AckReq)
		s.ack(0, ACK, MSN(1))
		s.Inject(packet.RCSendOnly, 0, Data(0, 8), AckReq)
		s.ack(0, ACK, MSN(1))
		s.Inject(packet.RCSendOnly, 1, Data(8, 4), AckReq)
		s.ack(1, ACK, MSN(2))
		s.received(8)
		s.received(4)
		s.holds(Pattern(0, 12))
	}},

	{Name: "a duplicate WRITE gets the newest PSN and is not run", Play: func(s *Stage) {
		s.Inject(packet.RCWriteOnly, 0, s.Region.Range(0, 8), Data(0, 8))
		s.Inject(packet.RCWriteOnly, 1, s.Region.Range(0, 8), Data(100, 8), AckReq)
		s.ack(1, ACK, MSN(2))
		s.Inject(packet.RCWriteOnly, 0, s.Region.Range(0, 8), Data(0, 8), AckReq)
		s.ack(1, ACK, MSN(2))
		s.holds(Pattern(100, 8))
	}},

	{Name: "a duplicate atomic gets the saved result", Play: func(s *Stage) {
		s.Inject(packet.RCFetchAdd, 0, s.Region.Word(0, 5))
		s.Expect(packet.RCAtomicAcknowledge, 0, ACK, Original(0), MSN(1))
		s.Inject(packet.RCFetchAdd, 1, s.Region.Word(0, 2))
		s.Expect(packet.RCAtomicAcknowledge, 1, ACK, Original(5), MSN(2))
		s.Inject(packet.RCFetchAdd, 0, s.Region.Word(0, 5))
		s.Expect(packet.RCAtomicAcknowledge, 0, ACK, Original(0))
		s.holds(binary.NativeEndian.AppendUint64(nil, 7))
	}},

	{Name: "a READ takes one PSN per response", Play: func(s *Stage) {
		s.Put(0, Pattern(0, Size))
		s.Inject(packet.RCReadRequest, 0, s.Region.Range(0, 2*MTU+1))
		s.Expect(packet.RCReadResponseFirst, 0, ACK, Data(0, MTU))
		s.Expect(packet.RCReadResponseMiddle, 1, Data(MTU, MTU))
		s.Expect(packet.RCReadResponseLast, 2, ACK, MSN(1), Data(2*MTU, 1))
		s.Inject(packet.RCReadRequest, 3, s.Region.Range(0, MTU))
		s.Expect(packet.RCReadResponseOnly, 3, ACK, MSN(2), Data(0, MTU))

		// An empty READ also takes one PSN, and its key is not checked.
		s.Inject(packet.RCReadRequest, 4, Memory{}.Range(0, 0))
		s.Expect(packet.RCReadResponseOnly, 4, ACK, MSN(3), Data(0, 0))
		s.Inject(packet.RCWriteOnly, 5, Memory{}.Range(0, 0), AckReq)
		s.ack(5, ACK, MSN(4))
	}},

	{Name: "a duplicate READ reads memory again", Play: func(s *Stage) {
		s.Inject(packet.RCReadRequest, 0, s.Region.Range(0, 8))
		s.Expect(packet.RCReadResponseOnly, 0, MSN(1), Payload(make([]byte, 8)))
		s.Put(0, Pattern(0, 8))
		s.Inject(packet.RCReadRequest, 0, s.Region.Range(0, 8))
		s.Expect(packet.RCReadResponseOnly, 0, MSN(1), Data(0, 8))
	}},

	{Name: "a resumed READ starts again with First", Play: func(s *Stage) {
		s.Put(0, Pattern(0, Size))
		s.Inject(packet.RCReadRequest, 0, s.Region.Range(0, 3*MTU))
		s.Expect(packet.RCReadResponseFirst, 0)
		s.Expect(packet.RCReadResponseMiddle, 1)
		s.Expect(packet.RCReadResponseLast, 2)
		s.Inject(packet.RCReadRequest, 1, s.Region.Range(MTU, 2*MTU))
		s.Expect(unless(s, packet.RCReadResponseFirst, packet.RCReadResponseMiddle), 1, Data(MTU, MTU))
		s.Expect(packet.RCReadResponseLast, 2, Data(2*MTU, MTU))
		s.Inject(packet.RCReadRequest, 2, s.Region.Range(2*MTU, MTU))
		s.Expect(unless(s, packet.RCReadResponseOnly, packet.RCReadResponseLast), 2, Data(2*MTU, MTU))
		s.Silence()
	}},

	{Name: "no ACK overtakes READ responses", Play: func(s *Stage) {
		s.Inject(packet.RCReadRequest, 0, s.Region.Range(0, 3*MTU))
		s.Inject(packet.RCWriteOnly, 3, s.Region.Range(2*MTU, 8), Data(0, 8), AckReq)
		s.Expect(packet.RCReadResponseFirst, 0)
		s.Expect(packet.RCReadResponseMiddle, 1)
		s.Expect(packet.RCReadResponseLast, 2, Payload(make([]byte, MTU)))
		s.ack(3, ACK, MSN(2))
	}},

	{Name: "the MSN counts messages and not packets", Play: func(s *Stage) {
		s.Inject(packet.RCWriteFirst, 0, s.Region.Range(0, 3*MTU), Data(0, MTU), AckReq)
		s.ack(0, ACK, MSN(0))
		s.Inject(packet.RCWriteMiddle, 1, Data(MTU, MTU), AckReq)
		s.ack(1, ACK, MSN(0))
		s.Inject(packet.RCWriteLast, 2, Data(2*MTU, MTU), AckReq)
		s.ack(2, ACK, MSN(1))
		s.Inject(packet.RCWriteLast, 2, Data(2*MTU, MTU), AckReq)
		s.ack(2, ACK, MSN(1))
		s.holds(Pattern(0, 3*MTU))
	}},

	{Name: "only a packet that asks is acknowledged", Play: func(s *Stage) {
		s.Inject(packet.RCWriteOnly, 0, s.Region.Range(0, 8), Data(0, 8))
		s.Silence()
		s.holds(Pattern(0, 8))
	}},

	{Name: "a SEND without a receive gets an RNR NAK", Play: func(s *Stage) {
		s.Inject(packet.RCSendFirst, 0, Data(0, MTU))
		s.ack(0, Syndrome(packet.RNRNAK(RNRDelay)), MSN(0))
		s.Inject(packet.RCSendLast, 1, Data(MTU, 8), AckReq)
		if s.RXE {
			s.ack(0, SequenceError)
		}
		s.Silence()

		s.PostRecv(0, Size)
		s.Inject(packet.RCSendFirst, 0, Data(0, MTU))
		s.Inject(packet.RCSendLast, 1, Data(MTU, 8), AckReq)
		s.ack(1, ACK, MSN(1))
		s.received(MTU + 8)
	}},

	{Name: "a WRITE with immediate needs its receive only at the end", Play: func(s *Stage) {
		s.Inject(packet.RCWriteFirst, 0, s.Region.Range(0, MTU+8), Data(0, MTU))
		s.Inject(packet.RCWriteLastImm, 1, Data(MTU, 8), Imm(42), AckReq)
		s.ack(1, Syndrome(packet.RNRNAK(RNRDelay)))
		s.PostRecv(4*MTU, 8)
		s.Inject(packet.RCWriteLastImm, 1, Data(MTU, 8), Imm(42), AckReq)
		s.ack(1, ACK, MSN(1))
		if c := s.received(MTU + 8); c.Imm != 42 || c.Flags&qp.WithImm == 0 {
			s.T.Errorf("completion %+v lacks the immediate 42", c)
		}
		s.holds(Pattern(0, MTU+8))
	}},
}
