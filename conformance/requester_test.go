package conformance

import (
	"testing"
	"time"

	. "github.com/goroce/roce/conformance/internal/script" //nolint:revive // the vocabulary of timelines
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp"
)

func TestRequests(t *testing.T) {
	play(t, "a message is cut at the MTU and padded", setup{}, func(s *stage) {
		s.postWR(qp.SendWR{Op: qp.WriteImm, Flags: qp.Solicited, Imm: 0x01020304, SGL: []mr.Span{mr.Bytes(Pattern(0, 2*mtu+1))}})
		s.Expect(packet.RCWriteFirst, 0, far.Range(0, 2*mtu+1), Data(0, mtu))
		s.Expect(packet.RCWriteMiddle, 1, Data(mtu, mtu))
		s.Expect(packet.RCWriteLastImm, 2, Data(2*mtu, 1), Pad(3), Imm(0x01020304), Solicited, AckReq)
		s.ack(1)
		s.completes()
		s.ack(2)
		s.completes(qp.Success)
	})

	play(t, "a READ takes one PSN per response and at least one", setup{}, func(s *stage) {
		s.post(qp.Read, 2*mtu+1)
		s.post(qp.Read, 0)
		s.post(qp.Send, 0)
		s.Expect(packet.RCReadRequest, 0, far.Range(0, 2*mtu+1))
		s.Expect(packet.RCReadRequest, 3, far.Range(0, 0))
		s.Expect(packet.RCSendOnly, 4)
	})

	play(t, "a peer that answers only when asked never stalls a long WRITE", setup{}, func(s *stage) {
		const packets = 2000
		s.post(qp.Write, packets*mtu)
		for want := range packets {
			f, psn := s.Next(moment)
			if f == nil || psn != want {
				s.t.Fatalf("got #%d (%v), want #%d", psn, f, want)
			}
			if f.AckReq {
				s.ack(psn)
			}
		}
		s.completes(qp.Success)
	})

	play(t, "READs and atomics keep to the depth", setup{attr: qp.Attr{InitiatorDepth: new(2)}}, func(s *stage) {
		s.post(qp.Read, 8)
		s.post(qp.FetchAdd, 8)
		s.post(qp.Read, 8)
		s.Expect(packet.RCReadRequest, 0)
		s.Expect(packet.RCFetchAdd, 1, far.Word(0, 1))
		s.Silence()
		s.Inject(packet.RCReadResponseOnly, 0, Data(0, 8))
		s.Expect(packet.RCReadRequest, 2)
	})

	play(t, "a fence waits for the READ before it", setup{}, func(s *stage) {
		s.post(qp.Read, 8)
		s.postWR(qp.SendWR{Op: qp.Send, Flags: qp.Fence})
		s.Expect(packet.RCReadRequest, 0)
		s.Silence()
		s.Inject(packet.RCReadResponseOnly, 0, Data(0, 8))
		s.Expect(packet.RCSendOnly, 1)
	})
}

// sendEach posts count small SENDs, and expects their packets from a PSN on.
func (s *stage) sendEach(first, count int) {
	s.t.Helper()
	for i := range count {
		s.post(qp.Send, 8)
		s.Expect(packet.RCSendOnly, first+i)
	}
}

func TestAcknowledgements(t *testing.T) {
	play(t, "an ACK covers all before it", setup{}, func(s *stage) {
		s.sendEach(0, 3)
		s.ack(1)
		s.completes(qp.Success, qp.Success)
	})

	play(t, "a NAK covers all before it", setup{}, func(s *stage) {
		s.sendEach(0, 3)
		s.ack(2, SequenceError)
		s.completes(qp.Success, qp.Success)
		s.Expect(packet.RCSendOnly, 2)
	})

	play(t, "a READ response covers the SEND before it", setup{}, func(s *stage) {
		s.sendEach(0, 1)
		s.post(qp.Read, 8)
		s.Expect(packet.RCReadRequest, 1)
		s.Inject(packet.RCReadResponseOnly, 1, Data(0, 8))
		s.completes(qp.Success, qp.Success)
	})

	for op, opcode := range map[qp.Opcode]packet.Opcode{qp.Read: packet.RCReadRequest, qp.FetchAdd: packet.RCFetchAdd} {
		for name, psn := range map[string]int{"its own PSN": 1, "a later PSN": 2} {
			play(t, "an ACK for "+name+" is no result of "+op.String(), setup{}, func(s *stage) {
				s.sendEach(0, 1)
				s.post(op, 8)
				s.Expect(opcode, 1)
				s.sendEach(2, 1)
				s.ack(psn)
				s.completes(qp.Success)
				s.Expect(opcode, 1)
				s.Expect(packet.RCSendOnly, 2)
			})
		}
	}

	play(t, "stale responses and those for nothing sent are ignored", setup{}, func(s *stage) {
		s.sendEach(0, 2)
		s.ack(0)
		s.completes(qp.Success)
		for _, psn := range []int{0, -5, 2, 1 << 22} {
			s.ack(psn, ACK)
			s.ack(psn, AccessError)
		}
		s.Silence()
		s.completes()
		s.ack(1)
		s.completes(qp.Success)
	})

	play(t, "any credit code and MSN will do", setup{}, func(s *stage) {
		for code := range 32 {
			s.sendEach(code, 1)
			s.ack(code, Syndrome(packet.Syndrome(code)), MSN(0xABCDEF), Set(func(f *Frame) { f.MigReq = true }))
			s.completes(qp.Success)
		}
	})
}

func TestRequesterErrors(t *testing.T) {
	for syndrome, status := range map[packet.Syndrome]qp.Status{
		packet.NAKInvalidRequest:  qp.RemoteInvalidRequest,
		packet.NAKRemoteAccess:    qp.RemoteAccessError,
		packet.NAKRemoteOperation: qp.RemoteOperationError,
	} {
		play(t, "a NAK gives "+status.String()+" and flushes the rest", setup{}, func(s *stage) {
			s.sendEach(0, 3)
			s.ack(1, Syndrome(syndrome))
			s.fails(qp.Success, status, qp.Flushed)
		})
	}

	for name, c := range map[string]struct {
		op       qp.Opcode
		response packet.Opcode
		length   int
	}{
		"a READ response to a SEND":      {qp.Send, packet.RCReadResponseOnly, 8},
		"a READ response to an atomic":   {qp.FetchAdd, packet.RCReadResponseOnly, 8},
		"an atomic's response to a READ": {qp.Read, packet.RCAtomicAcknowledge, 0},
		"a READ response that is long":   {qp.Read, packet.RCReadResponseOnly, 12},
		"a READ response that is short":  {qp.Read, packet.RCReadResponseOnly, 4},
		"a READ response without an end": {qp.Read, packet.RCReadResponseFirst, 8},
	} {
		play(t, name+" is a bad response", setup{}, func(s *stage) {
			s.post(c.op, 8)
			s.Next(moment)
			s.Inject(c.response, 0, Data(0, c.length))
			s.fails(qp.BadResponse)
		})
	}

	play(t, "a bad source is never sent and fails in its turn", setup{}, func(s *stage) {
		s.sendEach(0, 1)
		s.postWR(qp.SendWR{Op: qp.Send, SGL: []mr.Span{s.region.Span(s.region.Len(), 8)}})
		s.post(qp.Send, 8)
		s.Silence()
		s.completes()
		s.ack(0)
		s.fails(qp.Success, qp.LocalProtectionError, qp.Flushed)
	})

	play(t, "a result that cannot be stored fails", setup{access: mr.RemoteRead}, func(s *stage) {
		s.post(qp.Read, 8)
		s.Expect(packet.RCReadRequest, 0)
		s.Inject(packet.RCReadResponseOnly, 0, Data(0, 8))
		s.fails(qp.LocalProtectionError)
	})

	play(t, "a bind that fails sends nothing", setup{}, func(s *stage) {
		binding := must(s.pd.NewWindow(mr.Type2)).Binding(s.region.Span(0, 8), mr.RemoteRead)
		s.postWR(qp.SendWR{Op: qp.BindWindow, Bind: &binding})
		s.fails(qp.WindowBindError)
	})

	play(t, "a local invalidate that fails sends nothing", setup{}, func(s *stage) {
		s.postWR(qp.SendWR{Op: qp.LocalInvalidate, Invalidate: far.Key})
		s.fails(qp.LocalOperationError)
	})
}

func TestReceiverNotReady(t *testing.T) {
	for code, wait := range map[packet.Syndrome]time.Duration{0: 655360 * time.Microsecond, 1: 10 * time.Microsecond, 31: 491520 * time.Microsecond} {
		play(t, "the wait is "+wait.String()+" whatever the time-out", setup{attr: qp.Attr{Timeout: new(5 * ms)}}, func(s *stage) {
			s.sendEach(0, 1)
			s.ack(0, Syndrome(0x20|code))
			s.ExpectAfter(wait, wait, packet.RCSendOnly, 0)
		})
	}

	notReady := Syndrome(packet.RNRNAK(rnrWait))
	play(t, "RNR retries run out", setup{attr: qp.Attr{RNRRetries: new(2)}}, func(s *stage) {
		s.sendEach(0, 1)
		for range 2 {
			s.ack(0, notReady)
			s.ExpectAfter(rnrWait, rnrWait, packet.RCSendOnly, 0)
		}
		s.ack(0, notReady)
		s.fails(qp.RNRRetryExceeded)
	})

	play(t, "seven is for ever and rxe's extra NAK costs nothing", setup{attr: qp.Attr{RNRRetries: new(7), Retries: new(0)}}, func(s *stage) {
		s.sendEach(0, 2)
		for range 20 {
			s.ack(0, notReady)
			s.ack(0, SequenceError)
			s.ExpectAfter(rnrWait, rnrWait, packet.RCSendOnly, 0)
			s.Expect(packet.RCSendOnly, 1)
		}
		s.ack(1)
		s.completes(qp.Success, qp.Success)
	})

	play(t, "a WRITE with immediate resumes at its last packet", setup{}, func(s *stage) {
		s.post(qp.WriteImm, mtu+8)
		s.Expect(packet.RCWriteFirst, 0)
		s.Expect(packet.RCWriteLastImm, 1)
		s.ack(1, notReady)
		s.ExpectAfter(rnrWait, rnrWait, packet.RCWriteLastImm, 1, Data(mtu, 8))
	})
}

const rnrWait = 40960 * time.Microsecond
