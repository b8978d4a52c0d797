package protocol

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/goroce/roce/internal/packing"
	"github.com/goroce/roce/internal/selective"
	"github.com/goroce/roce/internal/verbs"
	"github.com/goroce/roce/packet"
)

func wantSuccess(t *testing.T, e *end) {
	t.Helper()
	if i := slices.IndexFunc(e.done, func(err *Error) bool { return err != nil }); i >= 0 {
		t.Fatalf("request %d failed: %+v", i, e.done[i])
	}
	if len(e.done) != len(e.requests) {
		t.Fatalf("%d of %d requests completed", len(e.done), len(e.requests))
	}
}

func TestWhatALostPacketCosts(t *testing.T) {
	const packets, lostOne = 40, 10
	for name, want := range map[string]struct{ resent, naks uint64 }{"go-back-N": {packets - lostOne, 1}, "selective repeat": {1, 0}} {
		p := newPair(recoveries[name])
		p.dropOnce(p.a, lostOne)
		p.a.post(Request{Opcode: packet.RCWriteOnly, Length: packets * mtu})
		p.run()
		wantSuccess(t, p.a)
		if resent, naks := p.a.counts[verbs.Retransmitted], p.b.counts[verbs.NAKsSent]; resent != want.resent || naks != want.naks || p.now != 4*delay {
			t.Errorf("%s: %d packets were resent after %d NAKs in %v, want %+v in two round trips", name, resent, naks, p.now, want)
		}
	}
}

func TestAProbeRepairsALostTail(t *testing.T) {
	for name, way := range recoveries {
		p := newPair(way)
		p.dropOnce(p.a, 0)
		p.a.post(Request{Opcode: packet.RCWriteOnly})
		p.run()
		wantSuccess(t, p.a)
		if c := p.a.counts; c[verbs.Probes] != 1 || c[verbs.Timeouts] != 0 || p.now > 2*time.Millisecond {
			t.Errorf("%s: it took %v, with %d probes and %d time-outs", name, p.now, c[verbs.Probes], c[verbs.Timeouts])
		}
	}
}

func TestSilenceSpendsTheRetries(t *testing.T) {
	p := newPair(goBackN{})
	p.drop = func(*end, *packet.Packet) bool { return true }
	p.a.post(Request{Opcode: packet.RCWriteOnly})
	p.a.post(Request{Opcode: packet.RCWriteOnly})
	p.run()
	if done := p.a.done; len(done) != 2 || done[0].Status != RetryExceeded || done[1].Status != Flushed || p.now.Round(time.Second/10) != 8*time.Second {
		t.Errorf("got %+v after %v, want a failure and a flush after eight time-outs", done, p.now)
	}
}

func TestProbesGoOnBetweenTimeOutsThatAreShorterThanTheBackoff(t *testing.T) {
	p := newPair(selectiveRepeat{})
	p.a.FixedTimeout, p.a.Requester.probe.backoff = true, 2*p.a.Timeout
	p.drop = func(*end, *packet.Packet) bool { return p.a.counts[verbs.Probes] < 10 }
	p.a.post(Request{Opcode: packet.RCWriteOnly})
	p.run()
	wantSuccess(t, p.a)
}

func TestOneResendSpendsOneRetry(t *testing.T) {
	p := newPair(goBackN{})
	p.a.Retries = 1
	p.a.post(Request{Opcode: packet.RCWriteOnly, Length: 20 * mtu})
	p.b.receive(p.a.send()[1:]...)
	p.wait(p.a.Timeout)
	p.a.Expire()
	p.a.receive(p.b.send()...) // the NAK, while the resend still waits for the path
	p.run()
	if wantSuccess(t, p.a); p.a.counts[verbs.NAKsReceived] != 1 || p.a.counts[verbs.Timeouts] != 1 {
		t.Errorf("the counts are %v, want one NAK and one time-out", p.a.counts)
	}
}

func TestAnAtomicRunsOnce(t *testing.T) {
	p := newPair(goBackN{})
	p.dropOnce(p.b, 0)
	p.a.post(Request{Opcode: packet.RCFetchAdd, Length: WordSize, SwapAdd: 5})
	p.run()
	if wantSuccess(t, p.a); p.b.memory[0] != 6 || !slices.Contains(p.a.memory[:WordSize], 1) {
		t.Errorf("the word is %d, and the result %v", p.b.memory[0], p.a.memory[:WordSize])
	}
}

func TestAReceiverThatIsNotReadyIsTriedAsOftenAsAsked(t *testing.T) {
	p := newPair(goBackN{})
	p.a.RNRRetries = 2
	p.a.post(Request{Opcode: packet.RCSendOnly})
	p.run()
	if naks := p.b.counts[verbs.RNRNAKsSent]; p.a.done[0].Status != RNRRetryExceeded || naks != 3 || p.now < 2*p.b.RNRDelay {
		t.Errorf("got %+v after %d NAKs and %v", p.a.done[0], naks, p.now)
	}
}

func TestHowLongAnACKWaits(t *testing.T) {
	for name, c := range map[string]struct {
		agreed   bool
		replied  time.Duration // after the message before
		coarse   bool
		wantWait time.Duration
	}{
		"asked for":                    {replied: replyTime},
		"asked for, in a ping-pong":    {wantWait: replyTime},
		"the same, with coarse timers": {coarse: true},
		"delayed by agreement":         {agreed: true, replied: replyTime, coarse: true, wantWait: ackDelay},
	} {
		p := newPair(goBackN{})
		p.a.DelayedACK, p.b.DelayedACK = c.agreed, c.agreed
		exchange := func() {
			p.a.post(Request{Opcode: packet.RCWriteOnly})
			p.b.receive(p.a.send()...)
		}
		exchange()
		p.a.receive(p.b.send()...) // which times the path
		p.wait(c.replied)
		p.b.post(Request{Opcode: packet.RCWriteOnly})
		p.a.receive(p.b.send()...)
		exchange()
		began := p.now
		for !p.b.Responder.ACKIsDue(false, !c.coarse) {
			p.wait(micro)
		}
		if p.now-began != c.wantWait {
			t.Errorf("%s: the ACK waited for %v, want %v", name, p.now-began, c.wantWait)
		}
	}
}

func TestRepliesThatWaitAreBounded(t *testing.T) {
	p := newPair(selectiveRepeat{})
	p.a.post(Request{Opcode: packet.RCReadRequest})
	extended := p.a.send()[0]
	p.b.receive(extended)
	for range 2 * maxReplies {
		standard := decode(extended)
		standard.PSN, _ = p.b.Responder.Expected()
		p.b.receive(standard.Append(nil))
	}
	if n := p.b.Responder.replies.pending.Len(); n > maxReplies {
		t.Errorf("%d replies wait", n)
	}
}

func TestRandomLossChangesNoResult(t *testing.T) {
	for name, way := range recoveries {
		for seed := range uint64(50) {
			random, p := rand.New(rand.NewPCG(seed, 0)), newPair(way)
			p.drop = func(*end, *packet.Packet) bool { return random.Float64() < 0.05 }
			for _, e := range []*end{p.a, p.b} {
				_, _ = rand.NewChaCha8([32]byte{byte(seed), e.memory[0]}).Read(e.memory) // never fails
			}
			want := bytes.Clone(p.a.memory)
			for at := 0; at < len(want); {
				w := Request{Opcode: packet.RCWriteOnly, Addr: uint64(at), Length: uint32(min(len(want)-at, random.IntN(8*mtu)))}
				if random.IntN(2) == 0 {
					w.Opcode = packet.RCReadRequest
					copy(want[at:][:w.Length], p.b.memory[at:])
				}
				p.a.post(w)
				at += int(w.Length)
			}
			p.run()
			if wantSuccess(t, p.a); !bytes.Equal(p.a.memory, want) || !bytes.Equal(p.b.memory, want) || p.a.kept+p.b.kept != 0 {
				t.Fatalf("%s, seed %d: the memories differ, or %d bytes are still kept", name, seed, p.a.kept+p.b.kept)
			}
		}
	}
}

// A response that overtook the others would make the requester take them all for lost.
func TestARepeatedReadWaitsForTheRepliesBeforeIt(t *testing.T) {
	p := newPair(selectiveRepeat{})
	p.a.post(Request{Opcode: packet.RCReadRequest})
	p.a.post(Request{Opcode: packet.RCReadRequest})
	requests := p.a.send()
	p.b.receive(requests[0], requests[1], requests[0])
	var order []int
	for _, response := range p.b.send() {
		order = append(order, decode(response).PSN.Sub(p.a.SendPSN))
	}
	if !slices.Equal(order, []int{0, 1, 0}) {
		t.Errorf("the responses left in the order %v", order)
	}
}

func TestAShortFirstPacketDoesNotVouchForThePathMTU(t *testing.T) {
	p := newPair(selectiveRepeat{})
	p.a.MTU, p.b.MTU, p.a.spare = 4096, 4096, 1000
	p.a.UsePacking()
	p.drop = func(_ *end, p *packet.Packet) bool { return len(p.Payload) > 1400 }
	p.a.post(Request{Opcode: packet.RCWriteOnly, Length: 3 * 4096})
	p.run()
	if err := p.a.done[0]; err == nil || !strings.Contains(err.Cause.Error(), "too small an MTU") {
		t.Errorf("got %+v, want a hint at the MTU", err)
	}
}

func TestAReadWithASkewThatWasAnsweredEarlyOutlastsWindDown(t *testing.T) {
	const skew = 32
	b := newPair(selectiveRepeat{}).b
	ask := func(psn, from, to, skew int) {
		var p packet.Packet
		p.Opcode, p.PSN, p.RETH.Addr, p.RETH.Length = packet.RCReadRequest, b.SendPSN.Add(psn), uint64(from), uint32(to-from)
		if skew > 0 {
			p.Payload = make([]byte, packing.SkewLen)
			packing.PutSkew(p.Payload, skew)
		}
		datagram := p.Append(nil)
		(selective.Extended | selective.Unordered).Set(datagram)
		b.receive(datagram)
	}
	ask(1, mtu, 3*mtu-skew, skew) // the first piece of the second READ
	ask(0, 0, mtu, 0)
	b.Responder.WindDown()
	ask(3, 3*mtu-skew, 4*mtu, 0)
	if _, expected := b.Responder.Expected(); expected != 5 {
		t.Errorf("packet %d is expected, so the second piece was refused", expected)
	}
}
