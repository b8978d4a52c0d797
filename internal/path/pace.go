package path

import (
	"time"

	"github.com/goroce/roce/internal/congestion"
	"github.com/goroce/roce/internal/sched"
)

// A pacer spreads a path's packets over time. Whatever is granted pushes back the time of
// the next grant, and a grant that comes late is larger, so the rate holds even though
// timers are coarse.
type pacer struct {
	due      time.Duration // when the next grant may be made
	timer    sched.Timer   // runs resume while flows wait for that
	timerSet bool
	timerDue time.Duration

	// What a late grant had to leave out, to keep its burst short, is made up as deliveries make room.
	owed       time.Duration
	answeredAt time.Duration
}

// paced returns how much the pace allows a flow now. Once it allows anything it allows the
// least that the flow can use, and makes up for that afterwards. Requests that are smaller
// than a packet may run ahead by a quantum, so that they can share a send.
func (p *Path) paced(s *share, now time.Duration) int {
	switch c, early := p.cc, p.pacer.due-now; {
	case c.Pace == 0:
		return MaxWindow
	case early <= 0:
		return max(s.least, min(c.Quantum+c.Pace.BytesIn(min(-early, congestion.TimerSlack)), c.Burst))
	case s.want < c.Packet && early < c.Pace.TimeFor(congestion.MaxQuantum):
		return max(0, s.want)
	}
	return 0
}

// spend charges n bytes to the pace. A negative n gives back what was not used.
func (p *Path) spend(s *share, n int, now time.Duration) {
	if c := p.cc; c.Pace > 0 {
		credit := min(congestion.TimerSlack, c.Pace.TimeFor(max(0, c.Burst-max(c.Quantum, s.least))))
		from := max(p.pacer.due, now-credit)
		p.pacer.owed = min(p.pacer.owed+from-p.pacer.due, congestion.TimerSlack-credit)
		p.pacer.due = from + c.Pace.TimeFor(n)
	}
}

// catchUp lets as much be sent as was just delivered, if that is more than the pace allows and it is owed.
// Such a burst makes no queue.
func (p *Path) catchUp(delivered int, now time.Duration) {
	pacer := &p.pacer
	if pacer.owed > 0 && p.cc.Pace > 0 {
		repaid := min(pacer.owed, max(0, p.cc.Pace.TimeFor(delivered)-(now-pacer.answeredAt)))
		pacer.due, pacer.owed = pacer.due-repaid, pacer.owed-repaid
	}
	pacer.answeredAt = now
}

// awaitPace has the waiting flows served when the next grant is due.
func (p *Path) awaitPace(now time.Duration) {
	pacer := &p.pacer
	if pacer.timerSet && pacer.timerDue <= pacer.due { // which moves up when a grant is given back
		return
	}
	pacer.timerSet, pacer.timerDue = true, pacer.due
	if pacer.timer == nil {
		pacer.timer = p.device.Clock.AfterFunc(pacer.due-now, p.resume)
	} else {
		pacer.timer.Reset(pacer.due - now)
	}
}

func (p *Path) resume() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.pacer.timerSet = false
	p.serve(nil, p.now())
}
