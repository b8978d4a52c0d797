package peer

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/goroce/roce/internal/hello"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/path"
)

// This file finds the largest path MTU that passes both ways, without ICMP. A probe is a question that is as
// long as the longest packet at some path MTU, and so is its answer.
//
// One probe goes ahead of a handshake, and on a clean path that is all. If it is lost, a search sends rounds
// of probes, one of each size that is in doubt, and then a short question. Only a round whose short question is
// answered counts against a size.

const (
	// What has passed, or the news that a peer is standard, is believed for passTime. A limit takes a search
	// to find again, and is believed for limitTime.
	passTime  = time.Minute
	limitTime = 10 * time.Minute

	// Handshakes that begin within shareTime of a probe share it. The peer remembers it for arrivalTime, which
	// covers the first repeats of their requests.
	shareTime   = 100 * time.Millisecond
	arrivalTime = 10 * time.Second

	// failuresToBelieve is how often a size must fail. If a tenth of the packets are lost each way, one that
	// passes fails so often in one search of 20,000.
	failuresToBelieve = 6

	// roundGap keeps one burst of loss from spoiling all the rounds on a short path.
	roundGap = 5 * time.Millisecond

	// A round without an answer is followed by the next after about a round trip.
	leastRoundTime, mostRoundTime = 2 * roundGap, 500 * time.Millisecond

	// searchTime ends a search well before the peer stops waiting for the handshake's end.
	searchTime = 5 * time.Second

	// safeMTU is taken if a search has learned nothing. It fits the least link MTU of IPv6.
	safeMTU = 1024
)

// A timedMTU is an MTU that is believed for a while.
type timedMTU struct {
	mtu   int
	until time.Duration
}

// at returns the MTU, or 0 if it is no longer believed.
func (t timedMTU) at(now time.Duration) int {
	if now >= t.until {
		return 0
	}
	return t.mtu
}

// raise takes an MTU for lifetime from now, unless a larger one is still believed.
func (t *timedMTU) raise(mtu int, now, lifetime time.Duration) {
	if mtu >= t.at(now) {
		*t = timedMTU{mtu, now + lifetime}
	}
}

// pathMTU is the part of a peer that this file keeps.
type pathMTU struct {
	passes        timedMTU // both ways
	limit         timedMTU // nothing larger does
	sent          timedMTU // ahead of a handshake
	arrived       timedMTU // from the peer
	standardUntil time.Duration
	search        *search // nil unless one is under way
}

// A search looks for the largest path MTU up to most that passes.
type search struct {
	most, best int // the second is the largest that has passed during the search
	roundTime  time.Duration
	rounds     []serial // that were sent after the latest whose short question was answered
	failures   int
	waiters    int
	done       chan struct{}
}

// knownMTU returns the path MTU to use, up to most, or 0 if that is not known.
func (p *Peer) knownMTU(most int) int {
	if !p.table.cfg.Extensions || most <= max(path.MinMTU, p.passes.at(p.now())) {
		return most
	}
	return min(most, p.limit.at(p.now()))
}

// forgetMTU follows whatever contradicts what is known, so that the next handshake probes again.
func (p *Peer) forgetMTU() { p.pathMTU = pathMTU{arrived: p.arrived, search: p.search} }

// An Offer is the path MTU for a handshake to ask for.
type Offer struct {
	MTU    int
	Known  bool // otherwise it is a guess, which [Peer.FindMTU] checks if the peer turns out to have extensions
	Probed bool // a probe of that size has left, and the request should follow it at once
}

// OfferMTU returns the path MTU to ask for, up to most. It does not wait for the peer.
func (p *Peer) OfferMTU(route link.Envelope, most int) Offer {
	p.offering.Lock() // or another handshake's request could overtake the probe that it shares
	defer p.offering.Unlock()
	p.mu.Lock()
	defer p.unlock()
	switch mtu, now := p.knownMTU(most), p.now(); {
	case mtu != 0:
		return Offer{MTU: mtu, Known: true}
	case now < p.standardUntil:
		return Offer{MTU: most}
	case p.sent.at(now) != most:
		p.sent = timedMTU{most, now + shareTime}
		p.put(p.ask(), route, hello.ProbeLen(most))
	}
	return Offer{MTU: most, Probed: true}
}

// NoteStandard tells that the peer answers no probes, so that the next requests go without.
func (p *Peer) NoteStandard() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.standardUntil = p.now() + passTime
}

// ProbeCame reports whether a probe for a path MTU, or a longer one, has lately come from where a route leads.
func (t *Table) ProbeCame(route link.Envelope, mtu int) bool {
	p := t.Open(route)
	defer p.Release()
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.arrived.at(p.now()) >= mtu
}

// FindMTU returns the path MTU to use, up to most, with a peer that answers probes and is about a round trip
// away. If that is not known it searches, and returns 0 if ctx ends, stop is closed or the table closes first.
func (p *Peer) FindMTU(ctx context.Context, stop <-chan struct{}, route link.Envelope, most int, roundTrip time.Duration) int {
	p.mu.Lock()
	defer p.mu.Unlock()
	for stopped := false; !stopped && p.knownMTU(most) == 0; {
		if p.search == nil {
			p.beginSearch(route, most, min(max(roundTrip, leastRoundTime), mostRoundTime))
		}
		s := p.search
		s.waiters++
		p.unlock()
		stopped = true
		select {
		case <-s.done:
			stopped = false
		case <-ctx.Done():
		case <-stop:
		case <-p.table.closed.Done():
		}
		p.mu.Lock()
		if s.waiters--; s.waiters == 0 && p.search == s {
			p.endSearch()
		}
	}
	return p.knownMTU(most)
}

func (p *Peer) beginSearch(route link.Envelope, most int, roundTime time.Duration) {
	s := &search{most: most, roundTime: roundTime, done: make(chan struct{})}
	p.search, p.route = s, route
	p.askAndRepeatAfter(roundTime)
	p.table.Clock.AfterFunc(searchTime, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		if p.search == s {
			p.limit = timedMTU{cmp.Or(s.best, safeMTU), p.now() + passTime}
			p.endSearch()
		}
	})
}

func (p *Peer) endSearch() {
	close(p.search.done)
	p.search = nil
}

// putProbes makes a question a round of the search. The longest probe goes first, since its answer ends that.
func (p *Peer) putProbes(n serial) {
	s := p.search
	s.rounds = append(s.rounds, n)
	for mtu := s.most; mtu > max(s.best, path.MinMTU); mtu /= 2 {
		p.put(n, p.route, hello.ProbeLen(mtu))
	}
}

// notePassed takes the path MTU that the answer to a question proves, which is 0 for a short one.
func (p *Peer) notePassed(n serial, mtu int) {
	p.standardUntil = 0
	if p.passes.raise(mtu, p.now(), passTime); mtu > p.limit.mtu {
		p.limit = timedMTU{}
	}
	switch s := p.search; {
	case s == nil:
	case mtu >= s.most:
		p.endSearch()
	case mtu != 0:
		s.best = max(s.best, mtu)
	case slices.Contains(s.rounds, n):
		s.rounds, p.interval = s.rounds[slices.Index(s.rounds, n)+1:], s.roundTime/repeatFactor
		if s.failures++; s.failures == failuresToBelieve {
			p.limit = timedMTU{max(s.best, path.MinMTU), p.now() + limitTime}
			p.endSearch()
		} else if len(s.rounds) == 0 {
			p.repeater.Reset(roundGap)
		}
	}
}
