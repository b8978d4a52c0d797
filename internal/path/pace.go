package path

import (
	"sync/atomic"
	"time"

	"github.com/goroce/roce/internal/sched"
)

const (
	// maxQuantum is the most that a paced path sends at one time while its timer keeps up.
	// It fits the shallowest queues that switches have.
	maxQuantum = 16 << 10

	// coarseSlack is how late a timer of Go's runtime may be, which an idle process sleeps
	// for in whole milliseconds.
	coarseSlack = 1500 * time.Microsecond
)

// A punctuality knows how late a clock's timers may be. Only those of a simulated clock
// fire exactly when they are due, so one trial tells.
type punctuality struct{ exact atomic.Bool }

func (p *punctuality) try(clock sched.Clock) {
	due := clock.Now() + time.Nanosecond
	clock.AfterFunc(time.Nanosecond, func() { p.exact.Store(clock.Now() == due) })
}

func (p *punctuality) slack() time.Duration {
	if p.exact.Load() {
		return 0
	}
	return coarseSlack
}

// A pacer spreads a path's packets over time. Whatever is granted pushes back the time of
// the next grant, and a grant that comes late is larger, so the rate holds even though
// timers are coarse.
type pacer struct {
	due      time.Duration // when the next grant may be made
	timer    sched.Timer   // runs resume while flows wait for that
	timerSet bool
	timerDue time.Duration
}

// paced returns how much the pace allows a flow now. Once it allows anything it allows the
// least that the flow can use, and makes up for that afterwards. Requests that are smaller
// than a packet may run ahead by a quantum, so that they can share a send.
func (p *Path) paced(s *share, now time.Duration) int {
	switch b, early := p.bbr, p.pacer.due-now; {
	case b.pace == 0:
		return MaxWindow
	case early <= 0:
		return max(s.least, b.quantum+b.pace.bytesIn(min(-early, b.slack)))
	case s.want < b.packet && early < b.pace.timeFor(maxQuantum):
		return max(0, s.want)
	}
	return 0
}

// spend charges n bytes to the pace. A negative n gives back what was not used.
func (p *Path) spend(n int, now time.Duration) {
	if b := p.bbr; b.pace > 0 {
		p.pacer.due = max(p.pacer.due, now-b.slack) + b.pace.timeFor(n)
	}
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
