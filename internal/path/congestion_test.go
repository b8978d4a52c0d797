package path

import (
	"testing"
	"time"
)

func TestOutlyingRoundTrips(t *testing.T) {
	const usual, long = 100 * time.Microsecond, 10 * time.Millisecond
	a, b := &Flow{report: Report{Want: 1, InFlight: 1}}, new(Flow) // a has more to send than it may
	lone := &Flow{report: Report{Want: MinWeight}}                 // whose caller has posted again on hearing of the last answer
	type sample struct {
		from *Flow
		took time.Duration
	}
	for name, c := range map[string]struct {
		samples []sample
		counted bool
	}{
		"one flow's beside another's usual ones":     {[]sample{{a, long}, {a, long}, {b, usual}, {a, long}, {a, long}, {b, usual}}, false},
		"two flows'":                                 {[]sample{{a, long}, {b, long}}, true},
		"those of a flow with little to send":        {[]sample{{b, long}, {b, long}, {b, long}, {b, long}}, false},
		"those of a flow with one request at a time": {[]sample{{lone, long}, {lone, long}, {lone, long}, {lone, long}}, false},
		"a busy flow's while the other is idle":      {[]sample{{a, long}, {a, long}, {a, long}, {a, long}}, true},
	} {
		p := &Path{control: control{reliable: 2}}
		p.addSample(a, usual)
		for _, s := range c.samples {
			p.addSample(s.from, s.took)
		}
		if counted := p.rtt.Smoothed > usual; counted != c.counted {
			t.Errorf("%s: the estimate is %v", name, p.rtt.Smoothed)
		}
	}
}
