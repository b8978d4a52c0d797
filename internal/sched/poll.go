package sched

import (
	"cmp"
	"runtime"
	"sync/atomic"
	"time"
)

const (
	// While a goroutine polls, its processor never asks the runtime's network poller,
	// so the program's other sockets wait until we take a break. Its other goroutines
	// wait until we yield. Each of the two also wakes an idle thread, which is costly.
	breakInterval = 250 * time.Microsecond
	yieldInterval = 20 * time.Microsecond

	// Where even the quickest break is slow, breaks are rarer, so that they take
	// one part in breakShare of the time.
	breakShare, maxBreakInterval = 32, 2 * time.Millisecond

	// After slow work a busy-poll period lasts longer, but at most this many times.
	maxLengthening = 20

	// maxPeriod is as good as for ever, and keeps sums of times from overflowing.
	maxPeriod = 365 * 24 * time.Hour

	// A period pays if it catches this many reads, which is more than the ACKs of one
	// exchange. After maxMisses in a row that do not, only one arrival in retryEvery
	// starts another: traffic is sparse, or the peer is waiting for this very processor.
	worthwhile, maxMisses, retryEvery = 4, 16, 16
)

// A poller decides whether a reader that found nothing tries again or parks. Waking a
// thread costs more than a trip through loopback, so after traffic the reader polls
// for a period. Other goroutines call only expect.
type poller struct {
	sched     *Scheduler
	period    time.Duration // how long polling outlasts the traffic; 0 for no polling
	takeBreak func()        // is [link.Poller.Yield]

	lookedAt      time.Duration // when the reader last read the clock
	quietAt       time.Duration // when the period ends
	yieldAt       time.Duration // when the next yield is due
	breakAt       time.Duration // when the next break is due
	quickestBreak time.Duration

	awake  bool // the reader has not parked since its last read
	caught int  // reads in this period, after the first
	misses int  // periods since the last that paid

	polling   atomic.Bool
	extension atomic.Int32 // in periods, asked for since the reader last looked
}

// noteRead begins a period, or extends it. It comes before the steps, so that they find
// the reader polling.
func (p *poller) noteRead(now time.Duration) {
	p.lookedAt, p.quietAt = now, now+p.period
	if p.awake {
		p.caught++
	} else {
		p.awake, p.caught, p.yieldAt, p.breakAt = true, 0, now, now+p.betweenBreaks()
		p.misses++
	}
	if p.caught >= worthwhile {
		p.misses = 0
	}
	if p.period > 0 && !p.polling.Load() && (p.misses <= maxMisses || p.misses%retryEvery == 0) {
		p.setPolling(true)
	}
}

// noteWork makes the period last twice as long as the read took to handle, since on a
// slow machine the next batch is that much further off too.
func (p *poller) noteWork(now time.Duration) {
	took := now - (p.quietAt - p.period)
	p.quietAt = now + min(max(2*took, p.period), maxLengthening*p.period)
}

// expect takes the outcome of a step, and extends a period that is under way if an answer is likely.
// A delayed ACK would have renewed the period midway through an exchange, and so counts twice.
func (p *poller) expect(outcome Outcome) {
	periods := int32(1)
	if outcome.Delayed {
		periods = 2
	}
	if (outcome.Sent || outcome.Delayed) && p.polling.Load() && p.extension.Load() < periods {
		p.extension.Store(periods)
	}
}

// keepPolling is asked when a read finds nothing. If it says no, the reader parks.
func (p *poller) keepPolling() bool {
	p.awake = p.polling.Load()
	if !p.awake {
		return false
	}
	now := p.sched.clock.Now()
	p.lookedAt = now
	if p.extension.Load() > 0 {
		p.quietAt = max(p.quietAt, now+time.Duration(p.extension.Swap(0))*p.period)
	}
	if now >= p.quietAt {
		p.stop()
	} else if now >= min(p.yieldAt, p.breakAt) {
		p.pause(now)
	}
	return p.awake
}

func (p *poller) stop() {
	p.setPolling(false)
	p.awake = false
}

// pause comes between two reads. It takes a break if one is due, and otherwise yields.
func (p *poller) pause(now time.Duration) {
	switch polling := p.polling.Load(); {
	case now >= p.breakAt:
		p.setPolling(false) // on a busy host the break may be too long for the run queue
		p.takeBreak()
		took := p.sched.clock.Now() - now
		p.quickestBreak = min(took, cmp.Or(p.quickestBreak, took))
		p.breakAt = now + took + p.betweenBreaks()
		p.setPolling(polling)
	case polling: // a reader that is not polling is about to park anyway
		runtime.Gosched()
	}
	p.yieldAt = p.sched.clock.Now() + yieldInterval
}

func (p *poller) betweenBreaks() time.Duration {
	return min(max(breakShare*p.quickestBreak, breakInterval), maxBreakInterval)
}

func (p *poller) setPolling(on bool) {
	switch was := p.polling.Swap(on); {
	case on && !was:
		p.sched.queue.addPollers(1)
	case was && !on:
		p.sched.queue.addPollers(-1)
	}
}
