package congestion

import (
	"testing"
	"time"
)

const (
	packet = 1024
	ms     = time.Millisecond
)

// A bottleneck runs a controller a round at a time. Package conformance/links has the tests with packets.
type bottleneck struct {
	*Controller
	now  time.Duration
	rate Rate
	rtt  time.Duration
	loss float64 // by chance
}

func newBottleneck() *bottleneck {
	b := &bottleneck{Controller: New(2<<20, 0), rate: 10e6, rtt: 20 * ms}
	b.Packet = packet
	return b
}

// round sends what the window and the pace allow, and returns the share of the rate that has used.
func (b *bottleneck) round(marked bool) float64 {
	n := b.Window
	if b.Pace > 0 {
		n = min(n, b.Pace.BytesIn(b.rtt))
	}
	n = max(n, packet)
	sent, took, lost := b.now, max(b.rtt, b.rate.TimeFor(n)), int(b.loss*float64(n))
	b.now += took
	s := Signals{Delivered: n - lost, NewestSent: sent, Lost: lost, LostSent: sent, Sample: took, Timed: true, Marked: marked}
	b.Update(&s, 0, took, b.now)
	return float64(RateOf(n, took) / b.rate)
}

// run returns the mean share of the rounds in d.
func (b *bottleneck) run(d time.Duration) float64 {
	sum, rounds := 0.0, 0.0
	for end := b.now + d; b.now < end; rounds++ {
		sum += b.round(false)
	}
	return sum / rounds
}

func TestNothingLearnedIsKept(t *testing.T) {
	for name, change := range map[string]func(*bottleneck){
		"a faster link":            func(b *bottleneck) { b.rate *= 100 },
		"a slower link":            func(b *bottleneck) { b.rate /= 100 },
		"a longer path":            func(b *bottleneck) { b.rtt *= 5 },
		"a shorter path":           func(b *bottleneck) { b.rtt /= 5 },
		"a longer path, with loss": func(b *bottleneck) { b.rtt, b.loss = b.rtt*6/5, 0.01 },
		"heavy loss that has passed": func(b *bottleneck) {
			b.loss = 0.5
			b.run(time.Minute)
			b.loss = 0
		},
		"marks that have passed": func(b *bottleneck) {
			for range 100 {
				b.round(true)
			}
		},
	} {
		b := newBottleneck()
		b.run(10 * time.Second)
		change(b)
		b.run(15 * time.Second)
		if share := b.run(10 * time.Second); share < 0.9 || b.Rate() > 1.1*b.rate || b.LeastRTT() != b.rtt {
			t.Errorf("%s: it uses %.2f of the rate, and estimates %.3g bytes/s and %v", name, share, b.Rate(), b.LeastRTT())
		}
	}
}

func TestAWindowOfLessThanAPacketIsPacedOnAnyPath(t *testing.T) {
	b := newBottleneck()
	b.rtt = ms / 10
	if b.run(time.Second); b.Pace != 0 {
		t.Errorf("a short path is paced at %v", b.Pace)
	}
	for range 100 {
		b.round(true)
	}
	if b.Window != packet/leastShare || b.Pace == 0 {
		t.Errorf("the window is %d, and the pace %v", b.Window, b.Pace)
	}
}

func TestIdleSendersKeepTheirRate(t *testing.T) {
	b := newBottleneck()
	b.run(2 * time.Second)
	rate, window := b.Rate(), b.Window
	for range 100 {
		b.now += time.Second
		b.NoteIdle(b.now)
		b.Update(&Signals{Delivered: packet, NewestSent: b.now, Sample: b.rtt, Timed: true}, 0, b.rtt, b.now+b.rtt)
		if b.Rate() != rate || b.Window != window {
			t.Fatalf("the rate has gone from %v to %v, and the window from %d to %d", rate, b.Rate(), window, b.Window)
		}
	}
}

// Losses that leave no sample of the round trip show no queue, so nothing else would contradict the pipe.
func TestARateThatHasCollapsedIsForgottenAtOnce(t *testing.T) {
	b := newBottleneck()
	b.run(2 * time.Second)
	for range 2 {
		sent := b.now
		b.now += b.rtt
		b.Update(&Signals{Delivered: packet, NewestSent: sent, Lost: b.Window - packet, LostSent: sent}, 0, b.rtt, b.now)
	}
	if b.Window > initialWindow || b.Rate() != RateOf(packet, b.rtt) {
		t.Errorf("the window is %d, and the rate %v", b.Window, b.Rate())
	}
	b.run(50 * b.rtt)
	if share := b.run(time.Second); share < 0.9 {
		t.Errorf("50 rounds after the link has come back, it uses %.2f of the rate", share)
	}
}

// Copies of the first packets end rounds within microseconds of each other, and give no sample.
func TestRoundsBeforeTheFirstSampleDoNotEndStartup(t *testing.T) {
	b := newBottleneck()
	for range 3 {
		sent := b.now
		b.now += ms
		b.Update(&Signals{Delivered: 4 * packet, NewestSent: sent}, 0, b.rtt, b.now)
	}
	b.rate *= 10
	b.run(12 * b.rtt)
	if b.Rate() < 0.9*b.rate {
		t.Errorf("after 12 rounds it has found %.2f of the rate", b.Rate()/b.rate)
	}
}

func TestAShortPathsBoundRisesOnlyWhileItIsUsed(t *testing.T) {
	b := newBottleneck()
	b.rate, b.rtt = 100e6, ms/10
	b.run(10 * ms)
	b.round(true)
	b.run(time.Second)
	if b.bound.bytes > 10*b.target(b.now) {
		t.Errorf("the bound has risen to %d beside a window of %d", b.bound.bytes, b.Window)
	}
}
