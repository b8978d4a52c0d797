package path

import "time"

// A flow stalls when its peer's queue pair is stuck or gone, or when its own step waits
// for the application. In the last case it cannot give back its part of the window
// itself, so the path watches over all of them with a timer. The functions here need
// the path's lock, except for checkStalls.

// watchStalls runs the timer while any flow waits.
func (p *Path) watchStalls() {
	if p.waiting.len == 0 || p.timerSet {
		return
	}
	p.timerSet = true
	if p.timer == nil {
		p.timer = p.device.Clock.AfterFunc(p.checkInterval(), p.checkStalls)
	} else {
		p.timer.Reset(p.checkInterval())
	}
}

// checkInterval is about two round trips of the empty path. The present round trip would
// be too long, since it is the stalled flow that filled the queues.
func (p *Path) checkInterval() time.Duration { return max(minProbeTimeout, 2*p.cc.LeastRTT()) }

// checkStalls hands on the part of the window that stalled flows hold.
func (p *Path) checkStalls() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.timerSet = false
	if p.waiting.len == 0 {
		return
	}
	now := p.now()
	for f := range p.holding.all() {
		// The network keeps packets in order, more or less. So a flow's have left it if a
		// later one has arrived. Without such proof we wait much longer.
		s := &f.share
		overtaken := p.proven-s.grantedAt >= minProbeTimeout && now-s.movedAt >= minProbeTimeout
		if overtaken || now-s.movedAt >= max(minStall, 4*p.rtt.probeTimeout()) {
			p.releaseShare(f)
		}
	}
	p.serve(nil, now)
	if oldest := p.holding.first(); oldest != nil && now-max(p.answeredAt, oldest.share.movedAt) >= p.checkInterval() {
		p.probe(now)
	}
	p.watchStalls()
}

func (p *Path) releaseShare(f *Flow) {
	s := &f.share
	p.charged -= s.charged
	p.priority -= s.priority
	s.released += s.charged + s.priority
	s.charged, s.priority = 0, 0
	p.holding.remove(&s.holding)
}

// probe lets one waiting flow send one packet beyond the window. An answer to that
// shows that only some flows have stalled, and not the whole peer.
func (p *Path) probe(now time.Duration) {
	for f := range p.waiting.all() {
		if p.probing {
			return
		}
		p.probing = p.start(f, now)
	}
}

// startAllWaiting follows a time-out on a silent path. The peer may be dead, and the
// waiting flows' own time-outs run only once they have sent something.
func (p *Path) startAllWaiting(now time.Duration) {
	for f := range p.waiting.all() {
		p.start(f, now)
	}
}

// start lets f send one packet if it has none in flight, and reports whether it did.
// One byte is enough for that; see [Turn.Fits].
func (p *Path) start(f *Flow, now time.Duration) bool {
	if f.share.inFlight > 0 {
		return false
	}
	p.give(f, 1, now)
	f.waker.Wake(f.share.want)
	return true
}
