package udp

import (
	"cmp"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goroce/roce/internal/link"
)

const (
	// While a goroutine polls, its processor never asks the runtime's network
	// poller, so the host program's sockets wait for a break. Its goroutines wait
	// for a yield. Each of the two also wakes an idle thread, which is costly.
	breakInterval = 250 * time.Microsecond
	yieldInterval = 20 * time.Microsecond

	// Where even the quickest break is slow, breaks are rarer, so that they take
	// one part in breakShare of the time.
	breakShare, maxBreakInterval = 32, 2 * time.Millisecond

	// maxStretch bounds noteWork, in windows.
	maxStretch = 20

	// maxWindow is as good as for ever, and keeps sums of times from overflowing.
	maxWindow = 365 * 24 * time.Hour

	// A spell of polling pays if it catches more than the ACKs of one exchange.
	// After maxMisses in a row that do not, only one arrival in retryEvery starts
	// another: traffic is sparse, or the peer is waiting for this very processor.
	worthwhile, maxMisses, retryEvery = 4, 16, 16
)

// A poller decides whether the reader tries again or parks. Waking a thread costs
// more than a trip through loopback, so after traffic the reader polls for a
// while. Other goroutines call only noteSend and after.
type poller struct {
	window    time.Duration // 0 for no polling
	parking   *parking
	takeBreak func() // parks in the runtime's poller and comes straight back

	// By clock, when the window ends, and the next yield and break are due.
	quietAt, yieldAt, breakAt time.Duration

	quickestBreak time.Duration

	awake  bool         // the reader has not parked since its last read
	caught int          // reads in this spell, after the first
	misses int          // spells since the last that paid
	due    []link.Waker // scratch for wake

	polling atomic.Bool // cleared only under mu
	sent    atomic.Bool // since the reader last looked
	waiting atomic.Bool // whether there are alarms
	mu      sync.Mutex
	alarms  []alarm
}

type alarm struct {
	at    time.Duration
	waker link.Waker
}

var epoch = time.Now()

// clock costs half as much as time.Now, which reads the wall clock too.
func clock() time.Duration { return time.Since(epoch) }

// noteRead opens the window. It comes before the handing over, so that whoever
// gets the datagrams finds the socket polling.
func (p *poller) noteRead() {
	now := clock()
	if p.quietAt = now + p.window; !p.awake {
		p.awake, p.caught, p.yieldAt, p.breakAt = true, 0, now, now+p.betweenBreaks()
		p.misses++
	} else if p.caught++; p.caught >= worthwhile {
		p.misses = 0
	}
	if p.window > 0 && !p.polling.Load() && (p.misses <= maxMisses || p.misses%retryEvery == 0) {
		p.polling.Store(true)
	}
}

// noteWork keeps the window open for twice as long as the read took to handle, since
// on a slow machine the next batch is that much further off too.
func (p *poller) noteWork() {
	now := clock()
	took := now - (p.quietAt - p.window)
	p.quietAt = now + min(max(2*took, p.window), maxStretch*p.window)
}

// noteSend extends an open window, since an answer is likely.
func (p *poller) noteSend() {
	if p.polling.Load() && !p.sent.Load() {
		p.sent.Store(true)
	}
}

// keepPolling is asked when a read finds nothing. If it says no, the reader parks.
func (p *poller) keepPolling() bool {
	if p.awake = p.polling.Load(); !p.awake {
		return false
	}
	now := clock()
	if p.sent.Load() {
		p.sent.Store(false)
		p.quietAt = max(p.quietAt, now+p.window)
	}
	if now < p.quietAt {
		return true
	}
	p.stop()
	p.awake = false
	return false
}

// pause comes between two reads. It takes a break if one is due, and otherwise
// yields if it is asked to or has rung an alarm.
func (p *poller) pause(yield bool) {
	yield = p.ring() || yield
	switch polling, now := p.polling.Load(), clock(); {
	case now >= p.breakAt:
		p.stop() // on a busy host the break may be long
		p.takeBreak()
		took := clock() - now
		p.quickestBreak = min(took, cmp.Or(p.quickestBreak, took))
		p.breakAt = now + took + p.betweenBreaks()
		p.polling.Store(polling)
	case yield && polling: // otherwise the reader is about to park
		runtime.Gosched()
	}
	p.yieldAt = clock() + yieldInterval
}

func (p *poller) betweenBreaks() time.Duration {
	return min(max(breakShare*p.quickestBreak, breakInterval), maxBreakInterval)
}

// idle is pause after a read that found nothing.
func (p *poller) idle() {
	if p.ring() || clock() >= min(p.yieldAt, p.breakAt) {
		p.pause(true)
	}
}

func (p *poller) close() error { return p.parking.file.Close() }

// ring rings the alarms that are due, and reports whether there were any.
func (p *poller) ring() bool { return p.waiting.Load() && p.wake(false) }

func (p *poller) stop() { p.wake(true) }

// wake rings the alarms that are due, which on stopping is all of them.
func (p *poller) wake(stopping bool) (rang bool) {
	p.mu.Lock()
	if stopping {
		p.polling.Store(false)
	}
	now, kept := clock(), p.alarms[:0]
	for _, a := range p.alarms {
		if stopping || a.at <= now {
			p.due = append(p.due, a.waker)
		} else {
			kept = append(kept, a)
		}
	}
	clear(p.alarms[len(kept):])
	p.alarms = kept
	p.waiting.Store(len(kept) > 0)
	p.mu.Unlock()

	for _, w := range p.due {
		w.Wake()
	}
	rang = len(p.due) > 0
	clear(p.due)
	p.due = p.due[:0]
	return rang
}

// after implements [link.Socket.AfterPoll].
func (p *poller) after(d time.Duration, w link.Waker) bool {
	if !p.polling.Load() {
		return false
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.polling.Load() {
		return false
	}
	p.alarms = append(p.alarms, alarm{clock() + d, w})
	p.waiting.Store(true)
	return true
}
