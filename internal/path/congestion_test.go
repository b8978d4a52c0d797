package path

import (
	"testing"
	"time"
)

func TestOnlyACutForLossIsTakenBack(t *testing.T) {
	const rtt = 2 * time.Millisecond
	for name, c := range map[string]struct {
		cut     func(*bbr, *signals)
		resumed bool
	}{
		"loss": {func(b *bbr, s *signals) { b.backOff(s, 0) }, true},
		"a CNP": {func(b *bbr, s *signals) {
			s.Marked = true
			b.update(s)
		}, false},
	} {
		b := newBBR(host{packet: MaxMTU, room: 2 << 20}, 0)
		s := signals{Now: rtt, RTT: RTT{Smoothed: rtt, Least: rtt}}
		s.News = News{Delivered: 4 * MaxMTU, Timed: true, TimedFull: true, Sample: rtt}
		b.update(&s)
		s.Now, s.News = s.Now+1, News{}
		c.cut(b, &s)
		s.Now, s.News = s.Now+1, News{Delivered: MaxMTU, Found: MaxMTU}
		b.update(&s)
		if resumed := b.phase == startingUp; resumed != c.resumed {
			t.Errorf("after %s and a packet that has turned up, the limit is %d", name, b.limit.bytes)
		}
	}
}

func TestOutlyingRoundTrips(t *testing.T) {
	const usual, long = 100 * time.Microsecond, 10 * time.Millisecond
	a, b := &Flow{report: Report{Want: 1}}, new(Flow) // a has more to send than it may
	type sample struct {
		from *Flow
		took time.Duration
	}
	for name, c := range map[string]struct {
		samples []sample
		counted bool
	}{
		"one flow's beside another's usual ones": {[]sample{{a, long}, {a, long}, {b, usual}, {a, long}, {a, long}, {b, usual}}, false},
		"two flows'":                             {[]sample{{a, long}, {b, long}}, true},
		"those of a flow with little to send":    {[]sample{{b, long}, {b, long}, {b, long}, {b, long}}, false},
		"a busy flow's while the other is idle":  {[]sample{{a, long}, {a, long}, {a, long}, {a, long}}, true},
	} {
		p := &Path{congestion: congestion{reliable: 2}}
		p.addSample(a, usual)
		for _, s := range c.samples {
			p.addSample(s.from, s.took)
		}
		if counted := p.rtt.Smoothed > usual; counted != c.counted {
			t.Errorf("%s: the estimate is %v", name, p.rtt.Smoothed)
		}
	}
}
