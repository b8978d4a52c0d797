package conformance

import (
	"encoding/binary"
	"testing"
	"testing/synctest"
	"time"

	. "github.com/goroce/roce/conformance/internal/script" //nolint:revive // the vocabulary of timelines
	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
)

// The limits of selective repeat.
const (
	maxSpan      = 1<<16 - 1
	maxGaps      = 4096
	maxRanges    = 64
	queuedReads  = 5120
	leastReceive = 4 << 20 // bytes of receive memory, of which early packets get half
)

// canKeep reports whether eng has room for n more bytes of early packets.
func canKeep(eng *engine.Engine, n int) bool {
	synctest.Wait()
	if !eng.Keep(n, 0) {
		return false
	}
	eng.Release(n)
	return true
}

// keepsNothing requires that all the memory for early packets has been given back, once.
func (s *stage) keepsNothing() {
	s.t.Helper()
	switch share := s.eng.Limits.ReceiveMemory / 2; {
	case !canKeep(s.eng, share):
		s.t.Fatal("early packets still hold receive memory")
	case canKeep(s.eng, share+1):
		s.t.Fatal("more receive memory was released than was taken")
	}
}

func (s *stage) counts(want uint64) {
	s.t.Helper()
	synctest.Wait()
	if got := binary.NativeEndian.Uint64(s.Contents()); got != want {
		s.t.Fatalf("the word is %d, want %d", got, want)
	}
}

// injectAll injects one request for each PSN from 1 up to end, a step apart.
func (s *stage) injectAll(op packet.Opcode, end, step int, fields ...Field) {
	for psn := 1; psn < end; psn += step {
		s.Inject(op, psn, fields...)
		synctest.Wait()
	}
}

func TestLyingRequester(t *testing.T) {
	playSelective(t, "repeated early SENDs arrive once and in order", setup{}, func(s *stage) {
		for i := range 8 {
			s.PostRecv(8*i, 8)
		}
		send := func(psn int) { s.Inject(packet.RCSendOnlyImm, psn, Imm(uint32(psn)), Data(8*psn, 8)) }
		for _, psn := range []int{3, 1, 3, 2, 1} {
			send(psn)
		}
		s.Inject(packet.RCSendOnlyImm, 2, Imm(99)) // the first copy counts
		s.completes()
		s.untouched()
		for _, psn := range []int{0, 2, 0, 3} {
			send(psn)
		}
		for want := range uint32(4) {
			if c := s.NextCompletion(); c.Imm != want {
				s.t.Fatalf("message %d arrived in place %d", c.Imm, want)
			}
		}
		s.completes()
		s.holds(4 * 8)
		s.keepsNothing()
	})

	playSelective(t, "repeated early atomics take effect once and in order", setup{}, func(s *stage) {
		add := func(psn int) {
			s.Inject(packet.RCFetchAdd, psn, flagged(extended|unordered), s.memory().Word(0, 1<<psn))
		}
		for _, psn := range []int{2, 1, 2, 1} {
			add(psn)
		}
		s.lastPacket()
		s.untouched()
		add(0)
		for psn, original := range []uint64{0, 1, 3} {
			s.Expect(packet.RCAtomicAcknowledge, psn, Original(original))
		}
		s.Inject(packet.RCReadRequest, 0, flagged(extended), s.memory().Range(0, 4*mtu))
		s.lastPacket()
		add(1)
		s.Expect(packet.RCAtomicAcknowledge, 1, Original(1))
		add(3) // whose PSN the READ has taken
		s.Silence()
		s.counts(7)
	})

	for name, overlap := range map[string]struct {
		psn   int
		flags byte
	}{"an unordered READ": {1, extended | unordered}, "an early READ": {1, extended}, "a standard READ": {1, 0}} {
		playSelective(t, "requests under "+name+" never take effect", setup{}, func(s *stage) {
			s.PostRecv(8, 8)
			requests := func() {
				s.Inject(packet.RCFetchAdd, 2, s.memory().Word(0, 100))
				s.Inject(packet.RCSendOnly, 3, Data(0, 8))
				s.Inject(packet.RCFetchAdd, 4, s.memory().Word(0, 1))
			}
			requests()
			s.Inject(packet.RCReadRequest, overlap.psn, flagged(overlap.flags), s.memory().Range(0, 3*mtu))
			s.untouched()
			s.Inject(packet.RCWriteOnly, 0)
			s.counts(1)
			requests()
			s.counts(1)
			s.completes()
			s.keepsNothing()
		})
	}

	playSelective(t, "a repeated READ of the last addresses, with no key, is refused", setup{}, func(s *stage) {
		s.Inject(packet.RCReadRequest, -1, flagged(extended), Memory{Addr: 1<<64 - 8}.Range(0, 8))
		if f := s.Expect(packet.RCAcknowledge, -1); f.AETH.Syndrome != packet.NAKRemoteAccess {
			s.t.Fatalf("the answer is %v", f.AETH.Syndrome)
		}
	})

	playSelective(t, "an early SEND without a receive frees all behind it", setup{}, func(s *stage) {
		s.Inject(packet.RCSendOnly, 1)
		s.writeWord(2)
		s.lastPacket()
		s.Inject(packet.RCWriteOnly, 0)
		if f := s.Expect(packet.RCAcknowledge, 1, Payload(nil)); !f.AETH.Syndrome.IsRNR() {
			s.t.Fatalf("the answer is %v", f.AETH.Syndrome)
		}
		s.untouched()
		s.keepsNothing()
	})

	playSelective(t, "a packet beyond the span is dropped", setup{}, func(s *stage) {
		s.Inject(packet.RCWriteOnly, maxSpan-1)
		s.expectRanges(-1, maxSpan-1, maxSpan)
		s.Inject(packet.RCWriteOnly, maxSpan)
		s.Inject(packet.RCReadRequest, maxSpan, flagged(extended|unordered), s.memory().Range(0, 8))
		s.Silence()
		s.dropped(packet.DropOutOfSequence, 2)
	})

	little := setup{device: transport.Config{Limits: transport.Limits{ReceiveMemory: leastReceive}}}
	playSelective(t, "the furthest packets leave room for those before them", little, func(s *stage) {
		const beyond = leastReceive / 2 / mtu
		for _, psn := range []int{2, beyond, beyond / 2, 1} {
			s.Inject(packet.RCWriteOnly, psn, s.memory().Range(0, mtu), Data(0, mtu))
			synctest.Wait()
		}
		s.dropped(packet.DropOutOfSequence, 1)
	})

	playSelective(t, "the numbers of an early READ's responses need no room", little, func(s *stage) {
		const responses = leastReceive / mtu
		s.Inject(packet.RCReadRequest, 1, flagged(extended), s.memory().Range(0, responses*mtu))
		s.Inject(packet.RCWriteOnly, 1+responses, s.memory().Range(0, mtu), Data(0, mtu))
		s.dropped(packet.DropOutOfSequence, 0)
	})

	playSelective(t, "scattered gaps are bounded", setup{}, func(s *stage) {
		s.injectAll(packet.RCWriteOnly, 2*(maxGaps+10), 2)
		s.dropped(packet.DropOutOfSequence, 10)
		s.lastPacket()

		// A duplicate asks for all of them to be named.
		s.Inject(packet.RCWriteOnly, -1)
		if f := s.Expect(packet.RCAcknowledge, -1); len(f.Payload) != 4*maxRanges {
			s.t.Fatalf("the ACK has %d bytes of ranges", len(f.Payload))
		}
	})

	playSelective(t, "scattered unordered READs are bounded", setup{}, func(s *stage) {
		s.injectAll(packet.RCReadRequest, 2*maxGaps, 2, flagged(extended|unordered))
		if f, psn := s.lastPacket(); f.Opcode != packet.RCReadResponseOnly || psn != 2*maxGaps-1 {
			s.t.Fatalf("the last answer is %v #%d", f.Opcode, psn)
		}
		s.Inject(packet.RCReadRequest, 2*maxGaps+1, flagged(extended|unordered))
		s.expectRanges(-1, 2*maxGaps+1, 2*maxGaps+2)
	})

	playSelective(t, "the replies to extended READs are bounded", setup{}, func(s *stage) {
		s.injectAll(packet.RCReadRequest, queuedReads+10, 1, flagged(extended))
		s.lastPacket()
		s.Inject(packet.RCReadRequest, 0, flagged(extended))
		for psn := range queuedReads {
			s.Expect(packet.RCReadResponseOnly, psn)
		}
		s.dropped(packet.DropInboxFull, 1)
		s.Inject(packet.RCReadRequest, queuedReads, flagged(extended))
		if _, psn := s.lastPacket(); psn != queuedReads+9 {
			s.t.Fatalf("the last answer is #%d", psn)
		}
		s.keepsNothing()
	})
}

func TestEarlyPacketsAreReleased(t *testing.T) {
	su := setup{device: transport.Config{Limits: transport.Limits{ReceiveMemory: leastReceive}}, attr: qp.Attr{Retries: new(1)}}
	for name, end := range map[string]func(*stage){
		"by Destroy":    func(s *stage) { s.check(s.qp.Destroy()) },
		"by Close":      func(s *stage) { s.check(s.dev.Close()) },
		"by a reset":    func(s *stage) { s.check(s.qp.Modify(qp.Reset, qp.Attr{})) },
		"by ERR":        func(s *stage) { s.check(s.qp.Modify(qp.Err, qp.Attr{})) },
		"by a refusal":  func(s *stage) { s.Inject(packet.RCWriteLast, 0, Data(0, 8)) },
		"by a NAK":      func(s *stage) { s.ack(0, AccessError) },
		"after silence": func(*stage) { time.Sleep(11 * time.Second) },
	} {
		playSelective(t, name, su, func(s *stage) {
			s.post(qp.Read, 2*mtu)
			s.Inject(packet.RCReadResponseLast, 1, Data(mtu, mtu))
			const flood = leastReceive / 2 / mtu
			s.injectAll(packet.RCWriteOnly, 1+flood, 1, s.memory().Range(0, mtu), Data(0, mtu))
			if dropped := s.dev.Stats().Drops[packet.DropOutOfSequence]; dropped == 0 || dropped > flood/2 || canKeep(s.eng, 2*mtu) {
				s.t.Fatalf("%d of %d packets were dropped, want those beyond half the receive memory", dropped, flood)
			}
			s.untouched()
			end(s)
			s.keepsNothing()
		})
	}
}

func TestLyingResponder(t *testing.T) {
	tooMany := make([]uint16, 2*(maxRanges+1))
	for i := range tooMany {
		tooMany[i] = uint16(1 + i)
	}
	for name, bounds := range map[string][]uint16{
		"no ranges": {}, "half a range": {1}, "an empty range": {1, 1}, "a backward range": {2, 1},
		"the expected packet": {0, 2}, "overlapping ranges": {1, 3, 2, 3}, "descending ranges": {2, 3, 1, 2},
		"too many ranges": tooMany, "a range that ends beyond what was sent": {1, 4}, "a range far beyond": {1, 2, maxSpan - 1, maxSpan},
	} {
		playSelective(t, "an ACK with "+name+" is dropped", setup{}, func(s *stage) {
			s.sendEach(0, 4)
			s.ackRanges(0, bounds...)
			s.dropped(packet.DropBadResponse, 1)
			s.completes()
			s.Silence()
			s.ack(3)
			s.completes(qp.Success, qp.Success, qp.Success, qp.Success)
		})
	}

	play(t, "ranges before anything was sent show nothing", setup{}, func(s *stage) {
		s.ackRanges(-1, 1, 2)
		s.dropped(packet.DropBadResponse, 1)
		s.post(qp.Read, 8)
		s.expectFlags(0, packet.RCReadRequest, 0)
	})

	playSelective(t, "ranges under a PSN that was never sent are dropped", setup{}, func(s *stage) {
		s.sendEach(0, 2)
		s.ackRanges(2, 1, 2)
		s.dropped(packet.DropStaleResponse, 1)
		s.completes()
	})

	for name, renege := range map[string]func(*stage){
		"an ACK": func(s *stage) { s.ack(1) },
		"a NAK":  func(s *stage) { s.ack(2, SequenceError) },
	} {
		playSelective(t, "packets that "+name+" takes back are resent", setup{}, func(s *stage) {
			s.measure(rtt)
			s.sendEach(1, 3)
			s.SilenceFor(rtt)
			s.ackRanges(0, 1, 3)
			s.completes()
			renege(s)
			s.completes(qp.Success)
			s.ExpectAfter(0, ms, packet.RCSendOnly, 2)
			s.ExpectAfter(0, 10*ms, packet.RCSendOnly, 3)
			s.ack(3)
			s.completes(qp.Success, qp.Success)
		})
	}

	for _, op := range []qp.Opcode{qp.Send, qp.Read, qp.FetchAdd} {
		playSelective(t, "ranges alone neither complete a "+op.String()+" nor keep it alive", setup{}, func(s *stage) {
			s.measure(rtt)
			for range 3 {
				s.post(op, 8)
			}
			for start := time.Now(); s.qp.State() != qp.Err; time.Sleep(50 * ms) {
				if time.Since(start) > time.Minute {
					s.t.Fatal("the requests hang")
				}
				s.ackRanges(0, 1, 3)
			}
			s.completes(qp.RetryExceeded, qp.Flushed, qp.Flushed)
		})
	}

	playSelective(t, "an early response of the wrong size fails its READ in turn", setup{}, func(s *stage) {
		s.post(qp.Read, 8)
		s.post(qp.Read, 8)
		s.post(qp.Read, 8)
		s.Inject(packet.RCReadResponseOnly, 2, Data(0, 8))
		s.Inject(packet.RCReadResponseOnly, 1, Data(0, 16))
		s.completes()
		s.Inject(packet.RCReadResponseOnly, 0, Data(0, 8))
		s.completes(qp.Success, qp.BadResponse, qp.Flushed)
		s.keepsNothing()
	})
}
