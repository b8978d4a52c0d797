package sched

import (
	"cmp"
	"runtime"
	"sync"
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

	// After slow work a spell of polling lasts longer, but at most this many times.
	maxStretch = 20

	// maxPatience is as good as for ever, and keeps sums of times from overflowing.
	maxPatience = 365 * 24 * time.Hour

	// A spell pays if it catches this many reads, which is more than the ACKs of one
	// exchange. After maxMisses in a row that do not, only one arrival in retryEvery
	// starts another: traffic is sparse, or the peer is waiting for this very processor.
	worthwhile, maxMisses, retryEvery = 4, 16, 16
)

// A poller decides whether a reader that found nothing tries again or parks. Waking a
// thread costs more than a trip through loopback, so after traffic the reader polls
// for a spell. Other goroutines call only extend and addErrand.
type poller struct {
	clock     Clock
	patience  time.Duration // how long a spell outlasts the traffic; 0 for no polling
	takeBreak func()        // is [link.Poller.Yield]

	lookedAt      time.Duration // when the reader last read the clock
	quietAt       time.Duration // when the spell ends
	yieldAt       time.Duration // when the next yield is due
	breakAt       time.Duration // when the next break is due
	quickestBreak time.Duration

	awake  bool // the reader has not parked since its last read
	caught int  // reads in this spell, after the first
	misses int  // spells since the last that paid

	polling   atomic.Bool  // cleared only under mu
	extension atomic.Int32 // in patiences, asked for since the reader last looked
	firstDue  atomic.Int64 // 1 more than the time of the earliest errand, or 0 without any
	mu        sync.Mutex   // guards errands
	errands   []errand
}

// An errand is a step that is left to a polling reader, which needs no waking for it.
type errand struct {
	task *Task
	at   time.Duration // for [Task.WakeSoon]; otherwise 0, and the task is listed already
}

// claim reports whether the errand still calls for a step, and if so the task is listed.
func (e errand) claim() bool {
	if e.at == 0 {
		return true
	}
	e.task.soonSet.Store(false)
	return e.task.soonWanted.Load() && e.task.list()
}

// noteRead begins a spell, or extends it. It comes before the steps, so that they find
// the reader polling.
func (p *poller) noteRead(now time.Duration) {
	p.lookedAt, p.quietAt = now, now+p.patience
	if p.awake {
		p.caught++
	} else {
		p.awake, p.caught, p.yieldAt, p.breakAt = true, 0, now, now+p.betweenBreaks()
		p.misses++
	}
	if p.caught >= worthwhile {
		p.misses = 0
	}
	if p.patience > 0 && !p.polling.Load() && (p.misses <= maxMisses || p.misses%retryEvery == 0) {
		p.polling.Store(true)
	}
}

// noteWork makes the spell last twice as long as the read took to handle, since on a
// slow machine the next batch is that much further off too.
func (p *poller) noteWork(now time.Duration) {
	took := now - (p.quietAt - p.patience)
	p.quietAt = now + min(max(2*took, p.patience), maxStretch*p.patience)
}

// noteSend extends a spell that is under way, since an answer is likely.
func (p *poller) noteSend() { p.extend(1) }

// noteDelayedACK extends it twice as far, since the ACK which would have renewed the spell
// midway through an exchange does not come.
func (p *poller) noteDelayedACK() { p.extend(2) }

func (p *poller) extend(patiences int32) {
	if p.polling.Load() && p.extension.Load() < patiences {
		p.extension.Store(patiences)
	}
}

// keepPolling is asked when a read finds nothing. If it says no, the reader parks.
func (p *poller) keepPolling() bool {
	p.awake = p.polling.Load()
	if !p.awake {
		return false
	}
	now := p.clock.Now()
	p.lookedAt = now
	if p.extension.Load() > 0 {
		p.quietAt = max(p.quietAt, now+time.Duration(p.extension.Swap(0))*p.patience)
	}
	if now >= p.quietAt {
		p.stop()
		p.awake = false
	} else if now >= min(p.yieldAt, p.breakAt) {
		p.pause(now, true)
	}
	return p.awake
}

// pause comes between two reads. It takes a break if one is due, and otherwise
// yields if it is asked to.
func (p *poller) pause(now time.Duration, yield bool) {
	switch polling := p.polling.Load(); {
	case now >= p.breakAt:
		p.stop() // on a busy host the break may be too long for an errand
		p.takeBreak()
		took := p.clock.Now() - now
		p.quickestBreak = min(took, cmp.Or(p.quickestBreak, took))
		p.breakAt = now + took + p.betweenBreaks()
		p.polling.Store(polling)
	case yield && polling: // a reader that is not polling is about to park anyway
		runtime.Gosched()
	}
	p.yieldAt = p.clock.Now() + yieldInterval
}

func (p *poller) betweenBreaks() time.Duration {
	return min(max(breakShare*p.quickestBreak, breakInterval), maxBreakInterval)
}

// stop ends the spell. The tasks that were left to the reader go to the gatherer.
func (p *poller) stop() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.polling.Store(false)
	for _, e := range p.errands {
		if e.claim() {
			e.task.sched.gatherer.add(e.task)
		}
	}
	p.keepErrands(p.errands[:0])
}

// takeErrands appends the tasks whose errands are due to a round.
func (p *poller) takeErrands(round []*Task) []*Task {
	if due := p.firstDue.Load(); due == 0 || time.Duration(due-1) > p.lookedAt {
		return round
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	kept := p.errands[:0]
	for _, e := range p.errands {
		if e.at > p.lookedAt {
			kept = append(kept, e)
		} else if e.claim() {
			round = append(round, e.task)
		}
	}
	p.keepErrands(kept)
	return round
}

func (p *poller) keepErrands(kept []errand) {
	clear(p.errands[len(kept):])
	p.errands = kept
	p.firstDue.Store(0)
	for _, e := range kept {
		p.noteDue(e)
	}
}

func (p *poller) noteDue(e errand) {
	if due := p.firstDue.Load(); due == 0 || int64(e.at) < due-1 {
		p.firstDue.Store(int64(e.at) + 1)
	}
}

// addErrand leaves a step to the reader. It reports false, and does nothing, if the
// reader is not polling.
func (p *poller) addErrand(e errand) bool {
	if !p.polling.Load() {
		return false
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.polling.Load() {
		return false
	}
	p.errands = append(p.errands, e)
	p.noteDue(e)
	return true
}
