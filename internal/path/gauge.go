package path

import (
	"time"

	"github.com/goroce/roce/internal/hello"
	"github.com/goroce/roce/internal/link"
)

// A Gauge settles the path MTU for one attempt to connect, from its path's survey. Only one
// goroutine may use it.
type Gauge struct {
	path      *Path
	envelope  link.Envelope
	offeredAt time.Duration
	settled   int // the gauge stands by this, even if the survey forgets it meanwhile
}

// NewGauge returns a gauge for the path that e leads along. The caller closes it.
func (t *Table) NewGauge(e link.Envelope) *Gauge {
	return &Gauge{path: t.open(peerOf(e)), envelope: e}
}

// Close lets go of the path.
func (g *Gauge) Close() { g.path.table.release(g.path) }

// Offer returns the path MTU to ask for, up to most, and never waits. If that is only a
// guess, a probe has left and the request should follow it at once.
func (g *Gauge) Offer(most int) (mtu int, probed bool) {
	p, s := g.path, &g.path.survey
	if !p.table.cfg.Extensions || most <= g.settled {
		return most, false
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	now := p.now()
	g.offeredAt, g.settled = now, s.settled(most, now)
	switch {
	case g.settled != 0:
		return g.settled, false
	case now < s.standardUntil:
		return most, false
	case s.sent.at(now) != most:
		// The lock is kept, or the request of another gauge could overtake the probe.
		s.sent = sighting{most, now + shareTime}
		p.sendHello(g.envelope, hello.Message{Token: s.nextToken(p.table.cfg.Random), Len: hello.ProbeLen(most)})
	}
	return most, true
}

// Settle returns the path MTU to use, up to most, with a peer that answers probes. If that
// is not known yet it returns a channel instead: call it again when that is closed.
func (g *Gauge) Settle(most int) (mtu int, retry <-chan struct{}) {
	p, s := g.path, &g.path.survey
	if !p.table.cfg.Extensions || most <= g.settled {
		return most, nil
	}
	s.mu.Lock()
	now := p.now()
	g.settled = s.settled(most, now)
	if g.settled == 0 && s.search == nil {
		return 0, p.beginSearch(g.envelope, most, now-g.offeredAt)
	}
	defer s.mu.Unlock()
	if g.settled == 0 {
		return 0, s.search.done
	}
	return g.settled, nil
}

// Doubt forgets which sizes have passed, so that Settle probes again.
func (g *Gauge) Doubt() {
	s := &g.path.survey
	s.mu.Lock()
	defer s.mu.Unlock()
	g.offeredAt, s.passes, s.limit = g.path.now(), sighting{}, sighting{}
}

// IsProven reports whether a lower result of Settle rests on answers to short packets, and is not
// just the guess for a peer that is silent.
func (g *Gauge) IsProven() bool {
	s := &g.path.survey
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.limit.at(g.path.now()+surveyTime) != 0
}

// NoteStandard tells that the peer answers no probes, so that the next requests go without.
func (g *Gauge) NoteStandard() {
	s := &g.path.survey
	s.mu.Lock()
	defer s.mu.Unlock()
	s.standardUntil = g.path.now() + surveyTime
}
